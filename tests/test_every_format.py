"""What real captures look like, in every format."""

import os
import pickle
import shutil
import subprocess
import sys
import unicodedata
from dataclasses import replace

import numpy as np
import OpenEXR
import pytest
from capture_files import NAMES, PIXELS, WRITERS, assert_refused, assert_same, put, ring, save, with_pose, write_capture
from hypothesis import given, settings
from hypothesis import strategies as st

from rayloom.captures import checks
from rayloom.captures.finding import list_images
from rayloom.captures.load import NoPosesError, load_cameras, load_capture
from rayloom.errors import RayloomError

every_format = pytest.mark.parametrize("kind", WRITERS)


@every_format
@pytest.mark.parametrize("origin", [(0, 0, 0), (690_000.125, 5_400_000.25, 300)])
def test_cameras_keep_their_coordinates(tmp_path, kind, origin):
    cameras = ring(origin=origin)
    file, images = write_capture(kind, tmp_path, cameras)
    for path in (tmp_path, file):
        capture = load_capture(path)
        assert_same(capture.cameras, cameras, atol=1e-7)
        assert ([view.image for view in capture.training], capture.notes) == (images, ())
    assert load_capture(tmp_path).format == kind.split()[0]
    np.testing.assert_array_equal(capture.views[0].read()[..., :3], PIXELS)
    shutil.rmtree(images[0].parent)
    assert_same(load_cameras(tmp_path), cameras, atol=1e-7)
    assert_refused(tmp_path, "none of its training images exists")


@every_format
def test_a_capture_from_another_computer(tmp_path, monkeypatch, kind):
    folder = tmp_path / "mön dossier"
    file, images = write_capture(kind, folder, names=["a 1 2.JPG", "b.v2.png", "café.png"])
    images[2].rename(images[2].with_name(unicodedata.normalize("NFD", "café.png")))
    for text in [path for path in folder.rglob("*") if path.suffix in (".txt", ".json", ".xml")]:
        text.write_text(text.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    for path in list(folder.rglob("*")):
        put(path.with_name(f"._{path.name}"), b"\0\5\26\7")
        put(path.with_name(".DS_Store"), b"\0\0\0\1")
    monkeypatch.chdir(file.parent)
    for path in (folder, file.name, "."):
        capture = load_capture(path)
        assert_same(capture.cameras, ring())
        assert [view.name.partition("/")[2] for view in capture.views] == ["a 1 2.JPG", "b.v2.png", "café.png"]
        assert capture.notes == ()


@pytest.mark.parametrize("kind", ["colmap text", "colmap binary", "metashape"])
def test_backslashes_and_absolute_paths(tmp_path, kind):
    stored = ["left/a.png", "b.png", "c.png"]
    write_capture(kind, tmp_path, names=stored)
    WRITERS[kind](tmp_path, ring(), ["left\\a.png", "C:\\Users\\someone\\b.png", "/home/someone/scan/c.png"])
    views = {view.name: view.camera for view in load_capture(tmp_path).views}
    assert_same([views[f"images/{name}"] for name in stored], ring())


@every_format
def test_a_missing_image_never_shifts_the_others(tmp_path, kind):
    write_capture(kind, tmp_path)[1][1].unlink()
    if kind == "llff":
        assert_refused(tmp_path, "images: has 2 images for the 3 poses")
    else:
        capture = load_capture(tmp_path)
        assert_same(capture.cameras, ring()[::2])
        assert capture.notes == ("1 of 3 listed images are missing and were skipped",)
    assert_same(load_cameras(tmp_path), ring())


@every_format
@pytest.mark.parametrize("describes_upright", [True, False])
def test_orientation_tags(tmp_path, kind, describes_upright):
    for image in write_capture(kind, tmp_path)[1]:
        save(image, np.rot90(PIXELS) if describes_upright else PIXELS, orientation=6)
    capture = load_capture(tmp_path)
    assert_same(capture.cameras, ring())
    np.testing.assert_array_equal(capture.views[1].read()[..., :3], PIXELS)
    assert bool(capture.notes) != describes_upright


@every_format
def test_intrinsics_follow_each_image(tmp_path, kind):
    _, images = write_capture(kind, tmp_path)
    save(images[1], PIXELS[::2, ::2])
    a, b, c = ring()
    assert_same(load_capture(tmp_path).cameras, [a, replace(b, width=20, height=10, fx=25, fy=25, cx=10, cy=5), c])
    save(images[2], PIXELS[:, :30])
    assert_refused(tmp_path, "c.png: is 30x20, another aspect ratio than the 40x20")


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind not in ("nsvf", "srn")])
def test_several_cameras_and_reduced_folders(tmp_path, kind):
    cameras = [replace(camera, fx=50 + i, fy=50 + i) for i, camera in enumerate(ring())]
    WRITERS[kind](tmp_path, cameras, NAMES)
    for name in NAMES:
        save(tmp_path / "images_4" / name, PIXELS[::4, ::4])
        save(tmp_path / "images_10" / name, PIXELS[::10, ::10])
    assert_same(load_capture(tmp_path).cameras, [camera.resized(10, 5) for camera in cameras])


