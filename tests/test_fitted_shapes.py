import json
import re

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st

import rayloom
from rayloom.cli.main import run
from rayloom.geometry.space import Space
from rayloom.geometry.stage import Stage
from rayloom.scene.scene import History
from rayloom.signals.fitted import level_axes
from rayloom.signals.fitting import Batch
from rayloom.signals.shape import _SUN, FittedShape
from rayloom.signals.shape_source import ShapeSettings, ShapeSource
from rayloom.signals.sphere_tracing import UNIT
from rayloom.viewer.shots import Photographer, Shot

CPU = torch.device("cpu")
CENTRE, RADIUS = np.array([500_000.0, 4_000_000, 30]), 2.0  # at map coordinates
FEW = {"queries": 40_000}


@pytest.fixture(scope="module", autouse=True)
def rough_scores():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rayloom.signals.shape_source._SCORED_POINTS", 2**17)
        yield


def ball(radius=1.0, centre=(0, 0, 0), subdivisions=4):
    return trimesh.creation.icosphere(subdivisions, radius).apply_translation(centre)


def saved(mesh, path):
    mesh.export(path)
    return path


def directions(count):
    ways = np.random.default_rng(0).standard_normal((count, 3))
    return ways / np.linalg.norm(ways, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def sphere(tmp_path_factory):
    """With a hole at the top, 40% of its radius wide."""
    mesh = ball(RADIUS, CENTRE)
    mesh.update_faces(mesh.face_normals[:, 1] < 0.98)
    path = saved(mesh, tmp_path_factory.mktemp("sphere") / "sphere.obj")
    return rayloom.fit(path, steps=500, settings=FEW, device="cpu")


@pytest.fixture(scope="module")
def knobbly(tmp_path_factory):
    """A thin ring with knobs, that overlap it."""
    angles = np.linspace(0, 2 * np.pi, 14, endpoint=False)
    knobs = [ball(0.13, (np.cos(a), np.sin(a), 0.1 * (-1) ** n), 2) for n, a in enumerate(angles)]
    mesh = trimesh.util.concatenate([trimesh.creation.torus(1, 0.07), *knobs]).apply_transform(
        trimesh.transformations.euler_matrix(0.6, 0.3, 0)
    )
    return saved(mesh, tmp_path_factory.mktemp("ring") / "ring.ply")


@pytest.fixture(scope="module")
def octree(knobbly):
    return rayloom.fit(
        knobbly, method="nglod", steps=400, settings=FEW, device="cpu", output=knobbly.with_name("octree")
    )


def test_a_leaky_sphere_has_the_right_signs_and_distances(sphere):
    ways, radii = directions(5000), np.linspace(0, 1.04 * RADIUS, 5000)
    ways[:, 1] = np.where(ways[:, 1] > 0.8, -ways[:, 1], ways[:, 1])
    errors = np.abs(sphere.distance(CENTRE + radii[:, None] * ways).numpy() - (radii - RADIUS))
    assert sphere.score["iou"] > 0.99 and errors[radii > 0.95 * RADIUS].mean() < 0.003 * RADIUS
    assert errors.mean() < 0.03 * RADIUS and sphere.distance(CENTRE + (0, 0.9 * RADIUS, 0)) < 0  # noqa: RUF005
    assert float(sphere.distance(CENTRE + np.array([10, 0, 0]))) == pytest.approx(10 - RADIUS, abs=0.05)


def test_sphere_tracing_finds_its_depth_and_radial_normals(sphere):
    camera = rayloom.Camera.looking_at(CENTRE - (0, 8, 0), CENTRE, width=64, height=64, focal=100)
    picture, (row, column) = sphere.render(camera, normals=True), np.mgrid[:64, :64] - 31.5
    slopes = np.stack([column / 100, np.ones_like(row), -row / 100], -1)
    squared = (slopes**2).sum(-1)
    with np.errstate(invalid="ignore"):
        depth = (8 - np.sqrt(64 - squared * (64 - RADIUS**2))) / squared
    both = np.isfinite(depth) & picture.depth.isfinite().numpy()
    assert (np.isfinite(depth) != (picture.opacity > 0).numpy()).sum() < 12 and both.sum() > 2000
    assert np.abs(picture.depth.numpy() - depth)[both].mean() < 0.003 * RADIUS
    radial = (depth[..., None] * slopes - (0, 8, 0)) / RADIUS
    assert (picture.normal.numpy() * radial).sum(-1)[both].mean() > 0.99


def test_no_ray_falls_through_the_hole_and_a_crop_shows_the_cut(sphere):
    camera = rayloom.Camera.looking_at(CENTRE + np.array([0, 8, 0]), CENTRE, width=16, height=16, focal=200)
    assert (sphere.render(camera).depth - (8 - RADIUS)).abs().max() < 0.1 * RADIUS
    lower_half = rayloom.Box(CENTRE - (0, 2, 0), (9, 4, 9))
    assert sphere.render(camera, crop=lower_half).depth.numpy() == pytest.approx(8, abs=0.01)


def test_meshing_gives_a_closed_surface_in_the_meshs_coordinates(sphere, tmp_path):
    rayloom.export(sphere, tmp_path / "a.ply", resolution=64)
    mesh = trimesh.load(tmp_path / "a.ply").apply_translation(-CENTRE)
    assert mesh.is_watertight and mesh.body_count == 1
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * RADIUS**3, rel=0.015)
    half = rayloom.extract_mesh(sphere, crop=rayloom.Box(CENTRE - (0, 2, 0), (5, 4, 5)), resolution=64, faces=2000)
    assert len(half.faces) <= 2000
    assert trimesh.Trimesh(half.vertices - CENTRE, half.faces).volume == pytest.approx(mesh.volume / 2, rel=0.04)


