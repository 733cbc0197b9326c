"""Every method as a user meets it, and what only a trained scene can show of its paper."""

import dataclasses
import json
import signal

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from plain_fields import Probe
from references import nearest_photograph_psnr

import rayloom
from rayloom.api.models import METHODS, find_method
from rayloom.captures.layers import DepthMap
from rayloom.captures.surfaces import read_surface
from rayloom.cli.main import run
from rayloom.compute.mlp.vector_units import VectorUnitEvaluator
from rayloom.encodings.sparse_voxels import SparseVoxels
from rayloom.fields.embedding_field import EmbeddingField
from rayloom.fields.sine_field import SineField, sine_design
from rayloom.fields.voxel_table import VoxelTable
from rayloom.synthetic.scenes import photograph
from rayloom.training.settings import checked
from rayloom.training.voxel_trainer import voxel_scene

FIELDS = {"frequency": 19.5, "nerf": 18, "mipnerf": 18, "efficientnerf": 19, "nsvf": 24, "plenoxels": 25}
FIELDS |= {"kilonerf": 25, "derf": 18, "fastnerf": 19}
FLOORS = FIELDS | {"donerf": 18}
each_method = pytest.mark.parametrize("method", FLOORS)


def score(scene, capture):
    return rayloom.evaluate(scene, capture).psnr


def test_every_method_is_tested():
    assert {"ngp", "nex", "autoint", "lfn", "pixelnerf", "mvp", *FLOORS} == set(METHODS)


@each_method
def test_it_learns_an_object(method, trained_by, still_life, device):
    scene = rayloom.train(still_life, method=method, steps=800) if device.type == "cuda" else trained_by(method)
    assert score(scene, still_life) > FLOORS[method] > nearest_photograph_psnr(still_life) + 1
    camera = still_life.held_out[0].camera
    picture, depth = scene.render(camera, normals=True), photograph("still-life", camera)[1]
    assert np.nanmedian(np.abs(picture.depth.cpu().numpy() / depth - 1)) < 0.02
    assert picture.opacity[10, 10] < 0.005
    assert picture.normal[picture.depth.isfinite()].mean(0).cpu().numpy() @ camera.forward < -0.4


@each_method
@pytest.mark.slow
def test_it_learns_a_landscape_with_its_sky(method, landscape):
    capture, steps = landscape.downscaled(2), 1000 if method == "donerf" else 500
    assert score(rayloom.train(capture, method=method, steps=steps), capture) > nearest_photograph_psnr(capture) + 1


@pytest.mark.parametrize("method", ["donerf", "autoint", "lfn"])
def test_one_with_no_field_opens_again_and_refuses_what_needs_one(method, still_life, tmp_path):
    own = rayloom.train(still_life, method=method, steps=50, device="cpu", output=tmp_path / "a")
    scene, camera = rayloom.load(tmp_path / "a", device="cpu"), still_life.held_out[0].camera
    assert torch.equal(scene.render(camera).rgb, own.render(camera).rgb)
    beside = rayloom.Box(np.add(scene.space.centre, 5 * scene.space.radius), [scene.space.radius] * 3)
    assert scene.render(camera, crop=beside).opacity.max() == 0
    for work in (rayloom.bake, rayloom.Edit, rayloom.extract_mesh):
        with pytest.raises(rayloom.RayloomError, match=f"{method} has no (field|volume) to"):
            work(scene)


@pytest.mark.parametrize("method", FIELDS)
def test_it_opens_again_and_is_baked_meshed_and_edited(method, trained_by, still_life, tmp_path):
    trained_by(method).save(tmp_path / "a")
    scene, camera = rayloom.load(tmp_path / "a", device="cpu"), still_life.held_out[0].camera.downscaled(2)
    own = trained_by(method).render(camera).rgb
    assert torch.equal(scene.render(camera).rgb, own)
    scene.history.cameras = scene.history.cameras[::6]
    baked = rayloom.bake(scene, "nerftree", steps=0, settings={"resolution": 128})
    for each in (baked, rayloom.Edit(scene).scene()):
        assert (each.render(camera).rgb - own).abs().mean() < 0.04 < 0.3 * (1 - own).mean()
    scene.history.cameras = [each.downscaled(2) for each in scene.history.cameras]
    assert np.ptp(rayloom.extract_mesh(scene, resolution=32).vertices, axis=0)[:2] == pytest.approx([2, 2], abs=0.2)