@every_format
def test_masks_in_their_folder(tmp_path, kind):
    write_capture(kind, tmp_path)
    kept = PIXELS[..., 0] > 100
    save(tmp_path / "masks/a.png.png", kept)
    save(tmp_path / "masks/b.png", ~kept)
    a, b, c = load_capture(tmp_path).views
    assert (a.has_mask, c.has_mask, c.read_mask(), c.has_depth, c.read_depth()) == (True, False, None, False, None)
    np.testing.assert_array_equal([a.read_mask(), b.read_mask()], [kept, ~kept])


@every_format
@pytest.mark.parametrize(("index", "value", "cause"), [(np.s_[0, 3], np.nan, "NaN"), (np.s_[:3, :3], 0, "singular")])
def test_a_bad_pose(tmp_path, kind, index, value, cause):
    a, b, c = ring()
    write_capture(kind, tmp_path, [a, with_pose(b, index, value), c])
    assert str(assert_refused(tmp_path, cause)).startswith(str(tmp_path))


@every_format
def test_a_truncated_image(tmp_path, kind):
    image = write_capture(kind, tmp_path)[1][0]
    image.write_bytes(image.read_bytes()[:-500])
    assert_refused(tmp_path, "a.png: is truncated", lambda path: load_capture(path).views[0].read())


@every_format
def test_files_and_folders_in_each_others_places(tmp_path, kind):
    file, images = write_capture(kind, tmp_path)
    shutil.rmtree(images[0].parent)
    put(images[0].parent, "")
    assert_refused(tmp_path, f"{images[0].parent.name}: is a file where a folder belongs")
    file = file.rename(file.with_name("cameras.xml")) if kind == "metashape" else file
    file.unlink()
    file.mkdir()
    assert_refused(tmp_path, f"{file.name}: is not a regular file")


@every_format
def test_limits(tmp_path, monkeypatch, kind):
    file, images = write_capture(kind, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(checks, "MAX_FRAMES", 2)
        assert_refused(tmp_path, "too many frames; keep at most 2")
    with monkeypatch.context() as patch:
        patch.setattr("rayloom.captures.images.MAX_BYTES", 2000)
        assert_refused(tmp_path, f"{images[0].name}: is larger than")
    os.truncate(file, checks.MAX_DATA_BYTES + 1)  # takes no room on disk
    assert_refused(tmp_path, f"{file.name}: is larger than")
    WRITERS[kind](tmp_path, [camera.resized(70_000, 35_000) for camera in ring()], NAMES)
    assert_refused(tmp_path, "70000x35000 is outside the limits", load_cameras)


@every_format
def test_work_grows_no_faster_than_the_images(tmp_path, kind):
    """Counts calls, which unlike seconds are the same on a busy machine."""
    calls = {}
    for count in (2, 6, 60):  # the first warms the imports
        write_capture(kind, tmp_path / str(count), names=[f"{index:02}.png" for index in range(count)])
        events = []
        sys.setprofile(lambda *_, events=events: events.append(None))
        try:
            load_capture(tmp_path / str(count))
        finally:
            sys.setprofile(None)
        calls[count] = len(events)
    assert calls[60] <= 10 * calls[6]


@every_format
@settings(max_examples=60)
@given(st.data())
def test_damaged_files_give_one_line_or_sound_cameras(tmp_path_factory, kind, data):
    folder = tmp_path_factory.getbasetemp() / f"damaged {kind}"
    write_capture(kind, folder)
    file = data.draw(st.sampled_from(sorted(path for path in folder.rglob("*.*") if path.suffix != ".png")))
    content = file.read_bytes()
    start, removed = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 4, 8, len(content)]))
    inserts = st.sampled_from([b"", b"\n", b" ", b"-", b"nan", b"e99", b"9" * 30, b"\xff" * 8, bytes(8)])
    file.write_bytes(content[:start] + data.draw(inserts | st.binary(max_size=8)) + content[start + removed :])
    try:
        capture = load_capture(folder)
    except RayloomError as error:
        assert str(error).startswith(str(folder)) and len(str(error).splitlines()) == 1
        return
    assert np.isfinite(capture.points()).all()
    for camera in capture.cameras:
        assert np.isfinite([*camera.position, camera.cx, camera.cy]).all() and min(camera.fx, camera.fy) > 0
        np.testing.assert_allclose(camera.pose[:3, :3] @ camera.pose[:3, :3].T, np.eye(3), atol=1e-12)


