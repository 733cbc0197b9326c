import dataclasses
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from plain_fields import CAMERA, Formula, scene_of
from references import nearest_photograph_psnr, slope_along

import rayloom
from rayloom.cli.main import run
from rayloom.fields.light_field import LightField, LightShape, Lookout
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import camera_rays
from rayloom.geometry.space import Space
from rayloom.scene.epipolar import distances_from_gradients
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import History
from rayloom.synthetic.scenes import photograph
from rayloom.volume.compositing import Blend


def random_field(device, frequencies=2, space=Space()):  # noqa: B008
    shape = LightShape(3, 32, frequencies)
    return LightField(shape, shape.network().initial_weights(deep=True), space, History("lfn", {}, [CAMERA]), device)


@pytest.mark.parametrize("frequencies", [0, 2])
def test_a_ray_takes_one_call_and_sliding_its_origin_changes_nothing(frequencies, device, monkeypatch):
    field, rays, calls = random_field(device, frequencies), camera_rays(CAMERA, device), []
    forward = field.network.forward
    monkeypatch.setattr(field.network, "forward", lambda count, *rest: calls.append(count) or forward(count, *rest))
    assert field.render(CAMERA).depth.isnan().all() and sum(calls) == CAMERA.width * CAMERA.height
    slid, moved = (rays._replace(origin=rays.origin + each) for each in (2.5 * rays.direction, 0.3))
    colour = field.trace(rays).colour
    assert (field.trace(slid).colour - colour).abs().max() < 2e-3 < (field.trace(moved).colour - colour).abs().mean()


@pytest.mark.parametrize("space", [Space(), Space(boxes=2, sky=True)], ids=["object", "nested"])
def test_the_gradient_matches_finite_differences(space, device):
    field, rays = random_field(device, space=space), camera_rays(CAMERA, device)
    lookout, pixels = Lookout(field, len(rays.origin)), Pixels.empty(len(rays.origin), 3, device)
    slopes = [torch.randn_like(each) for each in pixels[:2]]

    def loss(weights):
        field.weights.copy_(weights)
        field.network.load()
        lookout.look(rays, pixels)
        return sum((a.double() * b).sum() for a, b in zip(pixels, slopes, strict=False))

    loss(start := field.weights.clone())
    lookout.backward(Blend._make(each.clone() for each in slopes))
    size = float(lookout.d_weights.norm())
    assert slope_along(loss, start, lookout.d_weights / size, 5e-3) == pytest.approx(size, rel=0.03)


def test_depth_recovers_a_textured_plane_from_an_analytic_light_field(device):
    normal, rays = torch.tensor([0.2, -1, 0.3], device=device), camera_rays(CAMERA, device)

    def to_plane(rays):
        return (0.4 - rays.origin @ normal) / (rays.direction @ normal)

    def colours(rays):
        """Plain on the left."""
        points = rays.origin + to_plane(rays)[:, None] * rays.direction
        return 0.5 + 0.4 * (points[:, :1] > -0.2) * (5 * points).sin()

    found, across = (
        distances_from_gradients(colours, rays),
        (rays.origin + to_plane(rays)[:, None] * rays.direction)[:, 0],
    )
    assert found[across > 0].isfinite().float().mean() > 0.9 and found[across < -0.4].isnan().all()
    assert (found / to_plane(rays) - 1)[across > 0].abs().nanmedian() < 0.01
    assert (
        distances_from_gradients(lambda rays: (9 * rays.direction).sin() + rays.origin.flip(1), rays)
        .isnan()
        .float()
        .mean()
        > 0.9
    )


def test_a_points_line_in_an_epipolar_image_leans_by_its_disparity():
    scene = scene_of(Formula(lambda points: 500.0 * (points[:, :2].norm(dim=1) < 0.06), lambda points: 0 * points))
    camera = Camera.looking_at((0, -3, 0), (0, 0, 0), width=80, height=9, focal=120)
    darkness = 1 - rayloom.epipolar_image(scene, camera, baseline=1, positions=5)[..., 0]
    columns = (darkness * (torch.arange(80) + 0.5)).sum(1) / darkness.sum(1)
    assert columns.tolist() == pytest.approx([40 - 120 * shift / 3 for shift in (-0.4, -0.2, 0, 0.2, 0.4)], abs=0.6)
    with pytest.raises(rayloom.RayloomError, match="a row of the picture"):
        rayloom.epipolar_image(scene, camera, row=9)


@pytest.fixture(scope="module")
def taught(trained, still_life):
    return rayloom.train(still_life, method="lfn", teacher=trained, steps=2500, device="cpu")


def test_it_beats_the_nearest_photograph(taught, still_life):
    assert rayloom.evaluate(taught, still_life).psnr > nearest_photograph_psnr(still_life) + 2


@pytest.mark.slow
def test_a_teachers_views_hold_it_together_between_few_photographs(trained, still_life):
    few = dataclasses.replace(still_life, views=(*still_life.training[:10], *still_life.held_out))
    options = {"method": "lfn", "steps": 1000, "device": "cpu"}
    taught, alone = (rayloom.evaluate(rayloom.train(few, teacher=each, **options), few) for each in (trained, None))
    assert taught.psnr > alone.psnr + 1


def test_the_command_gives_its_sparse_depth_and_epipolar_images(taught, still_life, tmp_path):
    taught.save(tmp_path / "a")
    line = ["render", str(tmp_path / "a"), "--cameras", str(still_life.source / "transforms_test.json")]
    assert run([*line, "-o", str(tmp_path / "frames"), "--channels", "depth,normal,epipolar", "--device", "cpu"]) == 0
    depth, truth = (
        np.load(tmp_path / "frames/00001_depth.npy"),
        photograph("still-life", still_life.held_out[1].camera)[1],
    )
    assert (
        0.03 < np.isfinite(depth).mean() < np.isfinite(truth).mean() and np.nanmedian(np.abs(depth / truth - 1)) < 0.1
    )
    assert Image.open(tmp_path / "frames/00001_epipolar.png").size == (96, 96)


@pytest.mark.slow
def test_it_learns_a_place_from_inside_and_resumes(landscape, tmp_path):
    def stop(status):
        if status.task == "training" and status.done > 0.5:
            signal.raise_signal(signal.SIGINT)

    capture, options = landscape.downscaled(2), {"method": "lfn", "steps": 1500, "device": "cpu"}
    whole = rayloom.train(capture, **options)
    assert rayloom.evaluate(whole, capture).psnr > nearest_photograph_psnr(capture) + 1
    with pytest.raises(rayloom.Interrupted):
        rayloom.train(capture, output=tmp_path / "a", progress=stop, **options)
    assert torch.equal(rayloom.train(capture, output=tmp_path / "a", resume=True, device="cpu").weights, whole.weights)