@pytest.mark.parametrize("method", ["derf", "efficientnerf", "nsvf", "plenoxels"])
@pytest.mark.slow
def test_resuming_ends_where_one_run_would(method, trained_by, still_life, tmp_path):
    def stop(status):
        if status.task == "training" and status.done > 0.35:
            signal.raise_signal(signal.SIGINT)

    options = {"output": tmp_path / "a", "device": "cpu"}
    with pytest.raises(rayloom.Interrupted):
        rayloom.train(still_life, method=method, steps=800, progress=stop, **options)
    resumed = rayloom.train(still_life, resume=True, **options).tensors()
    assert [name for name, each in trained_by(method).tensors().items() if not torch.equal(each, resumed[name])] == []


def paper_settings(method):
    kind = find_method(method).settings
    return kind(**checked(kind, find_method(method).paper))


def test_the_presets_have_the_papers_networks():
    widths = sine_design(paper_settings("nerf")).network().widths
    assert widths == (4, 60, 28, *[256] * 8, 1, 128, 3)  # 63 and 27 inputs, each with a constant
    fine, coarse = (design.network().widths[2:] for design in paper_settings("efficientnerf").designs())
    assert fine == (*[256] * 9, 1, 256, 27) and coarse == (*[128] * 5, 1, 128, 27)
    assert sum(paper_settings("nsvf").design.network().inputs[:2]) == 416
    assert sine_design(paper_settings("kilonerf")).network().widths == (4, 60, 28, 32, 32, 1, 32, 3)
    assert paper_settings("fastnerf").design().network().widths[3:] == (*[384] * 8, 1, *[128] * 4, 8, 8, 8, 8)
    assert paper_settings("donerf").oracle().widths == (7, 3 * 128, *[256] * 8, 128)
    assert paper_settings("nex").design().network().widths[3:] == (*[384] * 6, 12, 64, 64, 64, 8, 8, 8, 8)
    assert paper_settings("lfn").shape().network().widths == (7, *[256] * 6, 4)
    assert [method for method in METHODS if paper_settings(method).batch < 2**18] == ["lfn"]  # which counts rays


def test_the_command_takes_a_preset_and_plots_valid_and_pivotal_samples(still_life, tmp_path, capsys):
    line = ["train", str(still_life.source), "-o", str(tmp_path / "a"), "--method", "efficientnerf", "--steps", "20"]
    line += ["--preset", "paper", "--set", "batch=512", "--set", "voxels=32", "--set", "width=16", "--set", "layers=2"]
    line += [
        "--set",
        "coarse_width=8",
        "--set",
        "colour_width=8",
        "--set",
        "density_width=0",
        "--plot",
        str(tmp_path / "a.svg"),
    ]
    assert run(line) == 0 and run(["info", str(tmp_path / "a"), "--json"]) == 0
    settings = json.loads(capsys.readouterr().out.splitlines()[-1])["settings"]
    assert (settings["most_rays"], settings["fine_samples"], settings["voxels"]) == (4096, 5, 32)
    assert all(f"{kind} samples" in (tmp_path / "a.svg").read_text() for kind in ("valid", "pivotal"))


def test_the_frequency_baseline_trains_only_its_network_and_loses_to_the_hash(trained_by, still_life):
    scene = trained_by("frequency")
    assert [parameter.value.numel() for parameter in scene.field.parameters] == [scene.field.design.network().size]
    assert score(trained_by("ngp"), still_life) > score(scene, still_life) + 2


def test_nerfs_coarse_network_learns_from_its_own_rendering_alone(still_life):
    """So no gradient passes through the places of the fine samples."""

    def weights(fine_samples):
        samples = {"coarse_samples": 32, "fine_samples": fine_samples, "most_rays": 64}
        return rayloom.train(still_life, method="nerf", steps=1, settings=samples, device="cpu").tensors()

    one, other = weights(32), weights(64)
    assert torch.equal(one["coarse_weights"], other["coarse_weights"])
    assert not torch.equal(one["weights"], other["weights"])


def test_cones_match_a_reduced_picture_better_than_points_do(trained_by, still_life):
    scene, errors = trained_by("mipnerf"), []
    field, (camera, *_) = scene.field, still_life.cameras
    whole = torch.nn.functional.avg_pool2d(scene.render(camera).rgb.permute(2, 0, 1), 6).permute(1, 2, 0)
    for blur in (field.blur, None):
        taken = SineField(field.design, scene.space, field.weights, scene.device, blur)
        sampler = type(scene.sampler)(taken, taken, scene.space, scene.device, scene.sampler.division, 1.0)
        small = type(scene)(taken, sampler, scene.space, scene.history, scene.device).render(camera.downscaled(6))
        errors.append((small.rgb - whole).square().mean())
    assert scene.sampler.coarse is field and errors[0] < 0.8 * errors[1]