class _BallOverAFloor:
    """An exact field in a network's place."""

    device, recordable, cells = CPU, False, None
    centre = torch.tensor([0, 0, -0.5] + 0.8 * _SUN, dtype=torch.float32)

    def __call__(self, unit):
        points = 2 * unit - 1
        return torch.minimum((points - self.centre).norm(dim=1) - 0.2, points[:, 2] + 0.5)[:, None] / UNIT

    def bind(self, positions):
        bound = type("Bound", (), {"positions": positions, "values": torch.zeros(len(positions), 1)})
        bound.forward = lambda span: bound.values[: span[1]].copy_(self(positions[: span[1]]))
        return bound


def test_shadows_have_a_penumbra():
    scene = FittedShape(_BallOverAFloor(), None, 2, Space(), History("exact", {}, []))
    across = torch.linspace(0, 0.5, 101)[:, None] * torch.tensor([0.5**0.5, -(0.5**0.5), 0])
    light = scene._light(across - torch.tensor([0, 0, 0.5]), torch.tensor([[0.0, 0, 1]]).expand(101, 3))
    lit = (light - light[0]) / (light[-1] - light[0])
    assert np.allclose(level_axes(2), np.eye(3)) and light[-1] > 3 * light[0] and lit.diff().min() > -0.02
    assert lit[:38].max() < 0.01 and lit[65:].min() > 0.99 and ((lit > 0.1) & (lit < 0.9)).sum() >= 6


def _flipped(mesh, share):
    turned = np.random.default_rng(0).random(len(mesh.faces)) < share
    return trimesh.Trimesh(mesh.vertices, np.where(turned[:, None], mesh.faces[:, ::-1], mesh.faces), process=False)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        *((f"a.{suffix}", lambda mesh: mesh) for suffix in ("stl", "glb", "off", "PLY")),
        ("inside out.obj", lambda mesh: _flipped(mesh, 1)),
        ("mixed.stl", lambda mesh: _flipped(mesh, 0.5)),
        ("two-sided.obj", lambda mesh: mesh + _flipped(mesh, 1)),
        ("buried part.obj", lambda mesh: mesh + ball(0.5, subdivisions=1)),
        ("ground.ply", lambda mesh: mesh + trimesh.Trimesh([[-9, -2, -9], [9, -2, -9], [0, -2, 9]], [[0, 1, 2]])),
        ("holes.obj", lambda mesh: mesh.submesh([np.arange(len(mesh.faces)) % 23 > 0])[0]),
    ],
)
def test_a_mesh_as_people_save_it_is_the_same_solid(tmp_path, name, spoil):
    source = ShapeSource(saved(spoil(ball(subdivisions=3)), tmp_path / name), CPU)
    radii = np.r_[np.linspace(0, 0.9, 150), np.linspace(1.1, 1.5, 50)]
    points = source.space.normalise(radii[:, None] * directions(200)).astype(np.float32)
    assert source.solid.measure(points)[0] * source.space.radius == pytest.approx(radii - 1, abs=0.02)


