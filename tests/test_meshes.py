import json
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from pretend_gpu import GPU, pretend_gpu
from scipy.spatial import KDTree

import rayloom
from rayloom.cli.main import run
from rayloom.exports.glb import write_glb
from rayloom.exports.obj import write_obj
from rayloom.exports.ply import write_ply
from rayloom.exports.region import Region
from rayloom.exports.viewpoints import viewpoints
from rayloom.geometry.rays import camera_rays
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import History
from rayloom.synthetic.scenes import SCENES, photograph
from rayloom.volume.volume_scene import VolumeScene

MAP = Space(centre=(4_500_000.25, -5_300_000.5, 300.0), radius=2.0)
WRITERS = {".glb": write_glb, ".obj": write_obj, ".ply": write_ply}
BALL = ((0, 0, 0), 0.6, 1.0)


def colour_at(points):
    return (0.5 + 0.6 * points).clip(0, 1)


class Shells:
    """A sampler of thin spheres, each a centre, a radius and an opacity. Their colour depends on the place."""

    def __init__(self, shells):
        self.centres, self.radii, self.opacities = (torch.tensor(part).float() for part in zip(*shells, strict=True))

    def trace(self, rays):
        offsets = self.centres - rays.origin[:, None]
        middle = (offsets * rays.direction[:, None]).sum(2)
        half = (self.radii**2 - (offsets**2).sum(2) + middle**2).sqrt()
        distance, order = torch.cat([middle - half, middle + half], 1).nan_to_num(-1).sort(1)
        near, far = (0, torch.inf) if rays.span is None else (rays.span[:, :1], rays.span[:, 1:])
        slanted = (1 - (1 - self.opacities) ** (self.radii / half)).nan_to_num()
        opacity = slanted.repeat(1, 2).gather(1, order) * ((distance > near) & (distance < far))
        left = (1 - opacity).cumprod(1)
        weights = -left.diff(dim=1, prepend=torch.ones(len(left), 1))
        colours = colour_at(rays.origin[:, None] + distance[..., None] * rays.direction[:, None])
        median = distance.where(left <= 0.5, torch.inf).amin(1).nan_to_num(posinf=torch.nan)
        return Pixels((weights[..., None] * colours).sum(1), left[:, -1].contiguous(), median)


