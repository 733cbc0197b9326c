import copy
import doctest
import math

import pytest
import references
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rayloom import nn
from rayloom.nn import FusedMLP, OccupancyGrid, RaySamples, composite, march


def random_rays(count, distance=2.5, device="cpu"):
    origins = distance * torch.nn.functional.normalize(torch.randn(count, 3), dim=1)
    directions = torch.nn.functional.normalize(torch.rand(count, 3) * 1.6 - 0.8 - origins, dim=1)
    return origins.to(device), directions.to(device)


def is_occupied(grid, positions):
    side, boxes = grid.cells.shape[1], len(grid.cells)
    box = (positions.abs().amax(1).log2().floor() + 1).clamp(0, boxes - 1)
    cell = ((positions / 2 ** box[:, None] + 1) * side / 2).floor().long()
    return ((cell >= 0) & (cell < side)).all(1) & grid.cells[box.long(), *cell.clamp(0, side - 1).T]


@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from([8, 32, 64]), st.sampled_from([2e-4, 0.01, 0.3]), st.integers(1, 4))
def test_marching_covers_the_occupied_cells_and_nothing_else(seed, side, share, boxes):
    torch.manual_seed(seed)
    grid = OccupancyGrid(resolution=side, boxes=boxes)
    grid.cells.copy_(torch.rand(grid.cells.shape) < share)
    origins, directions = random_rays(100, distance=torch.rand(100, 1) * 3)
    step = 0.25 / side
    samples = march(origins, directions, grid, step=step, jitter=True)
    assert (~is_occupied(grid, samples.position)).sum() <= 1 + len(samples.ray) / 1000  # rounding, at walls
    assert (samples.distance.diff()[samples.ray.diff() == 0] > 0).all()

    # Wherever a ray is deep inside an occupied cell, a sample is near.
    t = torch.rand(100, 300) ** 2 * 2**boxes * 2
    points = (origins[:, None] + t[..., None] * directions[:, None]).flatten(0, 1)
    ray, reach = torch.arange(100).repeat_interleave(300), 1.2 * step * points.abs().amax(1).clamp(min=1)
    deep = t.flatten() > reach
    for offset in (-1, -0.5, 0, 0.5, 1):
        deep &= is_occupied(grid, points + offset * reach[:, None] * directions[ray])
    keys = torch.cat([samples.ray * 1000.0 + samples.distance.double(), torch.tensor([math.inf])])
    wanted = (ray * 1000.0 + t.flatten().double())[deep]
    assert (keys[torch.searchsorted(keys, wanted - reach[deep])] <= wanted + reach[deep]).all()


def test_steps_are_even_inside_and_grow_outside(device):
    grid = OccupancyGrid((10, 20, 30), 2.0, boxes=4).to(device)
    origin, direction = torch.tensor([[[10.0, 20, 30]], [[0, 5, 0]]], device=device)
    samples = march(origin, direction, grid, step=0.01)
    torch.testing.assert_close(samples.step, 0.01 * (samples.distance / 2).clamp(min=1), rtol=0.1, atol=0)
    assert samples.step.sum().item() == pytest.approx(16, rel=0.01)
    torch.testing.assert_close(samples.position[:, 1], 20 + samples.distance)


def test_rays_that_miss_or_are_broken_get_no_samples(device):
    origins = torch.tensor([[5, 5, 5], [torch.nan, 0, 0], [0, 0, 3], [0, 0, 3.0]], device=device)
    directions = torch.tensor([[1, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, -1.0]], device=device)
    counts = march(origins, directions, OccupancyGrid().to(device), step=0.1).count.tolist()
    assert counts[0] == counts[2] == 0 and counts[1] <= 40 and counts[3] == 20


def test_a_grid_follows_a_field_and_survives_saving(device):
    grid = OccupancyGrid((1, 2, 3), 2.0, resolution=32).to(device)
    centre = torch.tensor([1.5, 2, 3], device=device)
    for _ in range(3):
        grid.update(lambda points: 50.0 * ((points - centre).norm(dim=1) < 0.5))
    loaded = OccupancyGrid((1, 2, 3), 2.0, resolution=32).to(device)
    loaded.load_state_dict(grid.state_dict())
    origins, directions = random_rays(200, device=device)
    samples = march(origins + centre, directions, loaded, step=0.02)
    assert len(samples.ray) > 500 and (samples.position - centre).norm(dim=1).max() < 0.5 + 0.125 * 3**0.5


def test_a_uniform_slab_has_the_opacity_of_beers_law(device):
    origin, direction = torch.tensor([[[0, 0, -3.0]], [[0, 0, 1.0]]], device=device)
    samples = march(origin, direction, OccupancyGrid().to(device), step=0.01)
    result = composite(torch.full_like(samples.step, 0.7), torch.ones_like(samples.position), samples)
    assert result.opacity.item() == pytest.approx(1 - math.exp(-0.7 * 2), rel=1e-4)


