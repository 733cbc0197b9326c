"""The fields' kernels, against plain PyTorch and finite differences."""

import pytest
import references
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_fields import CPU, Probe

from rayloom.encodings.sparse_voxels import SparseVoxels
from rayloom.encodings.variation import add_variation_gradient
from rayloom.fields.embedding_field import EmbeddingField
from rayloom.fields.hypernetwork import Hypernetwork
from rayloom.fields.networks import Design, NetworkSettings
from rayloom.fields.sine_field import SineField, sine_design
from rayloom.fields.voxel_table import VoxelTable
from rayloom.geometry.space import Space
from rayloom.methods import plenoxels
from rayloom.scene.protocols import Shading
from rayloom.volume.occupancy import cell_centres

SMALL = NetworkSettings(layers=3, width=32, skip=2, frequencies=4, density_width=16, colour_width=16)
TINY = NetworkSettings(layers=1, width=64, frequencies=1, direction_frequencies=2)


def sine_field(device=CPU, *, harmonic=False, blur=None):
    design = sine_design(SMALL, harmonic=harmonic)
    return SineField(design, Space(), design.initial_weights(torch.Generator()), device, blur)


def random_table(width, device=CPU, *, seed=0, boxes=1, sky=False):
    generator = torch.Generator().manual_seed(seed)
    voxels = SparseVoxels((torch.rand(boxes, 4, 4, 4, generator=generator) < 0.6).to(device), sky=sky)
    return VoxelTable(voxels, 0.3 * torch.randn(len(voxels.places), width, generator=generator))


def embedding_field(device=CPU, **options):
    design, table = Design(TINY, 16, 16), random_table(16, device, **options)
    space = Space(boxes=table.corners.boxes, sky=table.corners.sky)
    return EmbeddingField(design, space, design.initial_weights(torch.Generator()), table)


def inside(voxels, count=500):
    cells = voxels.cells.nonzero()
    chosen = cells[torch.randint(len(cells), (count,), device=cells.device)]
    return cell_centres(chosen, voxels.side, 0.01 + 0.98 * torch.rand(count, 3, device=cells.device))


def through_network(design, weights, plain, encoded, directions):
    inputs, ones = [plain, references.sines(encoded, design.settings.frequencies)], torch.ones_like(plain[:, :1])
    if not design.harmonic:
        inputs.append(
            torch.cat([directions, ones, references.sines(directions, design.settings.direction_frequencies)], 1)
        )
    density, colour = design.network().evaluate(weights, *inputs)
    return density[:, 0], references.harmonic_sum(colour, directions).sigmoid() if design.harmonic else colour


def assert_agrees(field, positions, plain):
    """`plain` takes the directions and the field's parameters to its shading."""
    probe = Probe(field, positions)
    values = [parameter.value.double().requires_grad_() for parameter in field.parameters]
    d_shading = Shading._make(map(torch.randn_like, probe.shading))

    def loss(*values):
        shading = plain(probe.directions, *(value.float() for value in values))
        return sum((each.double() * slope).sum() for each, slope in zip(shading, d_shading, strict=True))

    expected = plain(probe.directions, *(value.detach().float() for value in values))
    torch.testing.assert_close(tuple(probe.shading), expected, atol=0.02, rtol=0.02)
    torch.testing.assert_close(field.density(positions), probe.shading.density)
    slopes = torch.autograd.grad(loss(*values), values)
    for index, (actual, wanted) in enumerate(zip(probe.gradients(d_shading), slopes, strict=True)):
        assert (actual - wanted).norm() < 0.05 * wanted.norm()
        moved = lambda value, index=index: loss(*values[:index], value, *values[index + 1 :])  # noqa: E731
        slope = references.slope_along(moved, values[index], actual / actual.norm(), 1e-3)
        assert slope == pytest.approx(actual.norm().item(), rel=0.03)