def cameras_around(space, count=24, size=64):
    eyes = [camera.position for camera in SCENES["wire"].cameras(count // 2, size)]
    options = {"width": size, "height": size, "focal": 1.5 * size}
    places = [space.centre + sign * space.radius * eye for eye in eyes for sign in (1, -1)]
    return [rayloom.Camera.looking_at(place, space.centre, **options) for place in places]


def shells(*parts, space=MAP, cameras=None):
    history = History("shells", {}, cameras or cameras_around(space))
    return VolumeScene(None, Shells(parts), space, history, torch.device("cpu"))


def radii(mesh):
    return np.linalg.norm(MAP.normalise(mesh.vertices), axis=1)


def pieces(mesh):
    return trimesh.Trimesh(MAP.normalise(mesh.vertices), mesh.faces, process=False).split(only_watertight=False)


@pytest.fixture(scope="module")
def ball():
    return rayloom.extract_mesh(shells(BALL), resolution=40)


@pytest.fixture(scope="module")
def textured_ball():
    return rayloom.extract_mesh(shells(BALL), resolution=40, faces=3000, texture=True, texture_size=256)


def test_a_ball_is_closed_faces_outwards_and_has_its_colours(ball):
    (surface,), places = pieces(ball), MAP.normalise(ball.vertices)
    assert surface.is_watertight and surface.volume == pytest.approx(4 / 3 * np.pi * 0.6**3, rel=0.05)
    errors = np.abs(radii(ball) - 0.6) / (1.4 / 40)  # in cells
    assert errors.mean() < 0.25 and errors.max() < 1 and (ball.normals * places).sum(1).min() > 0.9 * 0.6
    assert np.abs(ball.colours / 255 - colour_at(places)).max() < 0.03


def test_inner_shells_and_specks_go_and_a_separate_object_stays():
    scene = shells(((0, 0, 0), 0.5, 1.0), ((0, 0, 0), 0.3, 1.0), ((0.8, 0, 0), 0.12, 1.0), ((0, 0.7, 0), 0.03, 1.0))
    found = sorted(piece.extents.mean() / 2 for piece in pieces(rayloom.extract_mesh(scene, resolution=64)))
    assert found == pytest.approx([0.12, 0.5], abs=0.015)


def test_a_floater_before_one_lens_goes():
    eye, floater = MAP.centre + MAP.radius * np.array([(0.8, 0.2, 0.8), (0.8, 0.8, 0.8)])
    inside = rayloom.Camera.looking_at(eye, floater, width=64, height=64, focal=64)
    narrow = [replace(camera, fx=450, fy=450) for camera in cameras_around(MAP)]
    scene = shells(((0, 0, 0), 0.25, 1.0), (tuple(MAP.normalise(floater)), 0.15, 1.0), cameras=[*narrow, inside])
    assert radii(rayloom.extract_mesh(scene, resolution=64)).max() < 0.3


def test_a_faint_skin_is_the_surface_rather_than_the_reflection_within():
    mesh = rayloom.extract_mesh(shells(((0, 0, 0), 0.6, 0.3), ((0, 0, 0), 0.53, 1.0)), resolution=40)
    assert np.median(radii(mesh)) == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize("handedness", [1, -1])
def test_a_turned_box_cuts_the_mesh_open(handedness):
    axes = trimesh.transformations.rotation_matrix(0.7, (1, 2, 3))[:3, :3] * (1, handedness, 1)
    mesh = rayloom.extract_mesh(shells(BALL), crop=rayloom.Box(MAP.centre + axes[:, 2], (3, 3, 2), axes), resolution=32)
    places = MAP.normalise(mesh.vertices)
    assert [(places @ axes[:, 2]).min(), (places @ axes[:, 2]).max()] == pytest.approx([0, 0.6], abs=0.02)
    assert np.abs(radii(mesh) - 0.6).max() < 0.04 and (mesh.normals * places).sum(1).min() > 0


@pytest.mark.parametrize(("radius", "told"), [(0.6, "its inner box"), (3.0, "most of what the cameras see")])
def test_an_unbounded_scene_gets_a_box_that_holds_something_and_says_so(radius, told, caplog):
    space = replace(MAP, boxes=4, sky=True, kind="room")
    cameras = [camera.panoramic() for camera in cameras_around(replace(space, radius=0.1))]
    with caplog.at_level("INFO", "rayloom"):
        mesh = rayloom.extract_mesh(shells(((0, 0, 0), radius, 1.0), space=space, cameras=cameras), resolution=32)
    assert told in caplog.text and np.abs(radii(mesh) / radius - 1).max() < 0.03
    assert (mesh.normals * MAP.normalise(mesh.vertices)).sum(1).max() < 0  # a room's walls face its cameras


def test_the_views_are_bounded_for_thousands_of_large_cameras():
    region = Region.of(rayloom.Box(MAP.centre, (4, 4, 4)).in_space(MAP))
    chosen = viewpoints(cameras_around(MAP, 2000, 3500), MAP, region, 768)
    assert 30 < len(chosen) <= 400 and sum(camera.width * camera.height for camera in chosen) < 33e6
    assert np.linalg.norm(np.mean([camera.forward for camera in chosen], 0)) < 0.2


def test_the_still_lifes_mesh_lies_on_its_true_surface(trained, still_life):
    mesh, truth = rayloom.extract_mesh(trained, resolution=128), []
    for camera in (camera.resized(128, 128) for camera in still_life.cameras):
        directions, depth = camera_rays(camera).direction.numpy(), photograph("still-life", camera)[1].ravel()
        truth.append((camera.position + directions * (depth / (directions @ camera.forward))[:, None])[depth > 0])
    truth, samples = np.concatenate(truth), trimesh.Trimesh(mesh.vertices, mesh.faces).sample(300_000)
    size = np.ptp(truth, axis=0).max()
    assert KDTree(truth).query(samples[:10_000])[0].mean() < 0.008 * size  # its photographs' pixels are 1.4% wide
    assert KDTree(samples).query(truth[::20])[0].mean() < 0.006 * size


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("points", [False, True])
def test_files_keep_map_coordinates_and_colours(ball, suffix, points, tmp_path):
    (path,) = WRITERS[suffix](ball.points() if points else ball, tmp_path / f"a{suffix}")
    (read,) = trimesh.load_scene(path, process=False, maintain_order=True).dump()
    assert np.abs(read.vertices - ball.vertices).max() < 1e-6
    assert isinstance(read, trimesh.PointCloud) if points else np.array_equal(read.faces, ball.faces)
    if suffix != ".glb":
        assert np.abs(read.visual.vertex_colors[:, :3].astype(int) - ball.colours).max() <= 1


def test_glb_colours_are_linear_and_not_metallic(ball, tmp_path):
    grey = replace(ball, colours=np.full_like(ball.colours, 128))
    data = write_glb(grey, tmp_path / "a.glb")[0].read_bytes()
    total, length = struct.unpack_from("<II", data, 8)
    document = json.loads(data[20 : 20 + length])
    accessor = document["accessors"][document["meshes"][0]["primitives"][0]["attributes"]["COLOR_0"]]
    offset = 28 + length + document["bufferViews"][accessor["bufferView"]]["byteOffset"]
    assert total == len(data) and struct.unpack_from("<3f", data, offset) == pytest.approx([0.2159] * 3, abs=1e-4)
    assert document["materials"][0]["pbrMetallicRoughness"]["metallicFactor"] == 0


@pytest.mark.parametrize("suffix", [".glb", ".obj"])
def test_a_texture_shows_the_right_colours_in_another_reader(textured_ball, suffix, tmp_path):
    path = WRITERS[suffix](textured_ball, tmp_path / f"my café #2{suffix}")[0]
    (read,) = trimesh.load_scene(path, process=False).dump()
    image = read.visual.material.baseColorTexture if suffix == ".glb" else read.visual.material.image
    shown = trimesh.visual.uv_to_color(read.visual.uv[read.faces].mean(1), image)[:, :3] / 255
    assert 2900 < len(read.faces) <= 3000
    assert np.abs(shown - colour_at(MAP.normalise(read.triangles_center))).max() < 0.04


@pytest.mark.parametrize("taken", ["a b.obj", "a_b.mtl", "a_b_texture.png"])
def test_no_file_is_replaced_without_force(taken, tmp_path):
    (tmp_path / taken).write_text("mine")
    scene, options = shells(BALL), {"texture": True, "texture_size": 256, "resolution": 32, "faces": 100}
    with pytest.raises(rayloom.RayloomError, match=f"{taken}: already exists"):
        rayloom.export(scene, tmp_path / "a b.obj", progress=pytest.fail, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    written = rayloom.export(scene, tmp_path / "a b.obj", force=True, **options)
    assert set(written.files) == set(tmp_path.iterdir()) and (tmp_path / taken).read_bytes() != b"mine"


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.stl", {}, "choose from .html, .glb"),
        ("folder.glb", {"force": True}, "is a folder"),
        ("a.ply", {"texture": True}, "write .glb or .obj"),
        ("a.glb", {"points": True, "faces": 500}, "--faces does not apply to points"),
        ("a.glb", {"texture_size": 512}, "add --texture"),
        ("a.glb", {"texture": True, "faces": 10**6}, "too many"),
        ("a.glb", {"resolution": 0}, "from 32 to 768"),
        ("a.glb", {"faces": 500.5}, "whole number"),
        ("a.glb", {"crop": rayloom.Box(MAP.centre, (1, 1, 0))}, "positive sizes"),
        ("a.glb", {"crop": rayloom.Box(MAP.centre, (1, 1, 1), np.ones((3, 3)))}, "flat"),
    ],
)
def test_mistakes_are_refused_before_any_work(name, options, cause, tmp_path):
    (tmp_path / "folder.glb").mkdir()
    with pytest.raises(rayloom.RayloomError, match=cause):
        rayloom.export(shells(BALL), tmp_path / name, progress=pytest.fail, **options)


@pytest.mark.parametrize("offset", [0, 1.8, 1e4], ids=["within the solid", "in the air", "out of sight"])
def test_a_box_without_a_surface_is_an_error(offset, tmp_path):
    box = rayloom.Box(np.add(MAP.centre, (0, 0, offset)), (0.5, 0.5, 0.5))
    with pytest.raises(rayloom.RayloomError, match="no surface"):
        rayloom.export(shells(BALL), tmp_path / "a.ply", crop=box, resolution=32)
    assert not list(tmp_path.iterdir())


def test_a_scene_without_a_volume_is_refused():
    class LightField(rayloom.Scene):
        trace = normals = tensors = None

    with pytest.raises(rayloom.RayloomError, match="lfn has no volume"):
        rayloom.extract_mesh(LightField(MAP, History("lfn", {}, []), torch.device("cpu")))


def test_the_command_exports_cropped_points_from_the_model_alone(model, tmp_path, capsys):
    line = ["export", str(model), "-o", str(tmp_path / "a.PLY"), "--points", "--resolution", "32", "--device", "cpu"]
    assert run([*line, "--json", "--crop", "-1", "-1", "0", "1", "1", "1"]) == 0
    result, cloud = json.loads(capsys.readouterr().out), trimesh.load(tmp_path / "a.PLY")
    assert result == {"files": [str(tmp_path / "a.PLY")], "vertices": len(cloud.vertices), "faces": 0}
    assert cloud.bounds[:, 2] == pytest.approx([0, 1], abs=0.05)
    assert run(line) == 2 and "--force" in capsys.readouterr().err
    assert run([*line, "--force", "--crop", *"111000"]) == 2 and "lowest corner" in capsys.readouterr().err


def rehearse(scene, folder):
    """Launches every kernel of the export."""
    return rayloom.export(scene, folder / "rehearsal.glb", resolution=32, texture=True, texture_size=256, force=True)


def test_the_export_keeps_its_devices_straight(model, trained, tmp_path):
    with pretend_gpu():
        scene = rayloom.load(model)
        assert scene.device == GPU
        on_gpu = rehearse(scene, tmp_path)
    assert on_gpu.vertices == pytest.approx(rehearse(trained, tmp_path).vertices, rel=0.05)
