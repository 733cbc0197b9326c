"""Lens models: the ones that a camera describes exactly, and the ones whose pictures are resampled."""

from dataclasses import replace

import numpy as np
import pycolmap
import pytest
from capture_files import NAMES, assert_refused, assert_same, ring, save, write_colmap_text, write_json, write_metashape

from rayloom.captures.calibration import PARAMETERS
from rayloom.captures.load import load_cameras, load_capture
from rayloom.captures.transforms_writer import write_transforms

WIDTH, HEIGHT = 160, 120
LARGE = [ring(1)[0].resized(WIDTH, HEIGHT)]
PINHOLE = (110, 112, 81, 59)
FISHEYE = {"lens": "fisheye"}
PANORAMA = {"lens": "equirectangular", "fx": 20 / np.pi, "fy": 20 / np.pi}
PIXEL_CENTRES = np.stack(np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), -1).reshape(-1, 2) + 0.5


def test_every_model_of_colmaps_is_known():
    models = set(pycolmap.CameraModelId.__members__) - {"INVALID"}
    counts = {name: len(pycolmap.Camera.create_from_model_name(1, name, 1.0, 2, 2).params) for name in models}
    assert counts == {name: len(parameters.split()) for name, parameters in PARAMETERS.items()}


@pytest.mark.parametrize(
    ("model", "parameters", "expected"),
    [
        ("SIMPLE_PINHOLE", (50, 19, 11), {"cx": 19, "cy": 11}),
        ("RADIAL", (50, 20, 10, 1, 2), {"distortion": (1, 2, 0, 0, 0)}),
        ("OPENCV", (50, 60, 20, 10, 1, 2, 3, 4), {"fy": 60, "distortion": (1, 2, 0, 3, 4)}),
        ("FULL_OPENCV", (50, 50, 20, 10, 1, 2, 3, 4, 5, 0, 0, 0), {"distortion": (1, 2, 5, 3, 4)}),
        ("FOV", (50, 50, 20, 10, 0), {}),
        ("DIVISION", (50, 50, 20, 10, 0), {}),
        ("EUCM", (50, 50, 20, 10, 0, 1), {}),
        ("SIMPLE_FISHEYE", (50, 20, 10), FISHEYE),
        ("SIMPLE_RADIAL_FISHEYE", (50, 20, 10, 1), FISHEYE | {"distortion": (1, 0, 0, 0, 0)}),
        ("OPENCV_FISHEYE", (50, 50, 20, 10, 1, 2, 3, 4), FISHEYE | {"distortion": (1, 2, 3, 4, 0)}),
        ("THIN_PRISM_FISHEYE", (50, 50, 20, 10, 1, 2, 0, 0, 3, 4, 0, 0), FISHEYE | {"distortion": (1, 2, 3, 4, 0)}),
        (
            "RAD_TAN_THIN_PRISM_FISHEYE",
            (50, 50, 20, 10, 1, 2, 3, 4, *[0] * 8),
            FISHEYE | {"distortion": (1, 2, 3, 4, 0)},
        ),
        ("EQUIRECTANGULAR", (40, 20), PANORAMA),
    ],
)
def test_exact_lenses_are_not_resampled(tmp_path, model, parameters, expected):
    write_colmap_text(tmp_path, ring(1), NAMES[:1], lens=(model, parameters))
    save(tmp_path / "images/a.png")
    capture = load_capture(tmp_path)
    assert_same(capture.cameras, [replace(ring(1)[0], **expected)])
    assert (capture.views[0].has_mask, capture.notes) == (False, ())


