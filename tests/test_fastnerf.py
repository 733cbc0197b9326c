import pytest
import torch
from plain_fields import Probe
from references import slope_along
from torch.nn.functional import normalize

import rayloom
from rayloom.compute.mlp.vector_units import VectorUnitEvaluator
from rayloom.fields.factored import FactoredField
from rayloom.geometry.space import Space
from rayloom.methods.fastnerf import Settings
from rayloom.scene.protocols import Shading


def rank_of_colours(field, points):
    """Of the table over positions and directions, before the sigmoid."""
    directions = normalize(torch.randn(40, 3, device=points.device))
    probe = Probe(field, points.repeat_interleave(40, 0), directions.repeat(len(points), 1))
    table = probe.shading.colour.double().logit().view(len(points), 40, 3).transpose(1, 2).flatten(0, 1)
    sizes = torch.linalg.svdvals(table[table.abs().amax(1) < 5])
    return int((sizes > 2e-3 * sizes[0]).sum())


def random_field(components, device):
    design = Settings(components=components, width=32).design()
    return FactoredField(design, Space(), design.initial_weights(None), device)


@pytest.mark.parametrize("components", [3, 8])
def test_colours_over_positions_and_directions_have_the_rank_of_the_components(components, device):
    assert rank_of_colours(random_field(components, device), torch.rand(50, 3, device=device)) == components


def test_the_gradient_matches_finite_differences(device):
    field, points = random_field(8, device), torch.rand(300, 3, device=device)
    probe, slopes = Probe(field, points), Shading(torch.randn_like(points[:, 0]), torch.randn_like(points))
    (found,), weights = probe.gradients(slopes), field.weights.clone()

    def loss(values):
        field.weights.copy_(values)
        field.after_update()
        return sum((a * b).sum() for a, b in zip(Probe(field, points, probe.directions).shading, slopes, strict=True))

    for block in field.design.network().blocks[-6:]:
        move = torch.zeros_like(found)
        block.of(move).copy_(block.of(found) / block.of(found).norm())
        assert slope_along(loss, weights, move, 0.01) == pytest.approx(float(found @ move), rel=0.03)


@pytest.fixture(scope="module")
def network(trained_by):
    return trained_by("fastnerf")


def cached(network, resolution, directions, **options):
    settings = {"resolution": resolution, "directions": directions}
    return rayloom.bake(network, "fastnerf", **{"steps": 0, "settings": settings} | options)


def test_the_cache_calls_no_network_and_approaches_its_picture(network, still_life, monkeypatch):
    camera = still_life.held_out[0].camera
    wanted, caches = network.render(camera).rgb, [cached(network, *each) for each in ((96, 64), (288, 2), (288, 64))]
    monkeypatch.delattr(VectorUnitEvaluator, "forward")
    errors = [float((cache.render(camera).rgb - wanted).square().mean()) for cache in caches]
    assert min(errors[:2]) > 1.5 * errors[2] and errors[2] < 5e-4


def test_the_caches_size_is_a_term_of_positions_plus_one_of_directions(network):
    def size(*sides):
        return sum(tensor.nbytes for tensor in cached(network, *sides).tensors().values())

    assert size(32, 64) - size(32, 16) == size(64, 64) - size(64, 16) == (64**2 - 16**2) * 8 * 2


def test_the_tuned_cache_keeps_the_score_and_the_rank_and_opens_again(network, still_life, tmp_path):
    baked = cached(network, 160, 64, capture=still_life, steps=40, output=tmp_path / "a")
    opened, camera = rayloom.load(tmp_path / "a", device="cpu"), still_life.held_out[0].camera
    assert rayloom.evaluate(opened, still_life).psnr > rayloom.evaluate(network, still_life).psnr - 0.5
    assert torch.equal(opened.render(camera).rgb, baked.render(camera).rgb)
    assert opened.history.method == "baked fastnerf" and (opened.field.rows[:, 24:27] == 128).all()


def test_only_its_own_scenes_can_be_cached(trained):
    with pytest.raises(rayloom.RayloomError, match="trained with --method fastnerf"):
        rayloom.bake(trained, "fastnerf")
