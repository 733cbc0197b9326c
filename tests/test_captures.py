"""Reading and writing transforms files, and what a capture offers."""

import json
import math
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from rayloom.captures import checks
from rayloom.captures.load import load_cameras, load_capture
from rayloom.captures.transforms_writer import write_transforms
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera

LENS = {"w": 40, "h": 20, "fl_x": 50, "fl_y": 60, "cx": 19, "cy": 11}
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 40, 3), dtype=np.uint8)
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def frame(name="a.png", x=0.0, **keys):
    return {"file_path": name, "transform_matrix": [[1, 0, 0, x], [0, 1, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1]], **keys}


def write(folder, frames, file="transforms.json", **keys):
    (folder / file).write_text(json.dumps({**keys, "frames": frames}))
    return folder


def save(folder, *names, pixels=PIXELS, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name, format="PNG", exif=exif)


def lens(camera):
    return camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy


def names(views):
    return [view.name for view in views]


def test_poses_get_opencv_axes_and_keep_their_coordinates(tmp_path):
    save(tmp_path, "a.png")
    scaled = [[0, -0.01, 0, 5_400_000.123], [0.01, 0, 0, 2], [0, 0, 0.01, 3]]
    write(tmp_path, [frame(transform_matrix=scaled)], **LENS, k1=0.1, k2=0.2, k3=0.3, p1=0.4, p2=0.5)
    (view,) = load_capture(str(tmp_path)).views
    expected = [[0, 1, 0, 5_400_000.123], [1, 0, 0, 2], [0, 0, -1, 3], [0, 0, 0, 1]]
    np.testing.assert_allclose(view.camera.pose, expected, atol=1e-12, rtol=0)
    assert view.camera.distortion == (0.1, 0.2, 0.3, 0.4, 0.5)
    np.testing.assert_array_equal(view.read()[..., :3], PIXELS)


@pytest.mark.parametrize(
    ("top", "own", "expected"),
    [
        (LENS, {}, (40, 20, 50, 60, 19, 11)),
        ({"camera_angle_x": math.pi / 2}, {}, (40, 20, 20, 20, 20, 10)),
        ({"y_fov": 90, "fl_x": None}, {}, (40, 20, 10, 10, 20, 10)),
        ({"fl_x": "50", "camera_angle_x": 1}, {}, (40, 20, 50, 50, 20, 10)),
        (LENS, {"camera_angle_x": math.pi / 2, "cx": 21}, (40, 20, 20, 20, 21, 11)),
        ({}, {"w": 160.0, "h": 80.0, "fl_x": 200, "cx": 76}, (40, 20, 50, 50, 19, 10)),
        ({"w": 80, "fl_x": 100}, {}, (40, 20, 50, 50, 20, 10)),
        ({"w": 163, "h": 81, "fl_x": 163, "fl_y": 81}, {}, (40, 20, 40, 20, 20, 10)),
    ],
)
def test_intrinsics_follow_the_frame_and_its_image(tmp_path, top, own, expected):
    save(tmp_path, "a.png")
    assert lens(load_capture(write(tmp_path, [frame(**own)], **top)).cameras[0]) == pytest.approx(expected)


def test_distortion_as_a_list(tmp_path):
    write(tmp_path, [frame()], **LENS, distortion_params=[1, 2, 3, 0, 5, 6])
    assert load_cameras(tmp_path)[0].distortion == (1, 2, 3, 5, 6)


def test_blender_holds_out_test_or_else_val(tmp_path):
    for split in ("train", "val", "test"):
        save(tmp_path, f"{split}/r_0.5.png")
        write(tmp_path, [frame(f"./{split}/r_0.5")], f"transforms_{split}.json", camera_angle_x=1)
    capture = load_capture(tmp_path)
    assert capture.format == "blender"
    assert (names(capture.training), names(capture.held_out)) == (["train/r_0.5.png"], ["test/r_0.5.png"])
    assert names(load_capture(tmp_path / "transforms_test.json").views) == ["test/r_0.5.png"]
    assert len(load_cameras(tmp_path)) == 2
    assert capture.holding_out(2).views == capture.views
    assert "own split" in capture.holding_out(2).notes[0]
    (tmp_path / "test/r_0.5.png").unlink()
    assert names(load_capture(tmp_path).held_out) == ["val/r_0.5.png"]


def test_an_image_that_trains_is_never_held_out(tmp_path):
    save(tmp_path, "a.png")
    for split in ("train", "test"):
        write(tmp_path, [frame()], f"transforms_{split}.json", **LENS)
    capture = load_capture(tmp_path)
    assert (names(capture.training), capture.held_out, len(capture.notes)) == (["a.png"], (), 1)