def test_efficientnerf_evaluates_ever_fewer_samples(still_life):
    reports = []
    settings = rayloom.train(still_life, method="efficientnerf", steps=300, progress=reports.append).history.settings
    first, *_, last = (status.figures for status in reports if status.task == "training")
    assert first["valid samples"] > 0.8 * settings["coarse_samples"] > 3 * last["valid samples"]
    assert last["fine samples"] == pytest.approx(settings["fine_samples"] * last["pivotal samples"])
    assert last["pivotal samples"] < last["valid samples"]


def test_nerftree_calls_no_network_and_keeps_efficientnerfs_picture(trained_by, still_life, monkeypatch):
    scene = trained_by("efficientnerf")
    baked, own = rayloom.bake(scene, "nerftree", steps=20), score(scene, still_life)
    assert score(rayloom.Edit(scene).scene(), still_life) > own - 0.15
    monkeypatch.delattr(VectorUnitEvaluator, "forward")
    assert score(baked, still_life) > own - 0.3


@pytest.mark.parametrize("method", ["nsvf", "plenoxels"])
def test_voxels_are_pruned_and_split(method, trained_by):
    scene = trained_by(method)
    settings, cells = scene.history.settings, scene.sampler.occupied()
    assert cells.shape[1] == settings["voxels"] << settings["subdivisions"] > settings["voxels"]
    assert scene.sampler.spacing == pytest.approx(2 / cells.shape[1] / settings["steps_per_voxel"])
    assert 0.01 < cells.float().mean() < 0.25


def test_nsvfs_picture_stays_when_its_voxels_and_the_camera_are_shifted(trained_by, still_life):
    scene, camera, pictures = trained_by("nsvf"), still_life.cameras[0], []
    voxels, settings = scene.field.table.voxels, find_method("nsvf").settings(**scene.history.settings)
    kept = scene.sampler.occupied().clone()
    kept[:, -5:] = False
    values = scene.field.table.values[voxels.corners.rows[SparseVoxels(kept, sky=False).places.long()].long()]
    for cells in (0, 5):
        table = VoxelTable(SparseVoxels(kept.roll(cells, 1), sky=False), values)
        field, pose = EmbeddingField(settings.design, scene.space, scene.field.weights, table), camera.pose.copy()
        pose[0, 3] += cells * 2 * scene.space.radius / voxels.side
        shifted = voxel_scene(field, settings, scene.space, scene.history)
        pictures.append(shifted.render(dataclasses.replace(camera, pose=pose)).rgb)
    assert pictures[0].std() > 0.1 and (pictures[0] - pictures[1]).abs().mean() < 1e-3


def test_nsvfs_regulariser_makes_rays_clear_or_opaque(still_life):
    def haze(weight):
        settings = {"transparency": weight, "distortion": 0}
        scene = rayloom.train(still_life, method="nsvf", steps=300, settings=settings)
        opacity = scene.render(still_life.held_out[0].camera).opacity
        return (opacity * (1 - opacity)).mean()

    assert haze(0.03) < 0.8 * haze(0)


def first_voxels(capture, **options):
    settings = {"voxels": 32, "subdivisions": 0}
    return rayloom.train(capture, method="nsvf", steps=1, settings=settings, device="cpu", **options)


def test_nsvfs_first_voxels_come_from_depth_maps(landscape, tmp_path):
    views, camera = [], landscape.held_out[0].camera
    for index, view in enumerate(landscape.training[::2]):
        np.save(tmp_path / f"{index}.npy", photograph("landscape", view.camera)[1])
        views.append(dataclasses.replace(view, depth=DepthMap(path=tmp_path / f"{index}.npy", unit=1.0)))
    capture = dataclasses.replace(landscape, views=(*views, *landscape.held_out))
    assert first_voxels(capture).sampler.occupied().sum() < 0.3 * first_voxels(landscape).sampler.occupied().sum()
    scene = rayloom.train(capture, method="nsvf", steps=500)
    assert (
        np.nanmedian(np.abs(scene.render(camera).depth.cpu().numpy() / photograph("landscape", camera)[1] - 1)) < 0.03
    )
    assert score(scene, capture) > nearest_photograph_psnr(capture) + 2


