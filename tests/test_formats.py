"""What is particular to COLMAP, LLFF, NSVF, SRN, D-NeRF and Metashape."""

import shutil
import struct
from dataclasses import replace

import numpy as np
import pycolmap
import pytest
from capture_files import (
    NAMES,
    PIXELS,
    assert_refused,
    assert_same,
    put,
    ring,
    rows,
    save,
    words,
    write_capture,
    write_colmap_binary,
    write_colmap_text,
    write_json,
    write_llff,
    write_metashape,
)

from rayloom.captures.colmap import camera_from_colmap
from rayloom.captures.load import load_cameras, load_capture


def names(views):
    return [view.name for view in views]


@pytest.mark.parametrize("model", ["sparse/0", "sparse", "colmap/sparse/0", "."])
@pytest.mark.parametrize("images", ["images", "."])
def test_colmap_layouts(tmp_path, model, images):
    write_colmap_binary(tmp_path, ring(), NAMES, model)
    for name in NAMES:
        save(tmp_path / images / name)
    for path in (tmp_path, tmp_path / model, tmp_path / model / "cameras.bin"):
        capture = load_capture(path)
        assert [view.image for view in capture.views] == [tmp_path / images / name for name in NAMES]
        assert capture.points().tolist() == [[5400000.125, 2, 3]]


def test_a_colmap_model_beside_the_images_and_masks(tmp_path):
    write_colmap_text(tmp_path, ring(1), ["left/a.png"], "exported")
    save(tmp_path / "images/left/a.png")
    save(tmp_path / "masks/left/a.png.png", PIXELS[..., 0] > 100)
    np.testing.assert_array_equal(load_capture(tmp_path / "exported").views[0].read_mask(), PIXELS[..., 0] > 100)


def test_the_largest_colmap_model_is_used_and_named(tmp_path):
    write_capture("colmap binary", tmp_path)
    write_colmap_binary(tmp_path, ring(2), NAMES[:2])
    write_colmap_text(tmp_path, ring(), NAMES[::-1], "sparse/1")
    capture = load_capture(tmp_path)
    assert capture.notes == ("of 2 COLMAP models, the largest was used: sparse/1, with 3 images",)
    assert_same(capture.cameras, ring()[::-1])
    assert_same(load_cameras(tmp_path), ring())
    assert len(load_capture(tmp_path / "sparse/0").views) == 2


@pytest.mark.parametrize("write", ["write_text", "write_binary"])
def test_rigs_as_colmap_writes_them(tmp_path, write):
    options = pycolmap.SyntheticDatasetOptions(num_rigs=2, num_cameras_per_rig=3, num_frames_per_rig=2)
    model = pycolmap.synthesize_dataset(options)
    getattr(model, write)(tmp_path)
    cameras = sorted(load_cameras(tmp_path), key=lambda camera: camera.position[0])
    images = sorted(model.images.values(), key=lambda image: image.projection_center()[0])
    assert_same(cameras, [camera_from_colmap(image.camera, image.cam_from_world()) for image in images])
    for camera, image in zip(cameras, images, strict=True):
        np.testing.assert_allclose(camera.pose[:3], image.cam_from_world().inverse().matrix(), atol=1e-9)


def test_colmap_text_without_lines_of_observations(tmp_path):
    file, _ = write_capture("colmap text", tmp_path, names=["a 1 2.png", "b 1 2.png", "c.png"])
    file.write_text("\n".join(line for line in file.read_text().splitlines() if line.endswith("png")))
    assert_same(load_capture(tmp_path).cameras, ring())


@pytest.mark.parametrize("name", ["cameras.bin", "images.bin"])
def test_colmap_files_cut_anywhere_are_refused_quietly(tmp_path, capfd, name):
    file = write_colmap_binary(tmp_path, ring(1), NAMES[:1]).with_name(name)
    content = file.read_bytes()
    absurd = [b"\xff" * 8 + content[8:], content + b"\0"]
    for damaged in [*(content[:length] for length in range(len(content))), *absurd]:
        file.write_bytes(damaged)
        assert_refused(tmp_path, f"{name}: is truncated or damaged")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("cameras.txt", b"PINHOLE", b"PERISCOPE", "line 2: the lens model 'PERISCOPE'"),
        ("cameras.txt", b"PINHOLE", b"OPENCV", "has 6 numbers after OPENCV"),
        ("cameras.txt", b"50.0", b"50,5", "plain numbers"),
        ("cameras.txt", b"50.0", b"0", "positive focal length"),
        ("cameras.txt", b"\n10 ", b"\n9 ", "missing, repeated"),
        ("cameras.txt", b"\n10 ", b"\n99 ", "missing, repeated"),
        ("images.txt", b" 9 a.png", b"", "line 2: is not an image's"),
        ("images.txt", b"b.png", b"a.png", "different frames use"),
        ("cameras.bin", struct.pack("<Ii", 9, 1), struct.pack("<Ii", 9, 77), "the lens model 'number 77'"),
        ("images.bin", b"png\0\1" + bytes(7), b"png\0" + b"\xff" * 8, "truncated or damaged"),
    ],
)
def test_bad_colmap_files(tmp_path, capfd, name, old, new, cause):
    file = write_capture("colmap text" if name.endswith("txt") else "colmap binary", tmp_path)[0].with_name(name)
    file.write_bytes(file.read_bytes().replace(old, new))
    assert_refused(tmp_path, cause)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("kind", ["colmap text", "colmap binary"])