def random_samples(counts, device):
    count = torch.tensor(counts, device=device)
    step, ray = torch.rand(sum(counts), device=device) / 4, torch.arange(len(counts), device=device)
    return RaySamples(None, step.cumsum(0), step, ray.repeat_interleave(count), count)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.sampled_from([1, 3, 7]))
def test_compositing_matches_the_reference(counts, channels):
    torch.manual_seed(sum(counts))
    samples = random_samples(counts, "cpu")
    density = (torch.randn(sum(counts)) * 2).exp().requires_grad_()
    colour = torch.rand(sum(counts), channels, requires_grad=True)
    weight = torch.cat(
        [references.weights(*ray) for ray in zip(density.split(counts), samples.step.split(counts), strict=True)]
    )
    values = torch.cat([colour, torch.ones_like(weight)[:, None], samples.distance[:, None]], 1)
    expected = torch.zeros(len(counts), channels + 2).index_add(0, samples.ray, weight[:, None] * values)
    actual, mixture = torch.column_stack(tuple(composite(density, colour, samples))), torch.randn_like(expected)
    results = [(each, *torch.autograd.grad(each, (density, colour), mixture)) for each in (actual, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_whole_renderer_has_the_gradients_of_finite_differences(device):
    origins, directions = random_rays(4, distance=0.3, device=device)
    grid = OccupancyGrid(radius=3.0).to(device)

    def loss(origins):
        samples = march(origins, directions, grid, step=0.02)
        result = composite(3 * torch.exp(-4 * samples.position.square().sum(1)), samples.position.sin(), samples)
        return result.colour.sum() + result.opacity.sum() + result.distance.sum()

    (gradient,), along = torch.autograd.grad(loss(origins.requires_grad_()), origins), torch.randn_like(origins)
    assert references.slope_along(loss, origins, along, 3e-3) == pytest.approx(
        (gradient * along).sum().item(), rel=1e-2
    )


@pytest.mark.parametrize("scale", [1.0, 1e-9])
def test_the_fused_mlp_matches_plain_layers(device, scale):
    mlp = FusedMLP(10, 3, width=32, depth=3, skips=[2], activation="sigmoid").to(device)
    inputs = torch.randn(7, 143, 10, device=device, requires_grad=True)
    first, second, third, again, last = (block.of(mlp.weights) for block in mlp.network.blocks)
    hidden = ((inputs @ first.T).relu() @ second.T).relu()
    expected = ((hidden @ third.T + inputs @ again.T).relu() @ last.T).sigmoid()
    mixture = torch.randn_like(expected) * scale
    results = [(each, *torch.autograd.grad(each, (mlp.weights, inputs), mixture)) for each in (mlp(inputs), expected)]
    for actual, wanted in zip(*results, strict=True):
        assert (actual - wanted).norm() < (5e-2 if device.type == "cuda" else 1e-5) * wanted.norm()


def test_empty_batches_pass_through():
    mlp = copy.deepcopy(FusedMLP(3, 4))
    samples = march(*random_rays(0), OccupancyGrid(), step=0.1)
    values = mlp(samples.position)
    composite(values[:, 0], values[:, 1:], samples).colour.sum().backward()
    assert not mlp.weights.grad.any()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: FusedMLP(3, 1, width=1024),
        lambda: FusedMLP(3, 1, skips=[0]),
        lambda: FusedMLP(3, 1)(torch.rand(5, 4)),
        lambda: OccupancyGrid(resolution=30),
        lambda: OccupancyGrid(radius=0),
        lambda: march(torch.rand(3, 3), torch.rand(2, 3), OccupancyGrid(), step=0.1),
        lambda: march(*random_rays(3), OccupancyGrid(), step=0),
        lambda: composite(torch.rand(4), torch.rand(4, 3), random_samples([5], "cpu")),
    ],
)
def test_mistakes_are_refused(mistake):
    with pytest.raises(ValueError, match=r"\w+ \w+"):
        mistake()


@pytest.mark.parametrize("module", [nn.encoding, nn.mlp])
def test_docstring_examples(module):
    failed, tried = doctest.testmod(module)
    assert tried and not failed


def test_a_grid_recovers_from_nans_and_from_inference_mode():
    grid = OccupancyGrid(resolution=8)
    grid.update(lambda points: torch.full((len(points),), torch.nan))
    grid.cells[0, 0] = False
    with torch.inference_mode():
        march(*random_rays(3), grid, step=0.1)
    grid.update(lambda points: torch.ones(len(points)))
    assert grid.cells.all()