@pytest.mark.parametrize("share", [0, 1], ids=["plain", "one inside out"])
def test_overlapping_parts_are_one_solid(tmp_path, share):
    box = trimesh.creation.box((2, 2, 2))
    source = ShapeSource(
        saved(box + _flipped(trimesh.creation.box((1, 1, 1)).apply_translation((1, 0, 0)), share), tmp_path / "a.ply"),
        CPU,
    )
    points = source.space.normalise(np.array([[0.5, 0, 0], [0.8, 0, 0], [1, 0, 0], [1.2, 0.7, 0]])).astype(np.float32)
    assert source.solid.measure(points)[0] * source.space.radius == pytest.approx([-0.707, -0.539, -0.5, 0.2], abs=0.01)


_NOTCHED = """# a prism on a concave polygon, whose fan of triangles spans the notch
v 0 0 0\nv 3 0 0\nv 3 3 0\nv 2 3 0\nv 2 1 0\nv 1 1 0\nv 1 3 0\nv 0 3 0
v 0 0 1\nv 3 0 1\nv 3 3 1\nv 2 3 1\nv 2 1 1\nv 1 1 1\nv 1 3 1\nv 0 3 1
f 8 7 6 5 4 3 2 1\nf 9 10 11 12 13 14 15 16
""" + "".join(f"f {n + 1} {(n + 1) % 8 + 1} {(n + 1) % 8 + 9} {n + 9}\n" for n in range(8))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.partition("\n")[2].replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t").replace("\nv", "\n  v").replace("f\t8", "f \\\n8"),
        lambda text: (
            re.sub(r"(?m)^f.*", lambda f: re.sub(r"\d+", lambda n: f"{int(n[0]) - 17}//1", f[0]), text) + "v 9 9 9"
        ),
    ],
    ids=["plain", "Notepad's", "indented", "relative"],
)
def test_an_obj_as_people_save_it(tmp_path, change):
    (tmp_path / "a.obj").write_bytes(change(_NOTCHED).encode())
    source = ShapeSource(tmp_path / "a.obj", CPU)
    points = source.space.normalise(np.array([[1.5, 2, 1], [0.5, 2, 0.5], [2.5, 2, 1.2]])).astype(np.float32)
    assert source.solid.measure(points)[0] * source.space.radius == pytest.approx([0.5, -0.5, 0.2], abs=0.01)


def test_an_open_bottom_is_closed_flat(tmp_path):
    box = trimesh.creation.box((2, 2, 2))
    source = ShapeSource(saved(box.submesh([box.face_normals[:, 1] > -1])[0], tmp_path / "a.ply"), CPU)
    points = source.space.normalise(np.array([[0, -0.9, 0], [0.3, -1.04, 0.2]])).astype(np.float32)
    assert source.solid.measure(points)[0] * source.space.radius == pytest.approx([-0.1, 0.04], abs=0.01)


def test_a_hollow_stays_hollow(tmp_path):
    source = ShapeSource(saved(ball() + _flipped(ball(0.5), 1), tmp_path / "a.obj"), CPU)
    assert source.solid.contains(np.float32([[0, 0, 0], [0.7, 0, 0], [1, 1, 0]])).tolist() == [False, True, False]


@pytest.fixture(scope="module")
def sampled(knobbly):
    source = ShapeSource(knobbly, CPU)
    source.prepare(ShapeSettings(queries=100_000), 0)
    return source


@given(seed=st.integers(0, 2**31 - 1))
def test_samples_carry_the_true_distance(sampled, seed):
    sampled.draw(batch := Batch.zeros(sampled.domain, 256, torch.tensor([seed], dtype=torch.int32), 0, 256))
    true = sampled.solid.measure((2 * batch.positions - 1).numpy())[0]
    errors = np.abs(batch.targets[:, 0].numpy() - true) / (np.abs(true) + 0.02)
    assert errors.mean() < 0.02 and np.abs(true[::8]).max() < 1e-5 and np.abs(true[7::8]).mean() > 0.15


@pytest.mark.slow
def test_the_hash_beats_sines_and_the_convex_hull(knobbly, sampled):
    hashed, sines = (
        rayloom.fit(knobbly, method=method, steps=400, settings=FEW, device="cpu") for method in ("hash", "frequency")
    )
    mesh = trimesh.load(knobbly)
    assert hashed.score["iou"] > 0.96 > sines.score["iou"] > 0.5 > mesh.volume / mesh.convex_hull.volume


@pytest.mark.slow
def test_sampling_counts_in_the_budget(knobbly, monkeypatch):
    clock = iter([0.0, 100.0])
    monkeypatch.setattr("rayloom.api.fit.perf_counter", lambda: next(clock))
    assert 100 < rayloom.fit(knobbly, steps=2, settings={"queries": 1000}, device="cpu").history.seconds < 110