def test_damaged_colmap_points_are_only_noted(tmp_path, kind):
    file = write_capture(kind, tmp_path)[0].with_stem("points3D")
    file.write_bytes(file.read_bytes()[:15])
    capture = load_capture(tmp_path)
    assert capture.points().shape == capture.points().shape == (0, 3)
    assert len(capture.notes) == 1 and file.name in capture.notes[0]
    file.unlink()
    assert file.name in load_capture(tmp_path).notes[0]


def test_colmap_comes_before_llff_if_its_images_are_there(tmp_path):
    write_capture("colmap binary", tmp_path)
    file = write_llff(tmp_path, ring(), NAMES)
    assert load_capture(tmp_path).notes == ("poses_bounds.npy was not read, because sparse comes first",)
    assert load_capture(file).views[0].depth_range == (2, 9)
    shutil.rmtree(tmp_path / "images")
    for index in range(3):
        save(tmp_path / f"images_2/image{index}.png", PIXELS[::2, ::2])
    capture = load_capture(tmp_path)
    assert (capture.format, capture.notes) == ("llff", ("sparse was not used, because its images are missing",))


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([{}] * 17), "not a NumPy array of numbers"),
        (np.ones((3, 15)), "shape"),
        (np.ones((3, 17), complex), "real"),
    ],
)
def test_bad_llff_arrays(tmp_path, array, cause):
    np.save(tmp_path / "poses_bounds.npy", array)
    assert_refused(tmp_path, f"poses_bounds.npy: .*{cause}")


@pytest.mark.parametrize(
    ("prefixes", "training", "held_out"), [("012", "0", "2"), ("001", "00", "1"), ("123", "123", "")]
)
def test_nsvf_prefixes_give_the_split(tmp_path, prefixes, training, held_out):
    write_capture("nsvf", tmp_path, names=[f"{prefix}_{name}" for prefix, name in zip(prefixes, NAMES, strict=True)])
    capture = load_capture(tmp_path)
    found = ["".join(view.image.name[0] for view in views) for views in (capture.training, capture.held_out)]
    assert found == [training, held_out]


@pytest.mark.parametrize(
    "text", ["50 0 19\n0 60 11\n0 0 1", "20 40\n50 0 19 0\n0 60 11 0\n0 0 1 0\n0 0 0 1\n\n", "50 0 19 0 60 11 0 0 1"]
)
def test_nsvf_camera_matrices(tmp_path, text):
    file, images = write_capture("nsvf", tmp_path)
    file.write_text(text)
    assert_same(load_capture(tmp_path).cameras, [replace(camera, fy=60, cx=19, cy=11) for camera in ring()])
    save(images[0], PIXELS[:14, :28])
    assert_refused(tmp_path, "belongs to another size than 28x14")
    shutil.rmtree(tmp_path / "rgb")
    assert_refused(tmp_path, "states no size", load_cameras)


def test_nsvf_world_to_camera_poses_and_intrinsics_for_each_view(tmp_path):
    file, _ = write_capture("srn", tmp_path)
    for index, camera in enumerate(ring()):
        put(tmp_path / f"pose/{'abc'[index]}.txt", rows(np.linalg.inv(camera.pose)[:3]))
    file.write_text(file.read_text() + "1\n")
    assert_same(load_capture(tmp_path).cameras, ring())
    file.unlink()
    (tmp_path / "pose").rename(tmp_path / "extrinsic")
    for index in range(3):
        put(tmp_path / f"intrinsic/{index}.txt", f"{50 + index} 20 10 0")
    assert_same(load_capture(tmp_path).cameras, [replace(c, fx=50 + i, fy=50 + i) for i, c in enumerate(ring())])


def test_nsvf_pairs_by_order_only_when_that_is_no_guess(tmp_path):
    _, images = write_capture("nsvf", tmp_path)
    save(tmp_path / "rgb/0.png")
    assert load_capture(tmp_path).notes == ("1 of 4 images have no pose and were skipped",)
    images[2].unlink()
    assert_refused(tmp_path, "do not pair")
    images[0].rename(tmp_path / "rgb/1.png")
    images[1].rename(tmp_path / "rgb/2.png")
    assert_same(load_capture(tmp_path).cameras, ring())
    (tmp_path / "rgb/1.png").unlink()
    assert_refused(tmp_path, "3 poses do not pair with the 2 images")