@pytest.mark.parametrize("name", ["ball.obj", "ball.GLB", "ball.stl", "points.ply"])
def test_nsvfs_first_voxels_come_from_a_mesh_or_points(name, still_life, tmp_path):
    ball = trimesh.creation.icosphere(4 if name == "points.ply" else 1, 0.5).apply_translation((0.2, 0, 0))
    (trimesh.PointCloud(ball.vertices) if name == "points.ply" else ball).export(tmp_path / name, name[-3:].lower())
    scene = first_voxels(still_life, surface=tmp_path / name)
    for radius, inside in ((0.05, False), (0.49, True), (0.95, False)):
        points = scene.space.normalise(radius * trimesh.creation.icosphere(2).vertices + (0.2, 0, 0))
        assert ((Probe(scene.field, torch.from_numpy(points).float()).shading.density > 0) == inside).all()


@pytest.mark.parametrize("head", ["", "\ufeff", "//X Y Z\r\n", "# x y z\n\n", "2 \n", "X,Y,Z\n"])
@pytest.mark.parametrize("separator", [" ", "\t", ",", "; "])
def test_points_in_text_are_read_however_they_were_saved(head, separator, tmp_path):
    (tmp_path / "a.xyz").write_bytes((head + "-1.5 2 3e-1 255\r\n4 .5 6 0\r\n".replace(" ", separator)).encode())
    assert read_surface(tmp_path / "a.xyz").tolist() == [[-1.5, 2, 0.3], [4, 0.5, 6]]


def test_voxels_are_not_split_beyond_the_memory(still_life, monkeypatch, caplog):
    monkeypatch.setattr("rayloom.training.voxel_trainer._MEMORY_SHARE", 0)
    scene = rayloom.train(still_life, method="plenoxels", steps=50)
    assert scene.field.table.voxels.side == scene.history.settings["voxels"] and "voxels stay" in caplog.text
    assert score(scene, still_life) > 17


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"surface": "far.xyz"}, "none of the surface lies where"),
        ({"surface": "damaged.ply"}, "is damaged"),
        ({"surface": "empty.obj"}, "holds no points"),
        ({"surface": "missing.ply"}, "missing.ply"),
        ({"surface": "far.xyz", "method": "nerf"}, "does not start from a surface"),
        ({"preset": "fast"}, "no preset 'fast'"),
        ({"plot": "far.xyz"}, "cannot hold a plot"),
        ({"plot": "mine.png"}, "--force"),
        ({"settings": {"voxels": 256, "subdivisions": 4}}, "too many for this space; add --set voxels=32"),
        ({"surface": "commas.xyz"}, "begin each line with x y z"),
    ],
)
def test_mistakes_are_named(options, cause, still_life, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"far.xyz": "90 0 0\n91 0 0\n", "damaged.ply": "ply\nelement", "empty.obj": "# none\n"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "commas.xyz").write_text("1,5 2,5 3,5\n")
    Image.new("L", (1, 1)).save("mine.png")
    with pytest.raises(rayloom.RayloomError, match=cause):
        rayloom.train(still_life, **{"method": "nsvf", "steps": 1} | options)


def test_plenoxels_train_nothing_but_voxels_and_upsampling_keeps_the_picture(trained_by, still_life):
    scene = trained_by("plenoxels")
    assert [parameter.value is scene.field.table.values for parameter in scene.field.parameters] == [True]
    settings = find_method("plenoxels").settings(**scene.history.settings)
    finer = voxel_scene(scene.field.subdivided(scene.sampler.occupied()), settings, scene.space, scene.history)
    assert score(finer, still_life) == pytest.approx(score(scene, still_life), abs=0.3)


def test_total_variation_helps_plenoxels_with_few_views(still_life):
    few = dataclasses.replace(still_life, views=(*still_life.training[::6], *still_life.held_out))
    without = {"density_variation": 0, "colour_variation": 0}
    smooth, rough = (rayloom.train(few, method="plenoxels", steps=400, settings=each) for each in ({}, without))
    assert score(smooth, few) > score(rough, few) + 0.15


@pytest.mark.parametrize(("name", "method", "floor"), [("fern", "efficientnerf", 18), ("kitchen", "nsvf", 15)])
@pytest.mark.slow
def test_real_captures(name, method, floor, data):
    capture = rayloom.load_capture(data / name).downscaled(4).holding_out(8)
    assert score(rayloom.train(capture, method=method, steps=800), capture) > floor > nearest_photograph_psnr(capture)
