"""The focus, the up direction, the orbit and the fly-through of many arrangements of cameras."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayloom.captures.load import load_capture
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.geometry.gaze import focus, up_direction
from rayloom.geometry.paths import fly_through, orbit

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
STEPS = np.arange(0.5, 10, 0.5)
CORRIDOR = [camera((x, 0, 1), (x + 1, 0, 1)) for x in -STEPS[::-1]] + [camera((0, y, 1), (0, y + 1, 1)) for y in STEPS]
PANORAMAS = [camera((x, y, 1), (x + 1, y, 1)).resized(400, 200).panoramic() for x in range(4) for y in range(3)]
ALL = INWARD | AHEAD | {"outward": OUTWARD, "corridor": CORRIDOR, "panoramas": PANORAMAS}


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
    for path in (orbit, fly_through):
        for got, expected in zip(path(others, 5), path(cameras, 5), strict=True):
            np.testing.assert_allclose(got.position, moved(expected).position, atol=3e-3 * scale, rtol=0)
            np.testing.assert_allclose(got.pose[:3, :3], moved(expected).pose[:3, :3], atol=3e-3)


@pytest.mark.parametrize("path", [orbit, fly_through])
def test_a_path_needs_cameras_and_frames(path):
    with pytest.raises(RayloomError, match="no cameras"):
        path([], 3)
    for frames in (0, 10**6):
        with pytest.raises(RayloomError, match="1 or more, and at most"):
            path(INWARD["ring"], frames)


def places(cameras):
    return np.array([each.position for each in cameras])


def strays(path, cameras):
    return np.linalg.norm(places(path)[:, None] - places(cameras), axis=2).min(axis=1).max()


def turns(path):
    """Degrees from each frame to the next."""
    rotations = np.array([each.pose[:3, :3] for each in path])
    return np.degrees(np.linalg.norm(np.diff(rotations, axis=0), axis=(1, 2)) / np.sqrt(2))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.filterwarnings("error")
def test_every_path_is_level_and_calm(name):
    up, loop = up_direction(ALL[name]), orbit(ALL[name], 360)
    for path in ([*loop, loop[0]], fly_through(ALL[name])):
        assert max(abs(each.pose[:3, 0] @ up) for each in path) < 1e-9 and turns(path).max() < 5
        assert {(each.lens, each.distortion) for each in path} == {("perspective", (0,) * 5)}


@pytest.mark.parametrize("name", ["panorama", "parallel", "shaky", "walk", "survey", "corridor", "panoramas"])
def test_an_orbit_without_a_subject_moves_among_the_cameras(name):
    path = orbit(ALL[name], 40)
    assert strays(path, ALL[name]) < 0.75 and (np.ptp(places(path), axis=0).max() > 2 or turns(path).sum() > 40)


def test_an_orbit_over_rows_looks_down_with_one_heading():
    path = orbit(AHEAD["survey"], 12)
    assert turns(path).max() < 1e-9 and path[0].forward[2] == pytest.approx(-1)


def test_an_orbit_in_a_room_turns_once_and_looks_outwards():
    path = orbit(OUTWARD, 36)
    np.testing.assert_allclose(turns(path), 10, atol=0.1)
    assert all(3 < (each.position - TARGET) @ each.forward < 4 for each in path)


def test_wide_lenses_give_a_quarter_turn_and_a_focus_amid_them():
    fisheyes = [replace(each, lens="fisheye", fx=10, fy=10) for each in OUTWARD]
    for cameras, picture in ((PANORAMAS, (128, 96, 64)), (fisheyes, (40, 30, 20))):
        np.testing.assert_allclose(focus(cameras), places(cameras).mean(axis=0))
        np.testing.assert_allclose(up_direction(cameras), (0, 0, 1), atol=1e-9)
        assert [(each.width, each.height, each.fx) for each in orbit(cameras, 1)] == [picture]


def test_a_flight_among_panoramas_faces_where_it_goes():
    path = fly_through(
        [replace(each, pose=each.pose[:, [2, 1, 0, 3]] * (-1, 1, 1, 1)).panoramic() for each in CORRIDOR]
    )
    np.testing.assert_allclose([path[9].forward, path[-9].forward], [(1, 0, 0), (0, 1, 0)], atol=1e-3)


def test_a_flight_is_even_and_free_of_shake():
    random = np.random.default_rng(1)

    def shaken(each):
        aside, aim, roll = random.normal(0, 0.03, (3, 3))
        return camera(each.position + aside, TARGET + 3 * aim, up=np.add(roll, (0, 0, 1)))

    cameras = [shaken(each) for each in around(270 * np.linspace(0, 1, 200) ** 2, [20])]
    path = fly_through(cameras, 200)
    speeds = np.linalg.norm(np.diff(places(path), axis=0), axis=1)
    assert speeds.std() < 0.03 * speeds.mean() and strays(path, cameras) < 0.15
    assert np.abs(np.diff([each.forward for each in path], 2, axis=0)).max() < 0.002
    assert np.linalg.norm(places(path)[[0, -1]] - places(cameras)[[0, -1]], axis=1).max() < 0.01


@given(st.integers(0, 1000))
def test_a_flight_finds_the_order_of_shuffled_cameras(seed):
    cameras = around(np.random.default_rng(seed).permutation(range(10, 300, 10)), [20])
    steps = np.diff(angles(fly_through(cameras, 57))[0])
    np.testing.assert_allclose(steps * np.sign(steps[0]), 5, atol=0.2)


@pytest.mark.parametrize("cameras", [INWARD["opposite"], INWARD["sphere"], around([0, 180], [10])])
def test_a_flight_goes_round_the_subject_and_keeps_it_in_view(cameras):
    path = fly_through(cameras)
    offsets = TARGET - places(path)
    np.testing.assert_allclose(np.linalg.norm(offsets, axis=1), 4, rtol=0.02)
    assert min(offset @ each.forward for offset, each in zip(offsets, path, strict=True)) > 3.8


def test_a_jump_in_the_order_goes_round_the_corner():
    assert strays(fly_through([*CORRIDOR, *CORRIDOR[:5]]), CORRIDOR) < 0.5


def test_many_cameras_are_thinned():
    cameras = around(np.linspace(0, 300, 5000), [20])
    assert strays(fly_through(cameras, 30), cameras) < 0.01


@pytest.mark.parametrize("name", ["fox", "garden", "kitchen", "lego", "fern"])
def test_a_flight_through_a_real_capture(data, name):
    cameras = [view.camera for view in load_capture(data / name).training]
    path, spread = fly_through(cameras), np.sqrt(places(cameras).var(axis=0).sum())
    assert strays(path, cameras) < 0.4 * spread and strays(cameras, path) < 0.5 * spread and turns(path).max() < 2.5