def test_nglod_a_level_does_not_depend_on_finer_features(knobbly, octree):
    points, changed = torch.rand(5000, 3), rayloom.load(knobbly.with_name("octree"), device="cpu").regressor
    changed.tables[3].add_(1)
    for level, same in ((3, True), (4, False), (5, False)):
        assert torch.equal(changed.at_detail(level)(points), octree.regressor.at_detail(level)(points)) == same


def test_nglod_is_continuous_in_its_level_and_its_error_falls(octree, sampled):
    surface = torch.from_numpy(sampled.solid.surface_points(3000, np.random.default_rng(1))) / 2 + 0.5
    values = {level: octree.regressor.at_detail(level)(surface) for level in (2, 2.001, 2.25, 2.999, 3)}
    assert torch.allclose(values[2.25], 0.75 * values[2] + 0.25 * values[3], atol=1e-5)
    assert torch.allclose(values[2.001], values[2], atol=2e-3) and torch.allclose(values[2.999], values[3], atol=2e-3)
    scores = [sampled.score(octree.at_detail(level))["iou"] for level in (1, 3, 5)]
    assert scores == sorted(scores) and scores[0] < 0.8 and scores[2] == octree.score["iou"] > 0.94


def test_nglod_keeps_only_the_cells_at_the_surface(tmp_path):
    source = ShapeSource(saved(ball(), tmp_path / "a.ply"), CPU)
    counts = [int(source.cells(side).sum()) for side in (16, 32, 64)]
    assert 3.5 < counts[1] / counts[0] < 4.6 and 3.5 < counts[2] / counts[1] < 4.9


def test_nglod_is_traced_only_in_its_cells(octree):
    near = octree.guide.near.values.view(64, 64, 64).bool()
    assert near.any() and not (near & ~octree.regressor.cells).any()


@pytest.mark.slow
def test_the_commands_and_the_viewer(knobbly, octree, tmp_path, capsys):
    def result(*arguments):
        assert run([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    model = knobbly.with_name("octree")
    assert result("fit", knobbly, "-o", tmp_path / "a", "--steps", 100)["iou"] > 0.5
    assert result("info", model)["signal"] == {"kind": "mesh", "iou": octree.score["iou"]}
    options = ("--orbit", "--frames", 2, "--downscale", 8, "--detail", 3.5, "--channels", "rgb,depth,normal")
    assert result("render", model, "-o", tmp_path / "frames", *options)["frames"] == 2
    assert 0.03 < np.isfinite(np.load(tmp_path / "frames" / "00001_depth.npy")).mean() < 0.3
    assert result("export", model, "-o", tmp_path / "a.glb", "--resolution", 64)["faces"] > 2000
    stage = Stage(octree.space, octree.history.cameras)
    (picture,) = Photographer(octree, stage).strips(Shot(stage.viewpoint(stage.best_camera()), 64, 64), 64**2)
    assert stage.axes[2] == pytest.approx([0, 1, 0], abs=1e-6) and 0.03 < (picture < 255).any(-1).mean() < 0.3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit points.ply -o a", "has no faces"),
        ("fit sheet.obj -o a --steps 1", "encloses nothing"),
        ("fit line.obj -o a", "encloses nothing"),
        ("fit broken.obj -o a", "is damaged"),
        ("info sheet.obj", "rayloom fit makes a model of this mesh"),
        ("eval model .", "a fitted mesh has no photographs"),
        ("render model -o a", "Give one of --cameras"),
        ("render model -o a --orbit --size 5 5", "only to a fitted image"),
        ("render model -o a --orbit --detail 6", "choose from 1 to 5"),
        ("export model -o a.html", "choose from .glb, .obj, .ply"),
        ("export model -o a.obj --texture", "no colours"),
        ("export model -o a.obj --crop 5 5 5 6 6 6 --resolution 32", "nothing in the box"),
    ],
)
def test_mistakes_get_one_line(octree, tmp_path, monkeypatch, capsys, line, cause):
    monkeypatch.chdir(tmp_path)
    octree.save("model")
    trimesh.PointCloud(directions(9)).export("points.ply")
    for name, last in (("sheet", "0 1 0\nf 1 2 3"), ("line", "2 0 0\nf 1 2 3"), ("broken", "0 1 0\nf 1 2 9")):
        (tmp_path / f"{name}.obj").write_text(f"v 0 0 0\nv 1 0 0\nv {last}\n")
    assert run(line.split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message and not list(tmp_path.glob("a*"))


@pytest.mark.slow
def test_a_real_scan_with_holes(data):
    assert rayloom.fit(data / "shapes" / "bunny.obj", steps=500, settings=FEW, device="cpu").score["iou"] > 0.99
