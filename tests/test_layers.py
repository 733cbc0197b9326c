"""Masks, alpha, depth maps and points."""

import os

import numpy as np
import pytest
from capture_files import NAMES, PIXELS, assert_refused, put, ring, save, write_json
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rayloom.captures import checks
from rayloom.captures.layers import DepthMap, Mask
from rayloom.captures.load import load_capture
from rayloom.captures.points import read_ply
from rayloom.errors import RayloomError

KEPT = PIXELS[..., 0] > 30
MILLIMETRES = PIXELS[..., 1].astype(np.uint16) * 20 + 500
BOTH = {"mask_path": "m.png", "depth_file_path": "d.png"}


def capture_with(folder, **keys):
    if not (folder / "images/a.png").exists():
        save(folder / "images/a.png")
    return load_capture(write_json(folder, ring(1), NAMES[:1], each=[keys]))


def view_with(folder, **keys):
    return capture_with(folder, **keys).views[0]


@pytest.mark.parametrize(
    "pixels",
    [
        KEPT,
        KEPT.astype(np.uint8),
        KEPT.astype(np.uint16),
        (KEPT[..., None] * (0, 0, 255)).astype(np.uint8),
        (KEPT[..., None] * (0, 0, 0, 255)).astype(np.uint8),
        (KEPT[..., None] * (0, 0, 0, 255) + (255, 255, 255, 0)).astype(np.uint8),
        KEPT.repeat(3, 0).repeat(3, 1),
    ],
)
def test_black_is_ignored_and_in_dynamic_masks_the_rest(tmp_path, pixels):
    save(tmp_path / "own/m.png", pixels)
    view = view_with(tmp_path, mask_path="own\\m.png")
    np.testing.assert_array_equal(view.read_mask(), KEPT)
    assert (view.read()[..., 3] == 255).all()
    save(tmp_path / "images/dynamic_mask_a.png", pixels)
    np.testing.assert_array_equal(view_with(tmp_path).read_mask(), ~KEPT)
    assert not view_with(tmp_path, mask_path="own/m.png").read_mask().any()


def test_a_jpeg_mask_has_clean_edges(tmp_path):
    kept = np.add.outer(np.arange(20), np.arange(40)) > 25
    Image.fromarray(kept).convert("L").save(tmp_path / "m.jpg")
    np.testing.assert_array_equal(view_with(tmp_path, mask_path="m.jpg").read_mask(), kept)


@given(st.integers(1, 90), st.integers(1, 50))
def test_a_resized_pixel_is_kept_only_if_all_of_it_is(tmp_path_factory, width, height):
    path = tmp_path_factory.getbasetemp() / "resized.png"
    save(path, KEPT)
    expected = KEPT.repeat(height, 0).repeat(width, 1).reshape(height, 20, width, 40).all((1, 3))
    np.testing.assert_array_equal(Mask(path=path).read((width, height)), expected)


@pytest.mark.parametrize("tag", range(1, 9))
def test_layers_turn_as_their_image_does(tmp_path, tag):
    stored = PIXELS.transpose(1, 0, 2) if tag >= 5 else PIXELS
    save(tmp_path / "images/a.png", stored, tag)
    save(tmp_path / "images/b.png", np.rot90(PIXELS), 6)  # shows that the cameras describe upright pictures
    save(tmp_path / "m.png", stored[..., 0] > 30)
    save(tmp_path / "d.png", stored[..., 1].astype(np.uint16) + 1)
    view = load_capture(write_json(tmp_path, ring(2), NAMES[:2], each=[BOTH, {}])).views[0]
    assert view.orientation == tag
    np.testing.assert_array_equal(view.read_mask(), view.read()[..., 0] > 30)
    np.testing.assert_allclose(view.read_depth() * 1000, view.read()[..., 1] + 1.0, rtol=1e-6)


@pytest.mark.parametrize("describes_upright", [True, False])
def test_a_mask_drawn_on_the_upright_picture(tmp_path, describes_upright):
    stored = np.rot90(PIXELS) if describes_upright else PIXELS
    save(tmp_path / "images/a.png", stored, 6)
    save(tmp_path / "m.png", np.rot90(stored, -1)[..., 0] > 30)
    np.testing.assert_array_equal(view_with(tmp_path, mask_path="m.png").read_mask(), KEPT)


