"""The fused path, against the building blocks and autograd."""

import pytest
import references
import torch
from plain_fields import CAMERA, Formula, scene_of

from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import camera_rays
from rayloom.geometry.space import Space
from rayloom.methods.ngp import HashField, Settings
from rayloom.nn import OccupancyGrid, composite, march, spherical_harmonics
from rayloom.volume.compositing import Blend
from rayloom.volume.marcher import Marcher
from rayloom.volume.tracer_gradient import SampleGradients, Shaping, backward_through_pieces


class Ball(Formula):
    """Of radius 0.5, in thin fog if `fog` is given. Its sky is blue."""

    def __init__(self, inside, fog=0.0):
        super().__init__(lambda p: fog + inside * torch.sigmoid(200 * (0.5 - p.norm(dim=1))), self.colour)

    @staticmethod
    def colour(positions):
        return (0.5 + 0.5 * (3 * positions).sin()).where(positions.norm(dim=1, keepdim=True) < 1e4, torch.eye(3)[2])


def test_rounds_give_what_one_pass_gives():
    field, rays = Ball(inside=2.0, fog=0.2), camera_rays(CAMERA)
    samples = march(rays.origin, rays.direction, OccupancyGrid(resolution=16), step=0.01)
    expected = composite(field.density(samples.position), field.colour(samples.position), samples)
    pixels = scene_of(field).trace(rays)
    torch.testing.assert_close(pixels.colour, expected.colour, atol=3e-3, rtol=0)
    torch.testing.assert_close(1 - pixels.transmittance, expected.opacity, atol=3e-3, rtol=0)


def test_early_termination_saves_samples_and_changes_little():
    field, rays = Ball(inside=200.0), camera_rays(CAMERA)
    scene, grid = scene_of(field), OccupancyGrid(resolution=16)
    grid.update(field.density, threshold=1e-6)
    scene.sampler.occupancy.assign(grid.cells)
    samples = march(rays.origin, rays.direction, grid, step=0.01)
    expected = composite(field.density(samples.position), field.colour(samples.position), samples)
    assert (scene.trace(rays).colour - expected.colour).abs().max() < 0.012
    assert field.shaded < 0.5 * len(samples.ray)


def test_a_full_buffer_splits_the_work():
    rays, roomy, cramped = camera_rays(CAMERA), scene_of(Ball(2.0, 0.2)), scene_of(Ball(2.0, 0.2))
    roomy.sampler.room, cramped.sampler.room = (4096, 2**20), (500, 3000)
    torch.testing.assert_close(cramped.trace(rays), roomy.trace(rays), equal_nan=True)


def test_depth_and_normals_are_in_the_users_units():
    centre, radius = torch.tensor([100.0, -50, 7]), 4.0
    camera = Camera.looking_at((102, -61, 11), centre.tolist(), width=48, height=40, focal=60)
    picture = scene_of(Ball(inside=2000.0), Space(tuple(centre.tolist()), radius), 0.004).render(camera, normals=True)
    rays, hit = camera_rays(camera), picture.depth.isfinite().flatten()
    along_axis = rays.direction @ torch.tensor(camera.forward).float()
    offsets = (rays.origin + rays.direction * (picture.depth.flatten() / along_axis)[:, None] - centre)[hit]
    assert 250 < hit.sum() < 400
    assert (offsets.norm(dim=1) - 0.51 * radius).abs().max() < 0.02 * radius
    normals = picture.normal.flatten(0, 1)
    assert torch.cosine_similarity(normals[hit], offsets).min() > 0.98 and not normals[~hit].any()


def test_the_sky_is_opaque_and_has_no_depth():
    picture = scene_of(Ball(inside=200.0), Space(boxes=3, sky=True), 0.02).render(CAMERA, background=None)
    assert (picture.opacity == 1).all()
    assert picture.rgb[0, 0].tolist() == pytest.approx([0, 0, 1], abs=1e-4)
    assert picture.depth[0, 0].isnan() and picture.depth[20, 24].item() == pytest.approx(10.25**0.5 - 0.52, abs=0.04)


def test_backgrounds_blend_with_what_is_left():
    scene = scene_of(Ball(inside=1.0))
    clear, red = scene.render(CAMERA, background=None), scene.render(CAMERA, background=(1, 0, 0))
    alpha = clear.opacity[..., None]
    torch.testing.assert_close(red.rgb, clear.rgb * alpha + (1 - alpha) * torch.eye(3)[0])