@pytest.mark.parametrize("harmonic", [False, True])
def test_a_network_of_sines(device, harmonic):
    field, points = sine_field(device, harmonic=harmonic), 2 * torch.rand(500, 3, device=device) - 1
    plain = torch.nn.functional.pad(points, (0, 1), value=1)
    assert_agrees(field, points, lambda looks, weights: through_network(field.design, weights, plain, points, looks))


def test_a_network_of_embeddings(device):
    field = embedding_field(device)
    points = inside(field.table.voxels)

    def plain(directions, weights, table):
        embeddings = references.trilinear(field.table.voxels, table, points)
        return through_network(field.design, weights, embeddings, embeddings, directions)

    assert_agrees(field, points, plain)


def test_voxels_of_harmonics(device):
    field = plenoxels.PlenoxelField(table := random_table(plenoxels.WIDTH, device))
    table.values[:, :27] *= 0.5  # so that no colour is clipped
    points = inside(table.voxels)

    def plain(directions, values):
        mixed = references.trilinear(table.voxels, values, points)
        density = mixed[:, plenoxels.DENSITY].relu() * plenoxels.DENSITY_UNIT
        return density, references.harmonic_sum(mixed, directions) + 0.5

    assert_agrees(field, points, plain)


@pytest.mark.parametrize("make", [sine_field, lambda: sine_field(harmonic=True), embedding_field])
def test_density_ignores_the_direction_and_colour_does_not(make):
    field, points = make(), 2 * torch.rand(200, 3) - 1
    one, other = Probe(field, points).shading, Probe(field, points).shading
    assert torch.equal(one.density, other.density) and (one.colour - other.colour).abs().mean() > 0.005


def test_a_cone_of_no_size_is_a_point_and_a_wide_one_has_no_high_frequencies():
    points = 2 * torch.rand(200, 3) - 1
    thin, wide = (Probe(sine_field(blur=0.0), points, footprint=size, step=size).shader for size in (1e-6, 0.4))
    torch.testing.assert_close(thin.encoded.sines.float(), references.sines(points, 4), atol=3e-3, rtol=0)
    sizes = wide.encoded.sines.view(-1, 4).abs().amax(0)
    assert sizes[0] > 0.5 and sizes[-1] < 0.02


@pytest.mark.parametrize(("distance", "length", "footprint"), [(0.4, 0.6, 0.5), (3.0, 0.3, 0.05), (2.0, 0.02, 0.1)])
def test_a_slice_has_the_moments_of_points_drawn_in_its_cone(distance, length, footprint):
    torch.manual_seed(0)
    axes, count = torch.linalg.qr(torch.randn(3, 3))[0], 400_000
    along = torch.empty(count).uniform_((distance - length / 2) ** 3, (distance + length / 2) ** 3) ** (1 / 3)
    radii, turns = along * footprint * 2 / 12**0.5 * torch.rand(count).sqrt(), 2 * torch.pi * torch.rand(count)
    drawn = torch.stack([along - distance, radii * turns.cos(), radii * turns.sin()], 1) @ axes
    cone = {"footprint": footprint, "distance": distance, "step": length}
    encoded = Probe(sine_field(blur=0.0), torch.zeros(1, 3), axes[:1].contiguous(), **cone).shader.encoded
    sines, cosines = encoded.sines.float().view(3, 2, 4)[..., 1].T
    torch.testing.assert_close(encoded.plain[0, :3].float(), drawn.mean(0), atol=1e-3, rtol=0)
    torch.testing.assert_close(
        -torch.hypot(sines, cosines).log() / (2 * torch.pi**2), drawn.var(0), atol=1e-4, rtol=0.03
    )