@pytest.mark.parametrize(
    ("stated", "expected", "notes"),
    [
        ([0, 0.25, 1], [0, 0.25, 1], 0),
        ([0, None, 1], [0, 0.5, 1], 0),
        ([0, 0, 0], [None] * 3, 0),
        ([1700000000, 1700000001, 1700000002], [None] * 3, 1),
    ],
)
def test_times(tmp_path, stated, expected, notes):
    write_capture("blender", tmp_path, names=[*NAMES, "d.png"])
    write_json(tmp_path, ring(), NAMES, "transforms_train.json", [{"time": time} for time in stated])
    write_json(tmp_path, ring(1), ["d.png"], "transforms_test.json", [{"time": stated[2]}])
    capture = load_capture(tmp_path)
    assert [view.time for view in capture.views] == [*expected, expected[2]]
    assert (capture.format, len(capture.notes)) == ("blender" if expected[0] is None else "d-nerf", notes)


def test_comments_in_json(tmp_path):
    file, _ = write_capture("transforms", tmp_path)
    text = file.read_text().replace("images/", "images//").replace('"w"', '/* "w": 1,\n*/ // a "quote\n"w"')
    file.write_text(f"// by hand\n{text} /* the end */")
    assert_same(load_capture(tmp_path).cameras, ring())


SIMILARITY = (
    "<transform><rotation>0 -1 0 1 0 0 0 0 1</rotation><translation>4000000.5 0 5000000</translation>"
    "<scale>2</scale></transform>"
)
COMPONENT = f'<components><component id="0">{SIMILARITY}</component></components>'


@pytest.mark.parametrize("chunk", [SIMILARITY, COMPONENT, COMPONENT + SIMILARITY])
def test_metashape_transforms_apply_once(tmp_path, chunk):
    turn = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])
    for camera, local in zip(load_cameras(write_metashape(tmp_path, ring(), NAMES, chunk=chunk)), ring(), strict=True):
        np.testing.assert_allclose(camera.position - (4000000.5, 0, 5000000), 2 * turn @ local.position, atol=1e-8)
        np.testing.assert_allclose(camera.pose[:3, :3], turn @ local.pose[:3, :3], atol=1e-12)


def test_metashape_groups_and_skipped_cameras(tmp_path):
    write_capture("metashape", tmp_path, names=[*NAMES, "roof/a.png"])
    pose = f"<transform>{words(np.eye(4))}</transform>"
    more = (
        f'<group label="roof"><camera sensor_id="0" component_id="0" label="a">{pose}</camera>'
        '<camera label="x"/></group>'
        f'<camera sensor_id="0" component_id="0" label="y" enabled="false">{pose}</camera>'
        f'<camera sensor_id="0" component_id="1" label="z">{pose}</camera>'
    )
    capture = load_capture(write_metashape(tmp_path, ring(), NAMES, more=more))
    assert names(capture.views) == [f"images/{name}" for name in (*NAMES, "roof/a.png")]
    causes = ("are not aligned", "are disabled", "are outside the largest component")
    assert capture.notes == tuple(f"1 of 7 cameras {cause} and were skipped" for cause in causes)


@pytest.mark.parametrize(
    ("kind", "terms", "expected"),
    [
        ("frame", {"f": 50, "b1": 1, "cx": -1, "cy": 2}, {"fx": 51, "cx": 19, "cy": 12}),
        ("frame", {"f": 50, "k1": 1, "k2": 2, "k3": 3, "p1": 4, "p2": 5}, {"distortion": (1, 2, 3, 5, 4)}),
        ("frame", {"fx": 50, "fy": 52, "cx": 19, "cy": 11}, {"fy": 52, "cx": 19, "cy": 11}),
        ("fisheye", {"f": 50, "k1": 1, "k4": 4}, {"lens": "fisheye", "distortion": (1, 0, 0, 4, 0)}),
        ("spherical", {}, {"lens": "equirectangular", "fx": 20 / np.pi, "fy": 20 / np.pi}),
    ],
)
def test_metashape_lenses(tmp_path, kind, terms, expected):
    file = write_metashape(tmp_path, ring(), NAMES, kind, terms)
    assert_same(load_cameras(file), [replace(camera, **expected) for camera in ring()])


BOMB = '<!DOCTYPE d [<!ENTITY e0 "ha">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10)) + "]>"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"frame"', '"rpc"', "the lens model 'rpc'"),
        ("<f>50</f>", "", "no calibration"),
        ("<f>50</f>", "<f>50</f><p3>1</p3>", "<p3>"),
        ("<f>50</f>", "<f>50,5</f>", "plain numbers"),
        ('sensor_id="1"', 'sensor_id="7"', "camera 'b': its sensor"),
        ("transform>", "other>", "no aligned cameras"),
        ("</document>", "", "complete XML"),
        ("<document>", f"{BOMB}<document>&e10;", "declares a document type"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_metashape_files(tmp_path, old, new, cause):
    file = write_metashape(tmp_path, ring(), NAMES)
    file.write_text(file.read_text().replace(old, new))
    assert_refused(file, f"scan.xml: .*{cause}", load_cameras)
