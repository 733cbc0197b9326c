"""Each way to hold a camera gets a space that suits it, with nothing set by hand."""

import dataclasses
import logging

import numpy as np
import pytest
import references
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rayloom
from rayloom import Camera, Capture, View
from rayloom.synthetic.scenes import photograph, write_capture
from rayloom.synthetic.shapes import around
from rayloom.training import memory
from rayloom.training.placement import open_space

NO_POINTS = np.empty((0, 3))


def camera(eye, target, up=(0, 0, 1)):
    return Camera.looking_at(eye, target, up=up, width=96, height=72, focal=80)


def facing_one_way():
    places = np.random.default_rng(0).uniform(-1, 1, (32, 3)) * (0.1, 0.9, 0.5) + (4, 0, 1.3)
    return [camera(eye, eye - (1, 0, 0.1)) for eye in places]


def looking_outwards():
    places = np.random.default_rng(0).uniform(-1, 1, (72, 3)) * (0.7, 0.7, 0.4) + (4.5, 0, 1.5)
    return [camera(eye, eye + around(137.5 * index, 1, -0.2)) for index, eye in enumerate(places)]


def looking_down_in_rows():
    places = [(x + 0.3 * y, y, 6) for y in np.linspace(-6, 6, 7) for x in np.linspace(-6, 6, 9)]
    return [camera(eye, (*eye[:2], 0), up=((-1) ** (index // 9), 0, 0)) for index, eye in enumerate(places)]


def test_oblique_rows_are_aerial_too():
    tilted = [
        camera(each.position, each.position - np.array([2 * each.pose[0, 1], 0, 4])) for each in looking_down_in_rows()
    ]
    assert open_space(tilted, NO_POINTS, sky=True).kind == "aerial"


def circling():
    return [camera(around(137.5 * index, 3.6, 1 + index / 40), (0, 0, 0.9)) for index in range(40)]


LAYOUTS = {"forward-facing": facing_one_way, "room": looking_outwards, "aerial": looking_down_in_rows}


def photographed(cameras, folder):
    views = [View(f"{index:03d}", each, folder / f"{index}.png", index % 8 == 4) for index, each in enumerate(cameras)]
    for view in views:
        Image.fromarray(photograph("landscape", view.camera)[0]).save(view.image)
    return Capture(folder, "test", tuple(views))


@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.slow
def test_each_kind_is_recognised_and_trains_from_its_cameras_alone(kind, tmp_path, caplog):
    capture = photographed(LAYOUTS[kind](), tmp_path)
    with caplog.at_level(logging.INFO, "rayloom"):
        scene = rayloom.train(capture, steps=2000)
    assert scene.space.kind == kind and "nested boxes" in caplog.text
    assert rayloom.evaluate(scene, capture).psnr > max(26, references.nearest_photograph_psnr(capture) + 6)
    for flown in rayloom.fly_through(scene, 5):
        truth, depth = photograph("landscape", flown)[1], scene.render(flown).depth.cpu().numpy()
        assert (depth < 0.5 * np.minimum(np.nan_to_num(truth, nan=np.inf), 5)).mean() < 0.01  # no floaters


def moved(cameras, turn, scale, shift):
    def move(each):
        pose = each.pose.copy()
        pose[:3, :3], pose[:3, 3] = turn @ pose[:3, :3], turn @ pose[:3, 3] * scale + shift
        return dataclasses.replace(each, pose=pose)

    return [move(each) for each in cameras]


def rotation(seed):
    turn = np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3)))[0]
    return turn * np.linalg.det(turn)


@given(st.sampled_from([*LAYOUTS, "surround"]), st.integers(0, 99), st.floats(-2, 4), st.floats(-5e6, 5e6))
def test_the_space_follows_any_origin_scale_and_orientation(kind, seed, log_scale, shift):
    cameras, turn, scale = LAYOUTS.get(kind, circling)(), rotation(seed), 10**log_scale
    plain, space = (open_space(each, NO_POINTS, sky=True) for each in (cameras, moved(cameras, turn, scale, shift)))
    assert (space.kind, space.boxes) == (kind, plain.boxes)
    assert space.radius == pytest.approx(plain.radius * scale, rel=1e-4)
    assert np.abs(space.normalise(turn @ plain.centre * scale + shift)).max() < 1e-4


@pytest.mark.parametrize("count", [1, 2, 20])
def test_cameras_in_one_place_still_get_finite_bounds(count):
    cameras = [camera((5, 5, 5), 5 + around(18 * index, 1, 0)) for index in range(count)]
    for points in (NO_POINTS, np.full((1, 3), 5.0), np.array([[1e9, 0, 0], [5, 6, 5]])):
        assert 0 < open_space(cameras, points, sky=True).radius < np.inf


def test_points_fit_the_box_to_a_room_and_strays_do_not_stretch_it():
    walls = np.random.default_rng(0).uniform(-1, 1, (2000, 3))
    walls = walls / np.abs(walls).max(1, keepdims=True) * (4, 3, 1.5) + (5, 0, 1.5)
    space = open_space(looking_outwards(), np.vstack([walls, 1e4 * walls[:10]]), sky=True)
    assert space.kind == "room" and 3.5 < space.radius < 4.5 and np.abs(space.normalise(walls)).max() < 1.1


@pytest.mark.slow
def test_a_turned_world_trains_as_well(trained, still_life):
    cameras = moved(still_life.cameras, rotation(1), 1, 0)
    views = (dataclasses.replace(view, camera=each) for view, each in zip(still_life.views, cameras, strict=True))
    turned = dataclasses.replace(still_life, views=tuple(views))
    scene = rayloom.train(turned, steps=trained.history.steps, device="cpu")
    assert rayloom.evaluate(scene, turned).psnr > rayloom.evaluate(trained, still_life).psnr - 0.3


def fisheye(pinhole):
    return dataclasses.replace(pinhole, fx=26, fy=26, distortion=(-0.03, 0, 0, 0, 0), lens="fisheye")


@pytest.mark.parametrize("through", [fisheye, lambda pinhole: pinhole.panoramic().resized(160, 80)])
@pytest.mark.slow
def test_wide_lenses_train_a_scene_that_a_pinhole_can_see(through, landscape, tmp_path, device):
    capture = write_capture("landscape", tmp_path, size=96, views=48, test_views=3, through=through)
    scene = rayloom.train(capture, steps=1400, device=device)
    assert rayloom.evaluate(scene, capture).psnr > references.nearest_photograph_psnr(capture) + 6
    small = landscape.downscaled(3)
    assert references.held_out_psnr(scene, small) > references.nearest_photograph_psnr(small) + 3


def test_photographs_are_reduced_to_the_memory_budget_before_any_is_read(still_life, caplog):
    view = dataclasses.replace(still_life.views[0], camera=still_life.cameras[0].resized(4000, 3000))
    missing = [dataclasses.replace(view, image=view.image.with_name("missing.png"))] * 300
    budget, views = memory.photo_budget(torch.device("cpu")), memory.fitted(missing, torch.device("cpu"))
    assert budget / 4 < memory.photo_bytes(views) <= budget <= 4e9 and "14.4 GB" in caplog.text
    assert views[0].camera.fx / views[0].camera.width == pytest.approx(view.camera.fx / 4000)


def test_training_keeps_to_the_memory_budget_and_info_foretells_it(still_life, monkeypatch):
    monkeypatch.setattr(memory, "photo_budget", lambda device: 300_000)
    assert rayloom.info(still_life.source)["memory"]["downscale"] == 3
    assert {each.width for each in rayloom.train(still_life, steps=1).history.cameras} == {32}