@given(st.integers(0, 2**30), st.integers(1, 3))
def test_splitting_voxels_leaves_the_field_as_it_was(seed, boxes):
    field = embedding_field(seed=seed, boxes=boxes, sky=boxes > 1)
    points = (2 * torch.rand(400, 3) - 1) * 2.0 ** torch.randint(boxes, (400, 1))
    points[:50] *= 1e7  # the sky
    coarse = Probe(field, points)
    fine = Probe(field.subdivided(field.table.voxels.cells), points, coarse.directions)
    assert 0.2 < (coarse.shading.density > 0).float().mean() < 0.9 and fine.field.table.voxels.side == 8
    torch.testing.assert_close(fine.shading, coarse.shading, atol=5e-3, rtol=0.01)


def test_the_field_is_continuous_across_shared_faces():
    field = embedding_field()
    on_faces = inside(field.table.voxels, 2000)
    on_faces[:, 0] = (2 * on_faces[:, 0]).round() / 2
    below, above = (field.density(on_faces + torch.tensor([side, 0, 0])) for side in (-1e-5, 1e-5))
    shared = (below > 0) & (above > 0)
    assert shared.sum() > 500 and below[shared].std() > 0.02 and (below - above)[shared].abs().max() < 3e-3


def test_voxels_give_a_linear_field_exactly():
    voxels, slopes = random_table(1).voxels, torch.tensor([0.25, -0.125, 0.5])
    corners = torch.stack(torch.unravel_index(voxels.places.long(), (5, 5, 5)), 1) / 2 - 1
    field = plenoxels.PlenoxelField(VoxelTable(voxels, (1 + corners @ slopes)[:, None].repeat(1, plenoxels.WIDTH)))
    points = inside(voxels)
    torch.testing.assert_close(field.density(points), plenoxels.DENSITY_UNIT * (1 + points @ slopes))


def test_total_variation_has_the_gradient_of_its_formula_and_none_on_a_constant_grid():
    voxels, weights = SparseVoxels(torch.ones(1, 4, 4, 4, dtype=torch.bool), sky=False), torch.rand(1, plenoxels.WIDTH)

    def gradient(values):
        table = VoxelTable(voxels, values)
        parameter, seed = table.parameter(1.0), torch.tensor([7], dtype=torch.int32)
        add_variation_gradient(125, voxels, seed, weights, table.values, parameter.gradient, parameter.touched)
        return parameter.gradient[1:]

    values = torch.randn(126, plenoxels.WIDTH).half().float().requires_grad_()
    grid = values[1:].view(5, 5, 5, -1)
    squares = sum(grid.diff(dim=axis, append=grid.narrow(axis, 4, 1)) ** 2 for axis in range(3))
    (weights * (squares + 1e-8).sqrt()).sum().backward()
    torch.testing.assert_close(gradient(values.detach()), values.grad[1:], atol=1e-3, rtol=0)
    assert not gradient(torch.full_like(values, 0.7)).any()


@pytest.mark.parametrize("time", [0.0, 0.37, 1.0])
def test_the_hypernetwork_mixes_codes_and_has_the_gradient_of_finite_differences(device, time):
    hyper = Hypernetwork.create((5, 32, 16, 700), torch.Generator().manual_seed(0), device)
    (codes, first, second), (base, slopes) = hyper.layers, torch.randn(2, 1000, device=device)
    second.normal_()
    shares = (1 - (torch.arange(5, device=device) - 4 * time).abs()).relu()
    moment = hyper.moment(time, base)
    change = torch.nn.functional.pad(second @ (first @ (shares @ codes)).relu(), (0, 300))
    torch.testing.assert_close(moment.weights, base + change, atol=1e-4, rtol=1e-4)
    hyper.backward(moment, slopes)
    for value, gradient, *_ in hyper.parameters:

        def loss(changed, value=value):
            value.copy_(changed)
            return hyper.moment(time, base).weights.double() @ slopes.double()

        kept = value.clone()
        slope = references.slope_along(loss, kept, gradient / gradient.norm(), 2e-4)
        assert slope == pytest.approx(gradient.norm().item(), rel=0.02)
        value.copy_(kept)