class Fused:
    """One traced batch of a small random hash field, and its backward pass."""

    def __init__(self, device, distortion=0.0, depth=0.0, near=0.0):
        settings = Settings(levels=4, log2_entries=10, coarsest=4, finest=24, width=32)
        self.network, grid = settings.network(), settings.hash_grid()
        self.field = HashField(settings, Space(), torch.randn(grid.shape) / 2, self.network.initial_weights(), device)
        marcher = Marcher(self.field, Space(), device, resolution=16, step=0.1)
        self.rays = camera_rays(CAMERA.resized(12, 10), device)
        self.tracer = marcher.tracer(rays=120, samples=8192, unpruned=marcher.occupancy)
        self.tracer.batch = self.tracer.batch._replace(cutoff=1e-9, pieces=self.tracer.batch.pieces._replace(longest=5))
        for buffer, column in zip(self.tracer.batch.rays[:-1], self.rays[:-1], strict=True):
            buffer.copy_(column)
        self.tracer.ray_span[1] = 120
        self.measured, self.near = (
            (2 + 2 * torch.rand(120, device=device)) * (torch.arange(120) % 3 > 0).to(device),
            near,
        )
        self.tracer.trace()
        self.d_pixels = Blend(torch.randn(120, 3, device=device), torch.randn(120, device=device))
        self.regularisers = torch.tensor([(distortion, depth, each) for each in self.measured.tolist()], device=device)

    def gradients(self, worth, seed=0):
        batch, device = self.tracer.batch, self.measured.device
        found, seed = SampleGradients.zeros(8192, 3, device), torch.tensor([seed], dtype=torch.int32, device=device)
        shaping = Shaping(
            torch.tensor([worth], device=device), 0.0, 1.0, batch.scouts, torch.tensor([self.near], device=device)
        )
        backward_through_pieces(batch.pieces.used, batch, self.d_pixels, self.regularisers, seed, shaping, found)
        self.tracer.shader.backward(found)
        self.field.collect([(self.tracer.shader, found)])
        result = [parameter.gradient.float().clone() for parameter in self.field.parameters]
        for parameter in self.field.parameters:
            parameter.gradient.zero_()
        return result, int(found.span[1])

    def reference(self):
        table, weights = (each.float().clone().requires_grad_() for each in (self.field.table, self.field.weights))
        samples = march(self.rays.origin, self.rays.direction, OccupancyGrid().to(table.device), step=0.1)
        values = [references.hash_encode(self.field.grid, table, samples.position / 2 + 0.5)]
        values.append(spherical_harmonics(self.rays.direction[samples.ray]))
        for value, layer in enumerate(self.network.layers, 2):
            result = sum(values[b.source] @ b.of(weights).T for b in self.network.blocks if b.target == value)
            values.append(result.relu() if layer.relu else result)
        density, colour = values[3][:, 0].exp(), values[-1].sigmoid()
        damping = (samples.distance / self.near).clamp(max=1) ** 2
        damped = [torch.lerp(each.detach(), each, by) for each, by in ((density, damping), (colour, damping[:, None]))]
        pixels = composite(*damped, samples)
        loss = (pixels.colour * self.d_pixels.colour).sum() - (pixels.opacity * self.d_pixels.transmittance).sum()
        by_ray = (each.split(samples.count.tolist()) for each in (density, samples.step, samples.distance))
        for *ray, (distortion, depth, measured) in zip(*by_ray, self.regularisers, strict=True):
            w, s, length = references.weights(*ray[:2]), ray[2] / (ray[2] + 2), 2 * ray[1] / (ray[2] + 2) ** 2
            loss = loss + distortion * (w @ (s - s[:, None]).abs() @ w + (w * w * length).sum() / 3)
            costs = torch.where(ray[2] < measured, (ray[0] * ray[1]).log1p(), 1 - (-ray[0] * ray[1]).exp())
            votes = ((measured - ray[2]) / (0.01 * measured)).clamp(-1, 1) * (ray[2] < 1.1 * measured)
            loss = loss + depth * (votes * (1 - w.cumsum(0) + w).detach()) @ costs
        return pixels.colour, torch.autograd.grad(loss, (table, weights))


@pytest.mark.parametrize("shaping", [{}, {"distortion": 300.0}, {"depth": 3.0}, {"near": 4.0}], ids=str)
def test_the_fused_step_has_the_gradient_of_autograd(device, shaping):
    fused = Fused(device, **shaping)
    colour, expected = fused.reference()
    torch.testing.assert_close(fused.tracer.batch.pixels.colour, colour, atol=5e-3, rtol=0)
    for actual, wanted in zip(fused.gradients(worth=1e-20)[0], expected, strict=True):
        assert (actual - wanted).norm() < 0.04 * wanted.norm()


def test_roulette_drops_samples_but_not_gradient(device):
    fused = Fused(device)
    (_, whole), everything = fused.gradients(worth=1e-20)
    draws = [fused.gradients(worth=0.15, seed=seed) for seed in range(200)]
    assert max(kept for _, kept in draws) < 0.6 * everything
    mean = torch.stack([d_weights for (_, d_weights), _ in draws]).mean(0)
    assert (mean - whole).norm() < 0.05 * whole.norm() < (draws[0][0][1] - whole).norm()