@pytest.mark.parametrize(
    ("top", "own", "expected"),
    [
        ({"is_fisheye": True, "k3": 3, "k4": 4, "p1": 0}, {}, FISHEYE | {"distortion": (0, 0, 3, 4, 0)}),
        ({"camera_model": "OPENCV", "is_fisheye": True}, {}, FISHEYE),
        (
            {"camera_model": "OPENCV_FISHEYE"},
            {"distortion_params": [1, 2, 3, 4, 0, 0]},
            FISHEYE | {"distortion": (1, 2, 3, 4, 0)},
        ),
        ({"is_fisheye": True}, {"is_fisheye": False}, {}),
        ({"camera_model": "OPENCV_FISHEYE"}, {"camera_model": "PINHOLE"}, {}),
        ({"latlong": True}, {}, PANORAMA),
        ({}, {"equirectangular": True, "fl_x": None, "fl_y": None}, PANORAMA),
        ({"camera_model": "EQUIRECTANGULAR"}, {"fl_x": 20, "fl_y": 20}, PANORAMA),
        ({"camera_model": "EQUIRECTANGULAR"}, {"fl_x": None, "fl_y": None}, PANORAMA),
    ],
)
def test_lenses_in_transforms_files(tmp_path, top, own, expected):
    file = write_json(tmp_path, ring(1), NAMES[:1], each=[own], **top)
    assert_same(load_cameras(file), [replace(ring(1)[0], **expected)])


def test_written_lenses_points_and_keys_are_read_back(tmp_path):
    lenses = [
        FISHEYE | {"distortion": (1, 2, 3, 4, 0)},
        PANORAMA | {"fy": 12, "cy": 8},
        {"distortion": (1, 2, 3, 4, 5)},
    ]
    cameras = [replace(camera, **lens) for camera, lens in zip(ring(), lenses, strict=True)]
    points = np.array([[5_400_000.123, 2, 3]])
    for name in NAMES:
        save(tmp_path / name)
    write_transforms(tmp_path / "transforms.json", cameras, NAMES, points=points, extra={"test_filenames": ["c.png"]})
    capture = load_capture(tmp_path)
    assert_same(capture.cameras, cameras)
    assert (capture.points().tolist(), capture.held_out[0].name) == (points.tolist(), "c.png")


def colmap_rays(model, parameters, pixels=PIXEL_CENTRES):
    return pycolmap.Camera(model=model, width=WIDTH, height=HEIGHT, params=parameters).cam_ray_from_img(pixels)


def rays_of(camera):
    scale = WIDTH / camera.width
    pixels = (np.stack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)), -1).reshape(-1, 2) + 0.5) * scale
    pinhole, (k1, k2, k3, p1, p2) = np.multiply((camera.fx, camera.fy, camera.cx, camera.cy), scale), camera.distortion
    if camera.lens == "fisheye":
        return colmap_rays("OPENCV_FISHEYE", [*pinhole, k1, k2, k3, p1], pixels)
    return colmap_rays("FULL_OPENCV", [*pinhole, k1, k2, p1, p2, k3, 0, 0, 0], pixels)


def pattern(rays):
    """A world whose colour changes by about 8 levels a pixel."""
    return 127.5 + 120 * np.sin(8 * rays)


def assert_resampled(folder, source_rays):
    """The picture through the source's lens becomes the picture through the view's."""
    save(folder / "images/a.png", np.rint(pattern(source_rays)).astype(np.uint8).reshape(HEIGHT, WIDTH, 3))
    capture = load_capture(folder)
    assert capture.notes == ("1 images are resampled to a simpler lens than their own",)
    for factor in (1, 2):
        (view,) = capture.downscaled(factor).views
        kept, error = view.read_mask(), view.read()[..., :3].reshape(-1, 3) - pattern(rays_of(view.camera))
        assert view.has_mask and kept.mean() > 0.9
        assert np.abs(error[kept.ravel()]).mean() < 0.5 * factor**2
    return capture.views[0]


RATIONAL = {"k1": 0.3, "k2": 0.1, "p1": 0.01, "p2": -0.02, "k3": 0, "k4": 0.5, "k5": 0.05, "k6": 0.01}