def test_plain_captures_need_no_optional_library(tmp_path):
    kinds = [kind for kind in WRITERS if "colmap" not in kind]
    for kind in kinds:
        write_capture(kind, tmp_path / kind)
    script = (
        "import sys; from rayloom.captures.load import load_capture\n"
        "for path in sys.argv[1:]: capture = load_capture(path); capture.views[0].read(); capture.points()\n"
        "print(sorted({'pycolmap', 'av', 'OpenEXR', 'pi_heif'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, *(tmp_path / kind for kind in kinds)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == "[]"


def test_another_colour_space_is_stated(tmp_path):
    image = write_capture("llff", tmp_path)[1][2]
    image.unlink()
    OpenEXR.File({}, {"RGB": np.full((20, 40, 3), 0.216, np.float32)}).write(str(image.with_suffix(".exr")))
    capture = load_capture(tmp_path)
    (note,) = capture.notes
    assert note.startswith("1 images are converted from linear") and (capture.views[2].read()[..., :3] == 128).all()


def test_pictures_without_poses(tmp_path):
    put(tmp_path / "notes.xml", "<notes/>")
    put(tmp_path / "._a.jpg", "")
    assert not isinstance(assert_refused(tmp_path, "neither cameras nor photographs"), NoPosesError)
    for name, pictures in [("clip.MOV", "clip.MOV"), ("a.JPG", "."), ("images/a.png", "images")]:
        put(tmp_path / name, "")
        error = assert_refused(tmp_path / name if name == pictures else tmp_path, "`rayloom poses`")
        assert isinstance(error, NoPosesError) and pickle.loads(pickle.dumps(error)).pictures == tmp_path / pictures


def test_listing_photographs(tmp_path):
    for name in ["b.JPG", "a.heic", "10.png", "._b.JPG", ".DS_Store", "c.txt", "d.png/e.png", "dynamic_mask_b.png"]:
        put(tmp_path / name, "")
    assert list_images(tmp_path) == [tmp_path / name for name in ("10.png", "a.heic", "b.JPG")]


@pytest.mark.parametrize(
    ("name", "kind", "views", "points"),
    [
        ("beer", "colmap", 71, 4414),
        ("fern", "llff", 20, 0),
        ("garden", "transforms", 185, 27046),
        ("kitchen", "transforms", 40, 0),
        ("formats/nsvf", "nsvf", 3, 0),
        ("formats/srn", "srn", 3, 0),
    ],
)
def test_real_captures(data, name, kind, views, points):
    capture = load_capture(data / name)
    assert (capture.format, len(capture.views), len(capture.points()), capture.notes) == (kind, views, points, ())


@pytest.mark.parametrize(("name", "count", "width"), [("colmap_with_rigs", 25, 675), ("metashape", 47, 4224)])
def test_real_camera_files(data, name, count, width):
    assert [camera.width for camera in load_cameras(data / "formats" / name)] == [width] * count