def test_the_image_circle_follows_the_size(tmp_path):
    save(tmp_path / "images/a.png", PIXELS[::2, ::2])
    kept = view_with(tmp_path, is_fisheye=True, fisheye_crop_radius=11).read_mask()
    assert np.flatnonzero(kept[5]).tolist() == list(range(5, 15)) and np.flatnonzero(kept[0]).tolist() == [8, 9, 10, 11]


@pytest.mark.parametrize(("key", "level"), [("white_transparent", 255), ("black_transparent", 0)])
def test_a_transparent_colour_stays_out_of_reduced_pixels(tmp_path, key, level):
    pixels = np.full((20, 40, 3), 100, np.uint8)
    pixels[::2] = level
    save(tmp_path / "images/a.png", pixels)
    (view,) = capture_with(tmp_path, **{key: True}).downscaled(2).views
    assert (view.read() == (100, 100, 100, 128)).all() and not view.has_mask


@pytest.mark.parametrize("name", ["a.alpha.png", "a.png.alpha.png"])
def test_alpha_in_its_own_file(tmp_path, name):
    save(tmp_path / "images" / name, PIXELS[..., 2].repeat(2, 0).repeat(2, 1))
    np.testing.assert_array_equal(view_with(tmp_path).read(), PIXELS[..., [0, 1, 2, 2]])


@pytest.mark.parametrize(
    ("name", "dtype", "invalid"),
    [
        ("d.png", "u2", [0, 65535]),
        ("d.tif", "i4", [0, -1]),
        ("d.tif", "f4", [np.nan, np.inf]),
        ("d.npy", "f8", [0, np.nan]),
        ("d.npy", "i2", [0, -1]),
    ],
)
def test_depth_is_in_millimetres(tmp_path, name, dtype, invalid):
    stored, expected = MILLIMETRES.astype(dtype), MILLIMETRES / 1000
    stored[0, :2], expected[0, :2] = invalid, np.nan
    np.save(tmp_path / name, stored[..., None]) if name.endswith("npy") else save(tmp_path / name, stored)
    view = view_with(tmp_path, depth_file_path=name)
    assert view.has_depth and view.read_depth().dtype == np.float32
    np.testing.assert_allclose(view.read_depth(), expected, rtol=1e-6)


def test_depth_of_another_size_is_never_averaged(tmp_path):
    save(tmp_path / "d.png", MILLIMETRES[:10, :20])
    capture = capture_with(tmp_path, depth_path="d.png", integer_depth_scale=2)
    np.testing.assert_array_equal(capture.views[0].read_depth(), 2 * MILLIMETRES[:10, :20].repeat(2, 0).repeat(2, 1))
    np.testing.assert_array_equal(capture.downscaled(10).views[0].read_depth(), 2 * MILLIMETRES[2:10:5, 2:20:5])
    assert not view_with(tmp_path, depth_path="d.png").has_depth
    assert not view_with(tmp_path, depth_path="d.png", integer_depth_scale=2, enable_depth_loading=False).has_depth


def test_depth_through_a_fisheye_is_along_the_ray(tmp_path):
    save(tmp_path / "d.png", np.full((20, 40), 1000, np.uint16))
    lens = {"is_fisheye": True, "fl_x": 10, "fl_y": 10, "cy": 0.5, "cx": 0.5, "k1": 0.1}
    assert (view_with(tmp_path, **lens, depth_file_path="d.png").read_depth() == 1).all()
    depth = view_with(tmp_path, **lens, depth_path="d.png", integer_depth_scale=0.001).read_depth()
    np.testing.assert_allclose(depth[0, [0, 11, 39]], [1, 1 / np.cos(1), np.nan], rtol=1e-5)


def test_missing_layers_are_counted_and_reduced_ones_found(tmp_path):
    keys = {"mask_path": "own/m.png", "depth_file_path": "depths/d.png"}
    capture = capture_with(tmp_path, **keys)
    assert [note.split(" are missing")[0] for note in capture.notes] == ["1 listed masks", "1 listed depth maps"]
    assert not capture.views[0].has_mask and not capture.views[0].has_depth
    (tmp_path / "images").rename(tmp_path / "images_2")
    save(tmp_path / "depths_2/d.png", MILLIMETRES)
    assert view_with(tmp_path, **keys).has_depth