@pytest.mark.parametrize(
    ("lists", "training", "held_out", "notes"),
    [
        ({}, "abc", "", 0),
        ({"train": "a", "val": "b", "test": "c"}, "a", "c", 1),
        ({"train": "ab", "val": "c"}, "ab", "c", 0),
        ({"test": "az"}, "bc", "a", 1),
        ({"train": "b"}, "b", "ac", 0),
        ({"train": "ab", "test": "bc"}, "ab", "c", 1),
    ],
)
def test_split_lists(tmp_path, lists, training, held_out, notes):
    save(tmp_path, *"abc")
    keys = {f"{split}_filenames": [f".\\{name}" for name in listed] for split, listed in lists.items()}
    capture = load_capture(write(tmp_path, [frame(name) for name in "abc"], **LENS, **keys))
    assert (names(capture.training), names(capture.held_out)) == (list(training), list(held_out))
    assert len(capture.notes) == notes


def test_holding_out_and_downscaling(tmp_path):
    listed = ["9.png", "10.png", "2.png", "1.png", "3.png"]
    save(tmp_path, *listed)
    capture = load_capture(write(tmp_path, [frame(name) for name in [*listed, "gone.png"]], **LENS))
    assert capture.notes == ("1 of 6 listed images are missing and were skipped",)
    assert names(capture.holding_out(2).held_out) == ["9.png", "2.png", "1.png"]
    assert lens(capture.downscaled(2).cameras[0]) == (20, 10, 25, 30, 9.5, 5.5)
    assert capture.downscaled(3).views[0].read().shape == (7, 13, 4)
    for factor in (0.5, math.nan, math.inf):
        with pytest.raises(RayloomError, match="1 or more"):
            capture.downscaled(factor)
    with pytest.raises(RayloomError, match="2 or more"):
        capture.holding_out(1)
    with pytest.raises(RayloomError, match="none to train on"):
        replace(capture, views=capture.views[:1]).holding_out(2)


