"""The focus, the up direction and the orbit of many arrangements of cameras."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.geometry.paths import focus, orbit, up_direction

TARGET = np.array([1.0, 2.0, 3.0])


def camera(eye, target=TARGET, up=(0, 0, 1)):
    return Camera.looking_at(eye, target, up=up, width=40, height=30, focal=50)


def around(azimuths, elevations):
    a, e = (np.radians(angles).ravel() for angles in np.meshgrid(azimuths, elevations))
    return [camera(TARGET + 4 * way) for way in np.stack([np.cos(a) * np.cos(e), np.sin(a) * np.cos(e), np.sin(e)], 1)]


def angles(cameras):
    x, y, z = np.array([each.position - TARGET for each in cameras]).T
    return np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))


WALL = [np.array([x, 0.0, z]) for x in range(4) for z in range(3)]
JITTER = np.random.default_rng(0).normal(0, 0.03, (12, 3))
INWARD = {
    "ring": around(range(0, 360, 30), [25]),
    "dome": around(range(0, 360, 45), [10, 40, 80]),
    "sphere": around(range(0, 360, 45), [-70, -30, 0, 30, 70]),
    "arc": around(range(140, 221, 20), [10, 30]),
    "opposite": around([0, 20, 180, 200], [15]),
}
AHEAD = {
    "single": [camera((5, 5, 5))],
    "panorama": [camera((5, 5, 5), (x, 0, 5)) for x in (3, 5, 8)],
    "parallel": [camera(eye, np.add(eye, (0, 1, 0))) for eye in WALL],
    "shaky": [camera(eye, eye + shake + (0, 1, 0)) for eye, shake in zip(WALL, JITTER, strict=True)],
    "walk": [camera((0, y, 0), np.add(shake, (0, y + 1, 0))) for y, shake in enumerate(JITTER)],
    "fan": [camera(each.position, 2 * each.position - TARGET) for each in around([0, 20, 40, 60], [0])],
    "survey": [camera((x, y, 9), (x, y, 0), up=(0, (-1) ** x, 0)) for x in range(4) for y in range(3)],
}
OUTWARD = [camera(each.position, 2 * each.position - TARGET) for each in around(range(0, 360, 40), [0])]
ALL = INWARD | AHEAD | {"outward": OUTWARD}


@pytest.mark.parametrize("name", INWARD)
def test_inward_cameras_give_their_target_and_up(name):
    np.testing.assert_allclose(focus(INWARD[name]), TARGET, atol=1e-9)
    np.testing.assert_allclose(up_direction(INWARD[name]), (0, 0, 1), atol=1e-9)


@pytest.mark.parametrize("name", AHEAD)
def test_the_focus_is_ahead_of_cameras_that_do_not_converge(name):
    point = focus(AHEAD[name])
    assert all(0.5 < (point - each.position) @ each.forward < 30 for each in AHEAD[name])


def test_outward_cameras_focus_ahead_of_the_first():
    assert (focus(OUTWARD) - OUTWARD[0].position) @ OUTWARD[0].forward == pytest.approx(8)


@pytest.mark.parametrize("name", ["panorama", "parallel", "shaky", "walk", "fan", "survey", "outward"])
def test_up_without_a_common_target(name):
    assert up_direction(ALL[name])[2] > 0.999


@pytest.mark.parametrize("name", ["ring", "dome", "sphere"])
def test_surrounding_cameras_give_a_level_circle_that_loops(name):
    cameras = [replace(each, distortion=(0.1, 0, 0, 0, 0)) for each in INWARD[name]]
    path = orbit([cameras[0].resized(10, 10), *cameras[1:]], 8)
    azimuth, elevation = angles(path)
    np.testing.assert_allclose(np.diff(azimuth, append=azimuth[0]) % 360, 45)
    np.testing.assert_allclose(elevation, np.median(angles(cameras)[1]), atol=1e-9)
    for each in path:
        np.testing.assert_allclose(each.position + 4 * each.forward, TARGET)
        assert abs(each.pose[2, 0]) < 1e-9 and each.pose[2, 1] < 0
        assert (each.width, each.height, each.fx, any(each.distortion)) == (40, 30, 50, False)


def test_a_partial_capture_gives_a_loop_inside_what_it_covers():
    azimuth, elevation = angles(orbit(INWARD["arc"], 24))
    assert 140 < azimuth.min() < 155 and 205 < azimuth.max() < 220
    assert 10 < elevation.min() < 15 and 25 < elevation.max() < 30
    assert np.abs(np.diff(azimuth, append=azimuth[0])).max() < 10


@pytest.mark.parametrize("name", ALL)
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 1000), scale=st.floats(0.01, 1000), distance=st.sampled_from([0, 5e6]))
def test_results_move_with_the_poses(name, seed, scale, distance):
    random, cameras = np.random.default_rng(seed), ALL[name]
    rotation = np.linalg.qr(random.normal(size=(3, 3)))[0]
    rotation *= np.linalg.det(rotation)
    shift = distance * random.normal(size=3)
    scale = 1 if name in ("single", "panorama") else scale  # one place has no scale

    def moved(each):
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = rotation @ each.pose[:3, :3], scale * rotation @ each.position + shift
        return replace(each, pose=pose)

    others, close = [moved(each) for each in cameras], {"atol": 1e-4 * scale, "rtol": 0}
    np.testing.assert_allclose(focus(others), scale * rotation @ focus(cameras) + shift, **close)
    np.testing.assert_allclose(up_direction(others), rotation @ up_direction(cameras), atol=1e-9)
    for got, expected in zip(orbit(others, 5), orbit(cameras, 5), strict=True):
        np.testing.assert_allclose(got.position, moved(expected).position, **close)


def test_an_orbit_needs_cameras_and_frames():
    with pytest.raises(RayloomError, match="no cameras"):
        orbit([], 3)
    with pytest.raises(RayloomError, match="1 or more"):
        orbit(INWARD["ring"], 0)
