"""Where NeRF, mip-NeRF, EfficientNeRF and NSVF put their samples."""

import math

import pytest
import references
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_fields import CPU, Formula, rays_along_x, samples_of, slab, traced

from rayloom.geometry.space import Space
from rayloom.training.voxel_trainer import VoxelSettings, marcher_for
from rayloom.volume.hierarchical import Division, HierarchicalSampler
from rayloom.volume.pivotal import PivotalSampler, Pivoting


def hierarchical(fine, coarse, *, blurs=False, space=Space()):  # noqa: B008
    return HierarchicalSampler(fine, coarse, space, CPU, Division(32, 64, blurs), 1.0)


def pivotal(fine, coarse, plan=Pivoting(32, 1e-4, 5, 200), density=1.0):  # noqa: B008
    sampler = PivotalSampler(fine, coarse, Space(), CPU, plan, 16)
    sampler.voxels.fill_(density)
    return sampler


def count(tracer):
    return len(samples_of(tracer).ray)


@given(st.integers(-14, 0), st.integers(1, 14), st.floats(0.1, 4))
def test_a_slab_stops_as_much_light_as_beers_law_says(first, sixteenths, density):
    field = slab(first / 16, (first + sixteenths) / 16, density)
    light = hierarchical(field, field).trace(rays_along_x(4)).transmittance
    assert light.tolist() == pytest.approx([math.exp(-density * sixteenths / 16)] * 4, abs=1e-4)


@pytest.mark.parametrize("training", [False, True])
def test_fine_samples_follow_the_coarse_weights_and_keep_the_coarse_edges(training):
    coarse = Formula(lambda p: slab(-0.5, -0.25, 2.0).density(p) + slab(0.5, 0.75, 50.0).density(p))
    first, second = traced(hierarchical(slab(-1, 1, 0.1), coarse), rays_along_x(1), training=training).passes
    edges, drawn = (each.distance + each.step / 2 for each in map(samples_of, (first, second)))
    weights = references.weights(coarse.density(samples_of(first).position), samples_of(first).step)
    within = torch.bincount(torch.bucketize(drawn - 1e-6, edges), minlength=32) - 1
    assert (len(edges), len(drawn)) == (32, 96) and (within - 64 * weights / weights.sum()).abs().max() < 2
    assert samples_of(second).step.sum().item() == pytest.approx(2) and (samples_of(second).step >= 0).all()
    assert (samples_of(first).step.std() > 0.005) == training


def test_mip_nerfs_second_pass_has_only_the_drawn_edges_and_also_looks_beside_the_surface():
    field = slab(0, 0.5, 500.0)
    x = samples_of(traced(hierarchical(field, field, blurs=True), rays_along_x(1))).position[:, 0]
    assert len(x) == 64 and 50 < ((x > -1 / 16) & (x < 2 / 16)).sum() < 60 and (x < -0.2).any()
    assert ((x > -1 / 16) & (x < 0)).sum() > 10


def test_in_nested_boxes_intervals_widen_with_distance_and_end_at_the_sky():
    field, rays = slab(-1, 1, 0.01), rays_along_x(1)
    tracer = traced(hierarchical(field, field, space=Space(boxes=6, sky=True)), rays)
    steps = samples_of(tracer.passes[0]).step
    assert len(steps) == 33 and (steps.diff() > 0).all() and steps[:-1].sum().item() == pytest.approx(35)


@pytest.mark.parametrize("density", [12.0, 40.0])
def test_a_voxel_approaches_a_constant_density_geometrically(density):
    field = slab(-1, 1, density)
    sampler = pivotal(field, field, Pivoting(16, 1e-4, 1, 200), density=30.0)
    first = traced(sampler, rays_along_x(1), training=True).passes[0]
    for updates in range(1, 6):
        sampler.learn(first, 0.1)
        changed = sampler.voxels[sampler.voxels != 30].float()
        assert len(changed) == 16
        assert changed.tolist() == pytest.approx([density + (30 - density) * 0.9**updates] * 16, abs=0.06)


def test_coarse_samples_start_at_all_and_fall_to_the_valid_ones():
    torch.manual_seed(0)
    field, counts = slab(0, 0.25, 5.0), []
    sampler = pivotal(field, field)
    for _ in range(8):
        first = traced(sampler, rays_along_x(300), training=True).passes[0]
        sampler.learn(first, 0.1)
        counts.append(count(first) / 300)
    assert counts[0] == 32 and 4 <= counts[-1] < 5.5
    assert (torch.bincount(samples_of(first).ray) == 32).any(), "a few rays look everywhere, so that voxels can revive"


@pytest.mark.parametrize(("threshold", "most", "parts"), [(1e-4, 200, 5), (1e-2, 200, 5), (1e-4, 30, 2)])
def test_each_pivotal_sample_gets_as_many_fine_ones_below_the_cap(threshold, most, parts):
    coarse, fine = slab(0, 0, 0.0), slab(-1, 1, 0.1)
    sampler = pivotal(fine, coarse, Pivoting(32, threshold, 5, most), density=-1.0)
    sampler.voxels[:, 8:] = 12
    pivots = int((references.weights(torch.full((16,), 12.0), 1 / 16) > threshold).sum())
    samples = samples_of(traced(sampler, rays_along_x(1)))
    assert fine.shaded == parts * pivots and coarse.shaded == 0
    torch.testing.assert_close(samples.position[:, 0], (torch.arange(parts * pivots) + 0.5) / (16 * parts))


def voxel_marcher(field, cutoff):
    cells = torch.zeros(1, 4, 4, 4, dtype=torch.bool)
    cells[0, [0, 2], 2:] = True
    return marcher_for(field, cells, VoxelSettings(steps_per_voxel=8, cutoff=cutoff), Space())


def test_a_ray_is_sampled_evenly_in_the_voxels_that_it_crosses_and_not_at_all_if_it_misses():
    field, rays = slab(-1, 1, 1.0), rays_along_x(200)
    light, hits = voxel_marcher(field, 0.01).trace(rays).transmittance, rays.origin[:, 1] > 0
    assert field.shaded == 16 * hits.sum() and (light[~hits] == 1).all()
    torch.testing.assert_close(light[hits], torch.full_like(light[hits], math.exp(-1)))


@given(st.floats(1, 100))
def test_early_termination_changes_a_channel_by_at_most_its_threshold(density):
    fields, rays = [slab(-1, 1, density) for _ in range(2)], rays_along_x(50)
    early, whole = (voxel_marcher(*each).trace(rays) for each in zip(fields, (0.01, 0), strict=True))
    assert (early.colour - whole.colour).abs().max() <= 0.01
    assert (early.transmittance - whole.transmittance).abs().max() <= 0.01
    assert density < 15 or fields[0].shaded < 0.6 * fields[1].shaded
