import pytest
import torch
from plain_fields import CAMERA, CPU, Probe, samples_of, traced
from references import weights

import rayloom
from rayloom.fields.networks import NetworkSettings
from rayloom.fields.sine_field import SineField, sine_design
from rayloom.fields.voronoi import VoronoiField, blend
from rayloom.geometry.rays import camera_rays
from rayloom.geometry.space import Space
from rayloom.methods.derf import PaintingSampler, balanced
from rayloom.volume.hierarchical import Division, HierarchicalSampler

DESIGN = sine_design(NetworkSettings(layers=2, width=16, frequencies=3))


def heads_on(device, space=Space()):  # noqa: B008
    return VoronoiField(
        DESIGN, space, 2 * torch.rand(7, 3) - 1, torch.cat([DESIGN.initial_weights(None) for _ in range(7)]), device
    )


def test_the_blend_sums_to_one_and_tends_to_the_field_of_the_nearest_site(device):
    field, points = heads_on(device), (2 * torch.rand(500, 3) - 1).to(device)
    probe = Probe(field, points)
    heads = [SineField(DESIGN, Space(), own.clone(), device) for own in field.weights.view(7, -1)]
    colours = torch.stack([Probe(head, points, probe.directions).shading.colour for head in heads], 1)
    errors = []
    for hardness in (1, 30, 1e9):
        shares = blend(points, field.sites, hardness)
        torch.testing.assert_close(shares.sum(1), points.new_ones(500))
        errors.append(float(((shares[..., None] * colours).sum(1) - probe.shading.colour).abs().mean()))
    assert errors[0] > 3 * errors[1] > 100 * errors[2]


@pytest.mark.parametrize("space", [Space(), Space(boxes=3, sky=True)], ids=["object", "nested"])
def test_painting_the_cells_by_their_sites_distances_equals_marching_the_whole_ray(space):
    torch.manual_seed(0)
    field, rays = heads_on(CPU, space), camera_rays(CAMERA.downscaled(4))
    painter, marcher = (
        kind(field, field, space, CPU, Division(24, 24, False), 1) for kind in (PaintingSampler, HierarchicalSampler)
    )
    for painted, marched in zip(painter.trace(rays), marcher.trace(rays), strict=True):
        torch.testing.assert_close(painted, marched, atol=2e-3, rtol=0, equal_nan=True)

    tracer, most_layers = traced(painter, rays), 0
    samples, shading = samples_of(tracer), tracer.batch.shading
    cells = torch.cdist(samples.position.double(), field.sites.double()).argmin(1)
    for ray in samples.ray.unique():
        colour = torch.zeros(3)
        for cell in (field.sites - rays.origin[ray]).norm(dim=1).argsort(descending=True):
            rows = ((samples.ray == ray) & (cells == cell)).nonzero().view(-1)
            shares = weights(shading.density[rows], samples.step[rows])
            colour = shares @ shading.colour[rows] + (1 - shares.sum()) * colour
        torch.testing.assert_close(tracer.batch.pixels.colour[ray], colour, atol=1e-4, rtol=0)
        most_layers = max(most_layers, len(cells[samples.ray == ray].unique()))
    assert most_layers >= 3


def contributions(points, sites):
    return torch.cdist(points, sites).argmin(1).bincount(minlength=len(sites)) / len(points)


def test_the_sites_even_out_a_lopsided_scene():
    torch.manual_seed(0)
    points = torch.cat([0.1 * torch.randn(1800, 3) + 0.7, 0.3 * torch.randn(200, 3) - 0.4])
    sites = first = 2 * torch.rand(8, 3) - 1
    for move in range(300):
        sites = balanced(sites, points, torch.ones(2000), 30 ** (move / 300), 0.05 * (1 - move / 300))
    assert contributions(points, first).max() > 0.5 and (contributions(points, sites) - 1 / 8).abs().max() < 0.04


def test_training_shares_out_the_surface_and_then_lets_the_heads_differ(trained_by, still_life):
    scene = trained_by("derf")
    points = []
    for rays in (camera_rays(camera.downscaled(4), CPU, scene.space) for camera in still_life.cameras[::4]):
        distance = scene.trace(rays).distance
        points.append((rays.origin + distance[:, None] * rays.direction)[distance.isfinite()])
    untrained = rayloom.train(still_life, method="derf", steps=1, device="cpu").field.sites
    shares, before = (contributions(torch.cat(points), sites) for sites in (scene.field.sites, untrained))
    assert shares.square().sum() < 0.6 * before.square().sum()
    assert len(scene.field.weights.view(16, -1).unique(dim=0)) > 12