@pytest.mark.parametrize(
    ("listed", "stored"),
    [
        (".\\images\\my photo.png", "images/my photo.png"),
        ("Images/a.png", "images/a.PNG"),
        ("images/a", "images/a.JPG"),
        ("C:\\Users\\someone\\scan\\left\\a.png", "left/a.png"),
        ("/no/such/place/photos/a.png", "images/a.png"),
        (unicodedata.normalize("NFD", "café.png"), "café.png"),
        ("images/a.png", "images_4/a.png"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_other_computers(tmp_path, listed, stored, encoding):
    save(tmp_path, stored)
    text = json.dumps({**LENS, "frames": [frame(listed)]}, indent=1, ensure_ascii=False)
    (tmp_path / "transforms.json").write_text(text, encoding=encoding, newline="\r\n")
    (view,) = load_capture(tmp_path).views
    assert view.image.samefile(tmp_path / stored)
    assert view.name.casefold() == stored.casefold()


def test_names_of_images_outside_the_folder_hold_no_absolute_path(tmp_path):
    save(tmp_path, "photos/a.png", "photos/b.png")
    (tmp_path / "poses").mkdir()
    write(tmp_path / "poses", [frame("../photos/a.png"), frame(str(tmp_path / "photos/b.png"))], **LENS)
    assert names(load_capture(tmp_path / "poses").views) == ["../photos/a.png", "photos/b.png"]


@pytest.mark.parametrize("describes_upright", [True, False])
def test_the_stated_size_decides_whether_orientation_tags_apply(tmp_path, describes_upright):
    save(tmp_path, "a.png", pixels=np.rot90(PIXELS) if describes_upright else PIXELS, orientation=6)
    save(tmp_path, "b.png", pixels=np.rot90(PIXELS, 2) if describes_upright else PIXELS, orientation=3)
    capture = load_capture(write(tmp_path, [frame("a.png"), frame("b.png")], **LENS))
    for view in capture.views:
        assert lens(view.camera) == tuple(LENS.values())
        np.testing.assert_array_equal(view.read()[..., :3], PIXELS)
    assert bool(capture.notes) != describes_upright


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"transform_matrix": np.full((4, 4), np.nan).tolist()}, "NaN"),
        ({"transform_matrix": np.diag([1, 1, 0, 1]).tolist()}, "singular"),
        ({"transform_matrix": np.diag([1, 1, -1, 1]).tolist()}, "mirrored"),
        ({"transform_matrix": [[1, 0.2, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]}, "sheared"),
        ({"transform_matrix": np.transpose(frame()["transform_matrix"]).tolist()}, "last row"),
        ({"transform_matrix": None}, "no 4x4"),
        ({"file_path": 3}, "file_path"),
        ({"file_path": "gone.png"}, "none of its training images"),
        ({"file_path": "traced.png"}, "rays_traced.dat: files with a ray"),
        ({"h": 30}, "a.png: is 40x20, another aspect ratio"),
        ({"w": 10**6}, "limits"),
        ({"fl_x": -1}, "positive focal length"),
        ({"fl_x": "50,5"}, "plain numbers"),
        ({"camera_angle_x": 60}, "radians"),
        ({"camera_model": "VR180_L"}, "VR180_L"),
        ({"camera_model": "FOV"}, "omega"),
        ({"camera_model": "EQUIRECTANGULAR", "fl_x": 10}, "more than a sphere"),
        ({"is_fisheye": "false"}, "true or false"),
        ({"orthographic": True}, "orthographic"),
        ({"ftheta_p1": 0.001}, "f-theta"),
        ({"from_mitsuba": True}, "Mitsuba"),
        ({"mask_path": 1}, "mask_path"),
        ({"fisheye_crop_radius": 0.5}, "in pixels"),
        ({"rolling_shutter": [0, 0, 1]}, "rolling shutter"),
        ({"train_filenames": "a.png"}, "list of names"),
        ({"test_filenames": ["a.png"]}, "no frame to train on"),
    ],
)
def test_a_bad_frame_is_one_line_with_the_cause(tmp_path, keys, cause):
    save(tmp_path, "a.png", "traced.png", "rays_traced.dat")
    with pytest.raises(RayloomError, match=cause) as raised:
        load_capture(write(tmp_path, [frame(**keys)], **LENS))
    assert str(raised.value).startswith(str(tmp_path)) and "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b"[" * 5000, "not valid JSON"),
        (b'{"a": "\xe9"}', "UTF-8"),
        (b"[]", "frames"),
        (b'{"w": 1, "w": 2}', "twice"),
        (b" " * 6000, "larger than"),
        (b'{"frames": [{}, {}, {}]}', "at most 2"),
        (json.dumps({"frames": [frame()]}).encode(), "no focal length"),
        (json.dumps({"fl_x": 90, "cx": 80, "frames": [frame()]}).encode(), "outside the image"),
        (json.dumps({**LENS, "frames": [frame(), frame(x=1)]}).encode(), "different frames use"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(checks, "MAX_CAMERA_BYTES", 5000)
    monkeypatch.setattr(checks, "MAX_FRAMES", 2)
    save(tmp_path, "a.png")
    (tmp_path / "transforms.json").write_bytes(content)
    with pytest.raises(RayloomError, match=f"transforms.json: .*{cause}"):
        load_capture(tmp_path)


@pytest.mark.parametrize(("name", "cause"), [("gone", "not exist"), ("a.png", "neither"), (".", "rayloom poses")])
def test_a_path_that_is_no_capture(tmp_path, name, cause):
    save(tmp_path, "a.png")
    with pytest.raises(RayloomError, match=cause):
        load_capture(tmp_path / name)


def test_cameras_need_an_image_only_for_their_size(tmp_path):
    frames = [frame("gone.png", 2), frame(None, 1), frame("a.png", 3)]
    assert [camera.position[0] for camera in load_cameras(write(tmp_path, frames, **LENS))] == [2, 1, 3]
    with pytest.raises(RayloomError, match='add "w" and "h"'):
        load_cameras(write(tmp_path, frames, camera_angle_x=1))
    save(tmp_path, "a.png")
    assert [(camera.width, camera.height) for camera in load_cameras(tmp_path)] == [(40, 20)] * 3


@settings(quick, max_examples=25)
@given(
    st.lists(st.tuples(st.floats(-1e7, 1e7), st.sampled_from([30, 41]), st.text(max_size=5)), min_size=1, max_size=3)
)
def test_written_cameras_are_read_back(tmp_path_factory, choices):
    path = tmp_path_factory.getbasetemp() / "written.json"
    cameras = [Camera.looking_at((x, 2, 1), (0, 0, 0), width=w, height=20, focal=w * 1.1) for x, w, _ in choices]
    cameras = [replace(camera, distortion=(0.1, 0.2, 0.3, 0.4, 0.5)) for camera in cameras]
    write_transforms(path, cameras, [name for *_, name in choices])
    for read, written in zip(load_cameras(path), cameras, strict=True):
        assert (lens(read), read.distortion) == (lens(written), written.distortion)
        np.testing.assert_allclose(read.pose, written.pose, atol=1e-12, rtol=0)


KEYS = [*LENS, *frame(), "x_fov", "camera_angle_y", "k1", "k4", "distortion_params", "camera_model", "time"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.just(10**400),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=6,
)
CHANGES = st.dictionaries(st.sampled_from([*KEYS, "rolling_shutter", "test_filenames"]), VALUES, max_size=2)


@quick
@given(CHANGES, CHANGES, st.sampled_from([load_cameras, lambda path: load_capture(path).cameras]))
def test_any_values_give_one_line_or_a_sound_camera(tmp_path_factory, top, own, load):
    folder = tmp_path_factory.getbasetemp() / "any"
    save(folder, "a.png")
    try:
        (camera,) = load(write(folder, [frame() | own], **(LENS | top)))
    except RayloomError as error:
        assert str(error).startswith(str(folder)) and len(str(error).splitlines()) == 1
    else:
        assert np.isfinite([*lens(camera), *camera.distortion]).all() and min(lens(camera)[:4]) > 0
        np.testing.assert_allclose(camera.pose[:3, :3] @ camera.pose[:3, :3].T, np.eye(3), atol=1e-12)


@pytest.mark.parametrize(
    ("name", "training", "held_out", "shape"),
    [("lego", 100, 25, (800, 800)), ("fox", 50, 0, (1920, 1080)), ("garden", 185, 0, (512, 512))],
)
def test_real_captures(data, name, training, held_out, shape):
    capture = load_capture(data / name)
    assert (len(capture.training), len(capture.held_out)) == (training, held_out)
    assert capture.views[0].read().shape == (*shape, 4)
