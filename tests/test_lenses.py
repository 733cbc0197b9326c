"""Every lens, both ways, against COLMAP's camera models and plain formulas."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rayloom
from rayloom.compute import cuda
from rayloom.compute.kernels import kernel
from rayloom.compute.language import to_int, vector
from rayloom.geometry.cameras import LENSES, Camera
from rayloom.geometry.lenses import rim, valid_pixels
from rayloom.geometry.rays import CameraTable, Rays, aim, camera_rays, project
from rayloom.geometry.space import Space
from rayloom.geometry.trigonometry import atan2, on_circle
from rayloom.scene import model_file
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import History, Scene, stored_origin
from rayloom.synthetic.scenes import SCENES, photograph, write_capture

PINHOLE = Camera.looking_at((3, -2, 1), (0, 0.2, 0), width=41, height=31, focal=45)
BARREL = replace(PINHOLE, fy=48.0, cx=21.0, distortion=(-0.2, 0.01, -0.002, 0.004, -0.003))
FISHEYE = replace(PINHOLE, fx=11.0, fy=11.5, cx=20.5, distortion=(0.03, -0.004, 3e-4, -1e-5, 0), lens="fisheye")
FOLDING = replace(FISHEYE, distortion=(-0.08, 0, 0, 0, 0))
PANORAMA = PINHOLE.resized(40, 20).panoramic()
CAMERAS = {"pinhole": PINHOLE, "barrel": BARREL, "fisheye": FISHEYE, "panorama": PANORAMA}
each_camera = pytest.mark.parametrize("camera", CAMERAS.values(), ids=CAMERAS)


@kernel
def aim_each(index, cameras, picks, rays):
    aim(rays, index, cameras, picks[index].x, vector(picks[index].y, picks[index].z))


@kernel
def project_each(index, cameras, offsets, pixels, scales, shown):
    pixels[index], scales[index], visible = project(cameras, 0, offsets[index])
    shown[index] = to_int(visible)


def projected(camera, offsets, device="cpu"):
    offsets = torch.as_tensor(offsets, dtype=torch.float32, device=device).contiguous()
    results = [torch.empty(len(offsets), *shape, device=device) for shape in ((2,), (2,), ())]
    project_each(len(offsets), CameraTable.of([camera], Space(), offsets.device), offsets, *results)
    pixels, scales, shown = (result.cpu().numpy() for result in results)
    return pixels, scales, shown > 0


def centres(camera):
    return np.mgrid[: camera.height, : camera.width][::-1].reshape(2, -1).T + 0.5


def sphere(count=4000):
    ways = np.random.default_rng(0).normal(size=(count, 3))
    return ways / np.linalg.norm(ways, axis=1, keepdims=True)


def fisheye_pixels(camera, directions):
    x, y, z = (np.asarray(directions, float) @ camera.pose[:3, :3]).T
    angle, azimuth = np.arctan2(np.hypot(x, y), z), np.arctan2(y, x)
    radius = angle * np.polyval([*camera.distortion[3::-1], 1], angle**2)
    return np.stack(
        [camera.fx * radius * np.cos(azimuth) + camera.cx, camera.fy * radius * np.sin(azimuth) + camera.cy], 1
    )


def test_the_series_match_numpy(device):
    @kernel
    def turn(index, angles, circle, points, found):
        circle[index], found[index] = on_circle(angles[index]), atan2(points[index].y, points[index].x)

    angles = torch.linspace(-2 * torch.pi, 2 * torch.pi, 20001, device=device)
    exact = torch.stack([angles.double().cos(), angles.double().sin()], 1)
    points, circle, found = (exact * 10 ** angles[:, None]).float(), exact.float() * 0, angles * 0
    points[0] = 0
    turn(len(angles), angles, circle, points, found)
    assert (circle - exact).abs().max() < 5e-7
    assert (found - torch.atan2(points[:, 1].double(), points[:, 0].double())).abs().max() < 5e-7


@each_camera
def test_both_ways_agree_with_colmap(camera, device):
    pycolmap = pytest.importorskip("pycolmap")
    intrinsics, (k1, k2, k3, p1, p2) = [camera.fx, camera.fy, camera.cx, camera.cy], camera.distortion
    model, parameters = {
        "perspective": ("FULL_OPENCV", [*intrinsics, k1, k2, p1, p2, k3, 0, 0, 0]),
        "fisheye": ("OPENCV_FISHEYE", [*intrinsics, *camera.distortion[:4]]),
        "equirectangular": ("EQUIRECTANGULAR", [camera.width, camera.height]),
    }[camera.lens]
    colmap = pycolmap.Camera(model=model, width=camera.width, height=camera.height, params=parameters)
    directions = camera_rays(camera, device).direction.cpu().numpy()
    local = directions @ camera.pose[:3, :3]
    known = (local[:, 2] > 0.01) | (camera.lens == "equirectangular")  # COLMAP's fisheye ends at 180 degrees
    expected = colmap.img_from_cam(local[known])
    np.testing.assert_allclose(expected, centres(camera)[known], atol=1e-4)
    np.testing.assert_allclose(projected(camera, 7 * directions[known], device)[0], expected, atol=1e-4)


@given(st.floats(-0.3, 0.3), st.floats(-0.05, 0.05), st.floats(-0.01, 0.01), st.floats(-0.002, 0.002), st.floats(5, 30))
def test_any_fisheye_goes_there_and_back_within_its_rim(k1, k2, k3, k4, focal):
    camera = replace(FISHEYE, fx=focal, fy=1.03 * focal, distortion=(k1, k2, k3, k4, 0))
    rays, valid = camera_rays(camera), valid_pixels(camera)
    valid = np.ones(len(rays.origin), bool) if valid is None else valid.ravel()
    torch.testing.assert_close(rays.direction.norm(dim=1), torch.ones(len(valid)))
    assert rays.footprint.isfinite().all() and ((rays.footprint > 0).numpy() == valid).all()
    np.testing.assert_allclose(fisheye_pixels(camera, rays.direction.numpy())[valid], centres(camera)[valid], atol=2e-3)
    pixels, _, visible = projected(camera, rays.direction[valid])
    np.testing.assert_allclose(pixels, centres(camera)[valid], atol=2e-3)
    assert visible.all()


def test_a_fisheye_sees_behind_itself():
    assert (camera_rays(FISHEYE).direction.numpy() @ FISHEYE.forward).min() < -0.4 and valid_pixels(FISHEYE) is None


@pytest.mark.parametrize("camera", [BARREL, FOLDING, replace(PINHOLE, distortion=(0, 0, 0, 0.02, 0.01)), PINHOLE])
def test_nothing_folds_back_into_the_picture(camera):
    ways = np.vstack([sphere(200_000), -camera.forward, np.zeros(3)])
    pixels, scales, visible = projected(camera, ways)
    assert np.isfinite(pixels).all() and np.isfinite(scales).all() and not visible[-2]
    inside = visible & (pixels >= 0).all(1) & (pixels < (camera.width, camera.height)).all(1)
    inside[-1] = False
    column, row = pixels[inside].astype(int).T
    nearest = camera_rays(camera).direction.numpy()[row * camera.width + column]
    assert inside.sum() > 1000 and np.einsum("ni,ni->n", nearest, ways[inside]).min() > 0.9


def test_the_rim_is_where_the_polynomial_flattens():
    angle, radius = rim(FOLDING.distortion, "fisheye")
    assert 1 - 0.24 * angle**2 == pytest.approx(0.1) and radius == pytest.approx(angle - 0.08 * angle**3)


@each_camera
def test_the_scale_is_the_pixels_speed(camera):
    ways = camera_rays(camera).direction.double().numpy()
    first = np.cross(ways, (0.3, 0.5, 0.8))
    first /= np.linalg.norm(first, axis=1, keepdims=True)
    steps = [1e-3 * first, 1e-3 * np.cross(ways, first)]
    speeds = [(projected(camera, ways + step)[0] - projected(camera, ways - step)[0]) / 2e-3 for step in steps]
    np.testing.assert_allclose(projected(camera, ways)[1], np.hypot(*speeds), rtol=0.03)


@pytest.mark.parametrize("camera", [PINHOLE, FISHEYE, PANORAMA], ids=LENSES)
def test_the_footprint_is_the_root_of_the_solid_angle(camera):
    def sides(name):
        ends = [camera_rays(replace(camera, **{name: getattr(camera, name) + shift})) for shift in (-0.05, 0.05)]
        return (ends[0].direction - ends[1].direction) / 0.1

    solid_angle = torch.linalg.cross(sides("cx"), sides("cy")).norm(dim=1)
    torch.testing.assert_close(camera_rays(camera).footprint, solid_angle.sqrt(), rtol=2e-3, atol=0)


def test_lenses_mix_in_one_table(device):
    cameras = list(CAMERAS.values())
    picks = torch.tensor([[view, 3, 7] for view in range(len(cameras))], dtype=torch.int32, device=device)
    rays = Rays.empty(len(picks), device)
    aim_each(len(picks), CameraTable.of(cameras, Space(), device), picks, rays)
    alone = [camera_rays(camera, device).direction[7 * camera.width + 3] for camera in cameras]
    torch.testing.assert_close(rays.direction, torch.stack(alone))


def test_cuda_code_is_single_precision_and_holds_other_lenses_only_where_needed():
    pytest.importorskip(cuda.MODULE)
    for camera in (PINHOLE, FISHEYE):
        projected(camera, sphere(1))
        table = CameraTable.of([camera], Space(), torch.device("cpu"))
        aim_each(1, table, torch.zeros(1, 3, dtype=torch.int32), Rays.empty(1, torch.device("cpu")))
    for each in (aim_each, project_each):
        codes = [each.ptx(signature, 86) for signature in each.word_counts]
        assert not any(".f64" in code or "call" in code for code in codes)
        assert {"0F40490FDB" in code.upper() or "0FC0490FDB" in code.upper() for code in codes} == {True, False}  # pi


class Shell(Scene):
    """Red, at one unit of normalised space along every ray."""

    def trace(self, rays):
        ones = torch.ones(len(rays.origin))
        return Pixels(torch.tensor([1.0, 0, 0]) * ones[:, None], 0 * ones, ones)

    def normals(self, points, directions):
        return -directions

    def tensors(self):
        return {}


SHELL = Shell(Space(radius=2.5), History("shell", {}, list(CAMERAS.values())), torch.device("cpu"))


@each_camera
def test_depth_is_along_the_axis_only_for_perspective(camera):
    cosine = (camera_rays(camera).direction.numpy() @ camera.forward).reshape(camera.height, camera.width)
    expected = 2.5 * cosine if camera.lens == "perspective" else 2.5
    np.testing.assert_allclose(SHELL.render(camera).depth, expected, rtol=1e-5)


def test_pictures_are_empty_beyond_the_rim():
    valid, picture = valid_pixels(FOLDING), SHELL.render(FOLDING, background=(0, 0, 1), normals=True)
    np.testing.assert_array_equal(picture.rgb, np.where(valid[..., None], (1, 0, 0), (0, 0, 1)))
    rgba, depth = photograph("landscape", FOLDING)
    for shown in (picture.opacity > 0, picture.depth.isfinite(), picture.normal.any(-1), rgba[..., 3] > 0):
        np.testing.assert_array_equal(shown, valid)
    assert np.isnan(depth[~valid]).all() and 0.3 < valid.mean() < 0.9


@pytest.mark.parametrize("lens", [FISHEYE, PANORAMA], ids=LENSES[1:])
def test_a_wide_photograph_shows_what_a_pinhole_does(lens):
    pinhole = SCENES["landscape"].camera(30, 15, 64)
    wide = replace(lens.resized(10 * lens.width, 10 * lens.height), pose=pinhole.pose)
    (rgba, depth), (wide_rgba, distance) = photograph("landscape", pinhole), photograph("landscape", wide)
    directions = camera_rays(pinhole).direction.numpy()
    column, row = projected(wide, directions)[0].astype(int).T
    assert np.median(np.abs(wide_rgba[row, column].astype(int) - rgba.reshape(-1, 4))[:, :3]) < 6
    assert np.nanmedian(np.abs(distance[row, column] * (directions @ pinhole.forward) / depth.ravel() - 1)) < 0.02


@pytest.mark.parametrize("lens", [FISHEYE, PANORAMA], ids=LENSES[1:])
def test_a_capture_is_written_through_any_camera(lens, tmp_path):
    options = {"size": 1, "views": 2, "test_views": 0}
    view = write_capture("landscape", tmp_path, **options, through=lambda each: replace(lens, pose=each.pose)).views[1]
    assert (view.camera.lens, view.camera.distortion) == (lens.lens, lens.distortion)
    np.testing.assert_allclose(view.read(), photograph("landscape", view.camera)[0], atol=2)


def test_the_model_file_keeps_each_lens():
    for stored, camera in zip(stored_origin(SHELL.contents())[1].cameras, CAMERAS.values(), strict=True):
        assert (stored.lens, stored.distortion, stored.fy) == (camera.lens, camera.distortion, camera.fy)


@pytest.mark.parametrize(("column", "value"), [(-1, 3), (-1, -1), (-1, 0.5), (-1, np.nan), (16, np.inf), (18, 0)])
def test_a_damaged_camera_is_refused(column, value, tmp_path):
    contents = SHELL.contents()
    contents.tensors["cameras"][1, column] = value
    model_file.write(tmp_path / "odd.rayloom", contents)
    with pytest.raises(rayloom.RayloomError, match=r"odd\.rayloom.*a camera has"):
        rayloom.load(tmp_path / "odd.rayloom", device="cpu")


def test_pixels_beyond_the_fold_of_a_barrel_distortion_are_finite_and_not_used():
    camera = Camera(np.eye(4), 64, 64, 38, 38, 32, 32, (-0.2, 0, 0, 0.01, 0))
    rays, valid = camera_rays(camera), valid_pixels(camera)
    assert rays.direction.isfinite().all() and 0.6 < valid.mean() < 0.9
    assert ((rays.footprint > 0).numpy() == valid.ravel()).all()