@pytest.mark.parametrize(
    ("model", "coefficients"),
    [
        ("FULL_OPENCV", RATIONAL),
        ("FOV", {"omega": 0.9}),
        ("DIVISION", {"k": -0.2}),
        ("DIVISION", {"k": -0.9}),
        ("EUCM", {"alpha": 0.6, "beta": 1.1}),
        ("THIN_PRISM_FISHEYE", {"k1": 0.1, "k2": 0, "p1": 0.02, "p2": 0, "k3": 0, "k4": 0, "sx1": 0.03, "sy1": 0}),
    ],
)
def test_other_lenses_are_resampled(tmp_path, model, coefficients):
    parameters = [*PINHOLE, *coefficients.values()]
    write_colmap_text(tmp_path / "colmap", LARGE, NAMES[:1], lens=(model, parameters))
    keys = dict(zip(("fl_x", "fl_y", "cx", "cy"), PINHOLE, strict=True))
    write_json(tmp_path / "json", LARGE, NAMES[:1], each=[keys], camera_model=model, **coefficients)
    for folder in ("colmap", "json"):
        assert_resampled(tmp_path / folder, colmap_rays(model, parameters))


def test_metashapes_skew_and_k4(tmp_path):
    def rays(skew):
        y = (PIXEL_CENTRES[:, 1] - 60) / 110
        seen = np.stack([(PIXEL_CENTRES[:, 0] - 80 - skew * y) / 110, y], 1)
        plane = seen
        for _ in range(200):
            plane = seen / (1 + 0.1 * np.square(plane).sum(1, keepdims=True) ** 4)
        return np.column_stack([plane, np.ones(len(plane))]) / np.hypot(np.hypot(*plane.T), 1)[:, None]

    write_metashape(tmp_path / "xml", LARGE, NAMES[:1], terms={"f": 110, "b2": 8, "k4": 0.1})
    kept = assert_resampled(tmp_path / "xml", rays(8)).read_mask()
    assert [kept[0, 1], kept[0, -2], kept[-1, 1], kept[-1, -2]] == [False, True, True, False]
    write_json(tmp_path / "json", LARGE, NAMES[:1], each=[{"fl_x": 110, "fl_y": 110}], k4=0.1)
    assert_resampled(tmp_path / "json", rays(0))


def test_masks_and_depth_are_resampled_with_the_image(tmp_path):
    keys = dict(zip(("fl_x", "fl_y", "cx", "cy"), PINHOLE, strict=True))
    layers = {"mask_path": "mask.png", "depth_file_path": "depth.png"}
    write_json(tmp_path, LARGE, NAMES[:1], each=[keys | layers], **RATIONAL)
    source = colmap_rays("FULL_OPENCV", [*PINHOLE, *RATIONAL.values()]).reshape(HEIGHT, WIDTH, 3)
    save(tmp_path / "images/a.png", np.zeros((HEIGHT, WIDTH), np.uint8))
    save(tmp_path / "mask.png", source[..., 0] < 0.45)
    save(tmp_path / "depth.png", np.where(source[..., 0] < -0.45, 1000, 3000).astype(np.uint16))
    (view,) = load_capture(tmp_path).views
    x, kept, depth = rays_of(view.camera)[:, 0].reshape(HEIGHT, WIDTH), view.read_mask(), view.read_depth()
    assert not kept[x > 0.451].any() and kept[10:-10][np.abs(x[10:-10]) < 0.44].all()
    assert set(depth[(x < -0.456) & kept]) == {1} and set(depth[(x > -0.444) & kept]) == {3}
    assert np.isnan(depth).any() and not kept[np.isnan(depth)].any()


def test_coefficients_that_make_no_lens(tmp_path):
    write_colmap_text(tmp_path, LARGE, NAMES[:1], lens=("DIVISION", (*PINHOLE, 1e9)))
    assert_refused(tmp_path, "maps no rays", load_cameras)
