"""nerfstudio's and instant-ngp's camera paths, made from known cameras as those programs would make them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayloom.api.render import load_path
from rayloom.captures.transforms_writer import write_transforms
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera

EYES = np.random.default_rng(0).normal((9, 4, -2), 1.5, (6, 3))
CAMERAS = [Camera.looking_at(eye, (1, 2, 3), up=(0.3, 1, 0.2), width=40, height=30, focal=50) for eye in EYES]
POSES = np.stack([camera.pose for camera in CAMERAS])
OPENGL = POSES * (1, -1, -1, 1)
SCENE = SimpleNamespace(history=SimpleNamespace(viewpoints=CAMERAS))
IMPORT = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
OLD_IMPORT = np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1.0]])


def write(path, document):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document, indent=1, default=np.ndarray.tolist))
    return path


def write_capture(folder, **keys):
    write_transforms(folder / "transforms.json", CAMERAS, [f"{index}.png" for index in range(6)], extra=keys)
    return folder / "transforms.json"


def poses(path):
    return np.stack([camera.pose for camera in path.cameras])


def default_normalisation():
    up = OPENGL[:, :3, 1].mean(0) / np.linalg.norm(OPENGL[:, :3, 1].mean(0))
    x, y, z = np.cross(up, (0, 0, 1))
    skew, motion = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]]), np.eye(4)
    motion[:3, :3] = np.eye(3) + skew + skew @ skew / (1 + up[2])
    motion[:3, 3] = -motion[:3, :3] @ EYES.mean(0)
    return motion, 1 / np.abs((motion @ OPENGL)[:, :3, 3]).max()


def nerfstudio(motion=None, scale=None, **keys):
    if motion is None:
        motion, scale = default_normalisation()
    moved = motion @ OPENGL
    moved[:, :3, 3] *= scale
    entries = [{"camera_to_world": pose.ravel().tolist(), "fov": 90, "aspect": 1.5} for pose in moved]
    return {"render_width": 64, "render_height": 48, "seconds": 0.25, "camera_path": entries} | keys


def instant_ngp(scale=0.33, offset=0.5, **keys):
    def keyframe(pose):
        rotation, position = pose[[1, 2, 0], :3], (scale * pose[:3, 3] + offset)[[1, 2, 0]]
        w = np.sqrt(1 + np.trace(rotation)) / 2
        skew = (rotation - rotation.T) / (4 * w)
        return {"R": [skew[2, 1], skew[0, 2], skew[1, 0], w], "T": position.tolist(), "fov": 90, "scale": 1.5}

    return {"loop": False, "time": 0.3, "spline_order": 1, "path": [keyframe(pose) for pose in POSES]} | keys


@pytest.mark.parametrize("source", ["transforms.json", "the model's cameras"])
def test_nerfstudios_default_world_is_recomputed(tmp_path, caplog, source):
    scene = SCENE
    if source == "transforms.json":
        write_capture(tmp_path, applied_transform=IMPORT[:3].tolist())
        scene = SimpleNamespace(history=SimpleNamespace(viewpoints=CAMERAS[:2]))
    path = load_path(write(tmp_path / "camera_paths" / "a.json", nerfstudio()), scene)
    np.testing.assert_allclose(poses(path), POSES, atol=1e-9)
    first = path.cameras[0]
    assert (path.fps, first.width, first.height, first.cx, first.fy) == (24, 64, 48, 32, pytest.approx(24))
    assert caplog.messages[-1].endswith(source)


@pytest.mark.parametrize("given", [False, True])
def test_nerfstudios_saved_world_is_undone_up_to_its_import(tmp_path, given):
    motion, applied = POSES[1], POSES[2]  # any rigid motions
    write_capture(tmp_path, applied_transform=applied[:3].tolist(), applied_scale=4)
    folder = tmp_path / "run" if given else tmp_path
    saved = write(folder / "dataparser_transforms.json", {"transform": (motion @ applied)[:3], "scale": 0.7 * 4})
    file = write(tmp_path / "camera_paths" / "a.json", nerfstudio(motion, 0.7))
    np.testing.assert_allclose(poses(load_path(file, SCENE, world=saved if given else None)), POSES, atol=1e-9)


@pytest.mark.parametrize("applied", [np.eye(4), IMPORT, OLD_IMPORT])
def test_an_import_that_is_not_on_record_is_told_from_the_models_cameras(tmp_path, applied):
    motion, scale = default_normalisation()
    write(tmp_path / "dataparser_transforms.json", {"transform": (motion @ applied)[:3], "scale": scale})
    np.testing.assert_allclose(poses(load_path(write(tmp_path / "a.json", nerfstudio()), SCENE)), POSES, atol=1e-9)


def test_an_orientation_that_is_not_recomputed_asks_for_the_saved_one(tmp_path):
    write_capture(tmp_path, orientation_override="pca")
    with pytest.raises(RayloomError, match="dataparser_transforms"):
        load_path(write(tmp_path / "a.json", nerfstudio()), SCENE)


@pytest.mark.parametrize(("lens", "fx"), [("fisheye", 24), ("equirectangular", 32 / np.pi)])
def test_nerfstudios_lenses(tmp_path, lens, fx):
    camera = load_path(write(tmp_path / "a.json", nerfstudio(camera_type=lens, crop=None)), SCENE).cameras[0]
    assert (camera.lens, camera.fx) == (lens, pytest.approx(fx))


@pytest.mark.parametrize(
    ("keys", "scale", "offset"),
    [
        (None, 0.33, 0.5),
        ({"scale": 2, "offset": [1, 2, 3]}, 2, np.array([1, 2, 3])),
        ({"offset": 0}, 0.33, 0),
        ({"scale": 9, "aabb": [[0, 0, 0], [4, 2, 1]]}, 0.25, np.array([0, 0.25, 0.375])),
    ],
)
def test_instant_ngps_world_is_undone(tmp_path, caplog, keys, scale, offset):
    if keys:
        write_capture(tmp_path, **keys)
    path = load_path(write(tmp_path / "base_cam.json", instant_ngp(scale, offset)), SCENE, frames=6)
    np.testing.assert_allclose(poses(path), POSES, atol=1e-9)
    assert (path.cameras[0].width, path.cameras[0].fy) == (1920, pytest.approx(540))
    assert ("default scale" in caplog.text) == (keys is None)


@pytest.mark.parametrize(
    ("keys", "frames", "frame", "weights"),
    [
        ({"spline_order": 0}, 21, 7, [0, 0, 1, 0, 0, 0]),
        ({"spline_order": 1}, 21, 7, [0, 1, 3, 0, 0, 0]),
        ({"spline_order": 2}, 11, 3, [1, 6, 1, 0, 0, 0]),
        ({"spline_order": 3}, 11, 3, [1, 23, 23, 1, 0, 0]),
        ({"spline_order": 3}, 11, 10, [0, 0, 0, 0, 1, 5]),
        ({"spline_order": 3, "loop": True}, 6, 0, [4, 1, 0, 0, 0, 1]),
        ({"spline_order": 1, "loop": True}, 12, 11, [1, 0, 0, 0, 0, 1]),
    ],
)
def test_instant_ngps_splines(tmp_path, keys, frames, frame, weights):
    document = instant_ngp(**keys)
    path = load_path(write(tmp_path / "a.json", document), SCENE, frames=frames)
    np.testing.assert_allclose(path.cameras[frame].position, np.average(EYES, 0, weights))
    for keyframe in document["path"][::2]:
        keyframe["R"] = [-part for part in keyframe["R"]]
    flipped = load_path(write(tmp_path / "a.json", document), SCENE, frames=frames)
    np.testing.assert_allclose(poses(flipped), poses(path), atol=1e-12)


def test_instant_ngps_times(tmp_path):
    document = instant_ngp(duration_seconds=1.1)
    for keyframe, end in zip(document["path"], (6, 7, 8, 9, 10, 50), strict=True):
        keyframe["timestamp"] = end
    path = load_path(write(tmp_path / "a.json", document), SCENE, fps=10)
    np.testing.assert_allclose(poses(path)[6:], POSES[1:], atol=1e-9)
    alone = load_path(write(tmp_path / "a.json", instant_ngp(path=document["path"][:1])), SCENE)
    np.testing.assert_allclose(poses(alone), POSES[[0] * 150], atol=1e-9)


def test_any_other_camera_file_is_taken_as_it_is(tmp_path):
    for file in (write_capture(tmp_path), tmp_path):
        np.testing.assert_allclose(poses(load_path(file, SCENE)), POSES, atol=1e-12)
    np.testing.assert_allclose(poses(load_path(tmp_path, SCENE, frames=2)), POSES[[0, 5]], atol=1e-12)


@pytest.mark.parametrize("make", [nerfstudio, instant_ngp])
def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path, make):
    file = write(tmp_path / "a.JSON", make())
    clean = poses(load_path(file, SCENE))
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(poses(load_path(file, SCENE)), clean)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (nerfstudio(camera_path=[]), "lists no frames"),
        (nerfstudio(camera_type="vr180"), "vr180"),
        (nerfstudio(render_width=10**6), "outside the limits"),
        (nerfstudio(seconds=0), "seconds"),
        (nerfstudio(camera_path=[{"camera_to_world": np.eye(4), "fov": 180}]), 'frame 0: "fov"'),
        (nerfstudio(camera_path=[{"camera_to_world": POSES[0].T.ravel(), "fov": 50}]), "not its columns"),
        (instant_ngp(duration_seconds=1e9), "too many frames"),
        (instant_ngp(spline_order=4), "spline_order"),
        (instant_ngp(loop="false"), "loop"),
        (instant_ngp(path=[{"R": [0, 0, 0, 0], "T": [0, 0, 0], "fov": 50}]), "unit quaternion"),
        ([1, 2], "not a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_path_names_its_file_and_the_cause(tmp_path, document, cause):
    with pytest.raises(RayloomError, match=rf"a\.json: .*{cause}"):
        load_path(write(tmp_path / "a.json", document), SCENE)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["R", "fov"]), inner),
    max_leaves=6,
)


@settings(max_examples=400)
@given(st.sampled_from([nerfstudio, instant_ngp]), st.booleans(), st.data(), VALUES)
@pytest.mark.filterwarnings("error")
def test_any_value_anywhere_gives_one_line_or_sound_cameras(tmp_path_factory, make, saved, data, value):
    folder = tmp_path_factory.mktemp("path")
    capture = {"scale": 1, "offset": [0, 0, 0], "applied_scale": 1, "applied_transform": IMPORT.tolist()}
    capture |= {"orientation_override": "up", "frames": [{"transform_matrix": pose.tolist()} for pose in OPENGL[:2]]}
    files = {"a.json": make(duration_seconds=0.2), "transforms.json": capture}
    if saved:
        files["dataparser_transforms.json"] = {"transform": IMPORT.tolist(), "scale": 0.5}
    holder, key = files, data.draw(st.sampled_from(["a.json", *files]))
    while isinstance(holder[key], dict | list) and data.draw(st.integers(0, 7)):
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = value
    for name, document in files.items():
        write(folder / name, document)
    try:
        path = load_path(folder / "a.json", SCENE, frames=5)
    except RayloomError as error:
        assert str(error).startswith(str(folder)) and "\n" not in str(error) and "; " in str(error)
    else:
        rotations = poses(path)[:, :3, :3]
        np.testing.assert_allclose(rotations @ rotations.mT, np.broadcast_to(np.eye(3), (5, 3, 3)), atol=1e-9)
        assert np.isfinite(poses(path)).all() and path.fps >= 1 and all(0 < c.fx < np.inf for c in path.cameras)