def test_bad_layers_are_named(tmp_path):
    def read(folder):
        return view_with(folder, **BOTH).read_depth()

    save(tmp_path / "d.png", PIXELS[..., 0])
    assert_refused(tmp_path, "d.png: has 8-bit", read)
    save(tmp_path / "d.png", MILLIMETRES)
    os.truncate(tmp_path / "d.png", 400)
    assert_refused(tmp_path, "d.png: is damaged", read)
    save(tmp_path / "m.png", KEPT[:, :20])
    assert_refused(tmp_path, "m.png: is 20x20, another aspect ratio", read)
    os.truncate(tmp_path / "d.png", checks.MAX_DATA_BYTES + 1)
    assert_refused(tmp_path, "d.png: is larger than 4,096 MiB", read)
    np.save(tmp_path / "d.npy", PIXELS)
    assert_refused(tmp_path / "d.npy", "shape", lambda path: DepthMap(path=path, unit=1).read((40, 20)))


POINTS = [[5_400_000.5, 2, 3], [4, 5, -6]]


def ply(encoding, points=POINTS):
    header = (
        f"ply\r\nformat {encoding} 1.0\r\ncomment end_header é\r\nelement vertex {len(points)}\r\n"
        "property uchar red\r\nproperty double z\r\nproperty float y\r\nproperty float64 x\r\nelement face 1\r\n"
        "property list uchar int vertex_indices\r\nend_header\r\n"
    ).encode()
    if encoding == "ascii":
        return header + "".join(f"9 {z} {y} {x}\r\n" for x, y, z in points).encode() + b"3 0 1 0\r\n"
    order = ">" if "big" in encoding else "<"
    return header + np.array([(9, z, y, x) for x, y, z in points], f"u1,{order}f8,{order}f4,{order}f8").tobytes()


ENCODINGS = ["ascii", "binary_little_endian", "binary_big_endian"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_points_are_read_late_and_in_the_world_of_the_poses(tmp_path, encoding):
    put(tmp_path / "p.ply", ply(encoding, [[0, 0, 0]]))
    for name in NAMES:
        save(tmp_path / "images" / name)
    applied = [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0]]
    capture = load_capture(write_json(tmp_path, ring(), NAMES, ply_file_path="p.ply", applied_transform=applied))
    put(tmp_path / "p.ply", ply(encoding, [*POINTS, [np.nan, 0, 0]]))
    points = capture.downscaled(2).holding_out(2).points()
    assert (points.dtype, points.tolist(), capture.notes) == (np.float64, POINTS, ())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        (b"solid", "is not a PLY"),
        (ply("binary_big_endian")[:-1], "truncated"),
        (ply("ascii").replace(b"vertex 2", b"vertex 99999999999"), "truncated"),
        (ply("ascii").replace(b"-6", b"six"), "not 4 numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_points_are_only_noted(tmp_path, content, cause):
    if content:
        put(tmp_path / "p.ply", content)
    capture = capture_with(tmp_path, ply_file_path="p.ply")
    assert capture.points().shape == (0, 3)
    (note,) = capture.notes
    assert "p.ply" in note and cause in note


@settings(max_examples=200)
@given(st.sampled_from(ENCODINGS), st.integers(0, 260), st.sampled_from([0, 1, 5, 999]), st.binary(max_size=4))
def test_any_damage_to_points_gives_one_line_or_finite_points(tmp_path_factory, encoding, start, removed, inserted):
    path = tmp_path_factory.getbasetemp() / "damaged.ply"
    path.write_bytes(ply(encoding)[:start] + inserted + ply(encoding)[start + removed :])
    try:
        points = read_ply(path)
    except RayloomError as error:
        assert str(error).startswith(str(path)) and len(str(error).splitlines()) == 1
    else:
        assert points.shape[1] == 3 and np.isfinite(points).all()
        assert removed != 999 or inserted or encoding == "ascii" or points.tolist() == POINTS


def test_a_real_sensors_depth_agrees_between_views(data):
    first, second = load_capture(data / "kitchen").views[:2]
    one, other, depth = first.camera, second.camera, first.read_depth()
    rows, columns = np.nonzero(np.isfinite(depth))
    rays = np.stack([(columns + 0.5 - one.cx) / one.fx, (rows + 0.5 - one.cy) / one.fy, np.ones(len(rows))], 1)
    local = ((rays * depth[rows, columns, None]) @ one.pose[:3, :3].T + one.position - other.position) @ other.pose[
        :3, :3
    ]
    x, y = (local[:, :2] / local[:, 2:] * other.fx + (other.cx, other.cy)).astype(int).T
    seen = (x >= 0) & (x < other.width) & (y >= 0) & (y < other.height)
    assert np.nanmedian(np.abs(second.read_depth()[y[seen], x[seen]] / local[seen, 2] - 1)) < 0.02
