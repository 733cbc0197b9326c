"""The baked forms' kernels, on random voxels, against dense grids in plain PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rayloom import Box, Camera, nn
from rayloom.baked import harmonic_voxels, sky
from rayloom.baked.baking import corners_of
from rayloom.baked.cells import Cells, masks_of
from rayloom.baked.deferred import NETWORK
from rayloom.baked.nerftree import NerfTree
from rayloom.baked.plenoctree import PlenOctree
from rayloom.baked.snerg import Snerg
from rayloom.baked.tuning import gather_channels, spread_gradient
from rayloom.baked.volume import BakedScene
from rayloom.baked.walking import Table
from rayloom.geometry.rays import Rays, camera_rays
from rayloom.geometry.space import Space
from rayloom.scene.scene import History, Scene
from rayloom.training.optimiser import Optimiser, Parameter
from rayloom.volume.occupancy import outside_smaller_boxes, resampled

SIDE = 48  # no power of two, so an octree is larger than its box


def random_volume(kind, device, *, boxes=1, sky_side=0, densest=125, share=0.03, side=SIDE):
    generator = torch.Generator().manual_seed(boxes)
    blocks = outside_smaller_boxes(torch.rand(boxes, *[side // 4] * 3, generator=generator) < share)
    cells = Cells.filling(blocks.to(device))
    cells = cells.sifted((torch.rand(cells.count, generator=generator) < 0.4).to(device))
    cells = corners_of(cells) if kind.interpolated else cells
    rows = torch.randint(90, 166, (cells.count, kind.width), generator=generator)
    rows[:, -1 if kind.interpolated else 28] = torch.randint(densest - 40, densest, (cells.count,), generator=generator)
    picture = torch.randint(256, (sky_side, sky_side, 3), generator=generator)
    volume = kind(cells, rows.byte().to(device), picture.byte().to(device))
    for weights in volume.weights.values():
        weights.copy_(NETWORK.initial_weights(generator))
    return volume


def random_rays(count, device, reach=1.5):
    generator = torch.Generator().manual_seed(0)
    origins, targets = (scale * (2 * torch.rand(count, 3, generator=generator) - 1) for scale in (reach, 0.8))
    targets[:6] = origins[:6] + torch.cat([torch.eye(3), -torch.eye(3)])
    return Rays(origins.to(device), torch.nn.functional.normalize(targets - origins, dim=1).to(device))


def dense(volume):
    """(boxes, x, y, z) the row of each cell, or -1."""
    rows = torch.full((volume.cells.boxes, *[volume.cells.side] * 3), -1)
    rows[*volume.cells.voxels().cpu().T] = torch.arange(volume.cells.count)
    return rows


def composited(depths, channels):
    light = torch.exp(-torch.cat([depths.new_zeros(len(depths), 1), depths], 1).cumsum(1))
    return (-light.diff(dim=1)[..., None] * channels).sum(1), light[:, -1]


@pytest.mark.parametrize("kind", [NerfTree, PlenOctree])
@pytest.mark.parametrize("boxes", [1, 3])
def test_exact_segments_equal_very_short_steps_through_a_dense_grid(kind, boxes, device):
    volume, rays = random_volume(kind, device, boxes=boxes), random_rays(40, device, reach=1.5 * boxes)
    origins, directions, step = rays.origin.cpu(), rays.direction.cpu(), 4e-4
    points = origins[:, None] + step * (torch.arange(10_000 * boxes) + 0.5)[:, None] * directions[:, None]
    box = points.abs().amax(2).log2().ceil().clamp(min=0).long()
    voxels = ((points / 2.0 ** box[..., None] + 1) * SIDE / 2).long().clamp(0, SIDE - 1)
    rows = dense(volume)[box.clamp(max=boxes - 1), *voxels.unbind(2)].where(box < boxes, -1)
    density, coefficients = harmonic_voxels.decoded(volume.rows.cpu())
    colours = torch.einsum("rk,vkc->rvc", nn.spherical_harmonics(directions)[:, :9], coefficients).sigmoid()
    depths = density[rows] * (rows >= 0) * step * SIDE / 2.0 ** (box + 1)
    colour, light = composited(depths, colours[torch.arange(len(rows))[:, None], rows])
    found = volume.trace(rays)
    assert 0.02 < light.min() < 0.7
    assert (found.colour.cpu() - colour).abs().max() < 3e-3 and (found.transmittance.cpu() - light).abs().max() < 3e-3
    queried = volume.density(points[:, ::97].reshape(-1, 3).to(device)).cpu()
    assert ((queried - depths[:, ::97].flatten() / step).abs() < 1e-3).float().mean() > 0.999


def test_splitting_every_leaf_into_eight_leaves_the_picture_unchanged(device):
    coarse, rays = random_volume(PlenOctree, device), random_rays(300, device)
    parents = dense(coarse).repeat_interleave(2, 1).repeat_interleave(2, 2).repeat_interleave(2, 3).to(device)
    cells = Cells.filling(torch.ones(1, *[SIDE // 2] * 3, dtype=torch.bool, device=device))
    cells = cells.sifted(parents[*cells.voxels().T] >= 0)
    rows = coarse.rows[parents[*cells.voxels().T]].float()
    rows[:, 28] *= 0.5 ** (1 / 8)  # half the density for each voxel's length
    fine = PlenOctree(cells, rows, coarse.sky_picture)
    assert fine.nodes.depth == coarse.nodes.depth + 1 and cells.count == 8 * coarse.cells.count
    assert (fine.trace(rays).colour - coarse.trace(rays).colour).abs().max() < 1e-3


def test_the_atlas_equals_a_dense_grid_across_its_blocks_and_the_network_runs_on_the_sums(device):
    volume, rays = random_volume(Snerg, device), random_rays(200, device, reach=0.9)
    origins, directions = rays.origin.cpu(), rays.direction.cpu()
    points = ((origins + 1) * SIDE / 2)[:, None] + (torch.arange(2 * SIDE) + 0.5)[:, None] * directions[:, None]
    values, whole, numbers = 0, ((points >= 0) & (points < SIDE)).all(2), dense(volume)[0]
    for corner in torch.cartesian_prod(*[torch.arange(2)] * 3):
        rows = numbers[*(points.long() + corner).clamp(0, SIDE - 1).unbind(2)]
        weight = torch.where(corner == 1, points.frac(), 1 - points.frac()).prod(2, keepdim=True)
        values, whole = values + weight * volume.rows.cpu()[rows] / 255, whole & (rows >= 0)
    channels, light = composited(64 * values[..., 7] ** 8 * whole, values.index_fill(2, torch.tensor(7), 1))
    a, b, second, last = (block.of(volume.weights["weights"].cpu()) for block in NETWORK.blocks)
    hidden = ((channels @ a.T + nn.spherical_harmonics(directions) @ b.T).relu() @ second.T).relu()
    shading = channels[:, 7:] * ((hidden @ last.T).sigmoid() - 0.5)
    found = volume.trace(rays)
    assert 0.02 < light.min() < 0.7 and shading.abs().max() > 0.01
    assert (found.colour.cpu() - channels[:, :3] - shading).abs().max() < 1e-3
    assert (found.transmittance.cpu() - light).abs().max() < 1e-3


@pytest.mark.parametrize("kind", [NerfTree, PlenOctree, Snerg])
def test_gradients_equal_finite_differences(kind, device):
    volume, rays = random_volume(kind, device, boxes=2, sky_side=8), random_rays(256, device)
    rows, finisher = volume.rows.float(), volume.finisher(rays)
    form, pull = volume.form_over(rows), torch.randn(256, 3, device=device)
    table = Table(torch.zeros_like(rows), torch.zeros(len(rows), dtype=torch.uint8, device=device))

    def loss():
        volume.after_update()
        gather_channels(256, form, rays, finisher.channels)
        finisher.forward()
        return float((finisher.pixels.colour.double() * pull).sum())

    loss()
    assert (finisher.pixels.colour - volume.trace(rays).colour).abs().max() < 2e-3
    finisher.d_pixels.colour.copy_(pull)
    finisher.backward()
    spread_gradient(256, form, rays, finisher.channels, finisher.d_channels, table)
    finisher.collect()
    assert table.touched[table.gradient.any(1)].all() and not table.touched.all()
    density = torch.arange(kind.width, device=device) == (7 if kind.interpolated else 28)
    cases = [(rows, table.gradient * columns, 0.5) for columns in (density, ~density)]
    for values, gradient, size in cases + [(each.value, each.gradient, 3e-3) for each in volume.parameters]:
        nudge = size * gradient.sign()
        values += nudge
        above = loss()
        values -= 2 * nudge
        below = loss()
        values += nudge
        assert (above - below) / 2 == pytest.approx(float((gradient * nudge).sum()), rel=0.03)


@pytest.fixture(scope="module")
def opaque_scene():
    volume = random_volume(Snerg, torch.device("cpu"), densest=220, share=0.002, side=128)
    return BakedScene(volume, volume, Space(), History("snerg", {}, []), volume.device)


@given(
    eye=st.tuples(*[st.floats(0.05, 4) | st.floats(-4, -0.05)] * 3),
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    focal=st.floats(20, 2000),
    k1=st.sampled_from([0, -0.1, 0.2]),
    cropped=st.booleans(),
)
def test_a_fused_frame_equals_its_rays_one_by_one(opaque_scene, eye, size, focal, k1, cropped):
    pose = Camera.looking_at(eye, (0, 0, 0), width=1, height=1, focal=1).pose
    camera = Camera(pose, *size, focal, focal, size[0] / 2, size[1] / 2, (k1, 0, 0, 0, 0))
    crop = Box((0.1, 0, 0), (1, 1.5, 1)) if cropped else None
    fused = opaque_scene.render(camera, crop=crop)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BakedScene, "draw", Scene.draw)
        plain = opaque_scene.render(camera, crop=crop)
    assert ((fused.rgb - plain.rgb).abs().amax(2) > 0.01).sum() <= 2  # a sample may lie right on a voxel's face
    assert ((fused.depth.nan_to_num() - plain.depth.nan_to_num()).abs() > 0.01).sum() <= 2


def test_a_panorama_of_the_sky_shows_the_directions_that_it_was_made_of(device):
    volume, steps = random_volume(NerfTree, device), torch.linspace(0, 1, 128)
    directions = sky.folded(torch.cartesian_prod(steps, steps).flip(1)).view(128, 128, 3)
    volume = NerfTree(volume.cells, 0 * volume.rows, (127.5 * directions + 127.5).round().byte().to(device))
    camera = Camera.looking_at((0, -3, 1), (0, 0, 0), width=64, height=32, focal=1).panoramic()
    picture = BakedScene(volume, volume, Space(sky=True), History("nerftree", {}, []), device).render(camera)
    assert (2 * picture.rgb.flatten(0, 1).cpu() - 1 - camera_rays(camera).direction).abs().max() < 0.02


@given(coarse=st.sampled_from([4, 12, 20, 32]), side=st.sampled_from([16, 48, 80]), seed=st.integers(0, 99))
def test_every_occupied_place_lies_in_a_candidate_block(coarse, side, seed):
    generator = torch.Generator().manual_seed(seed)
    points, cells = torch.rand(5, 3, generator=generator), torch.zeros(1, coarse, coarse, coarse, dtype=torch.bool)
    cells[0, *(points * coarse).long().T] = True
    blocks = resampled(cells, side // 4)
    assert blocks[0, *(points * side / 4).long().T].all() and blocks.sum() <= 5 * (side / 4 / coarse + 2) ** 3


def test_masks_keep_each_voxels_bit(device):
    flags = torch.rand(9, 64, device=device) < 0.5
    assert (
        np.unpackbits(masks_of(flags).cpu().numpy().view(np.uint8), bitorder="little") == flags.cpu().flatten().numpy()
    ).all()


def test_the_optimiser_moves_only_marked_rows_and_keeps_them_bytes(device):
    rows, touched = torch.full((128, 8), 250.0, device=device), torch.zeros(128, dtype=torch.uint8, device=device)
    gradient = torch.tensor([1.0, -1.0] * 4, device=device).repeat(128, 1)
    touched[[3, 70]] = 1
    optimiser = Optimiser([Parameter(rows, gradient, np.full(8, 20.0), touched=touched, limits=(0.0, 255.0))])
    optimiser.set_rate(0.5)
    optimiser.step()
    assert (rows != 250).any(1).nonzero().flatten().tolist() == [3, 70] and not touched.any() and not gradient[3].any()
    assert rows[70].tolist() == pytest.approx([240, 255] * 4, abs=0.1)
