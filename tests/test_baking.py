"""Baking trained fields: quality floors, the papers' checks, files and mistakes."""

import dataclasses
import json

import numpy as np
import pytest
import torch

import rayloom
from rayloom.baked import baking, tuning
from rayloom.baked.lessons import Renderings
from rayloom.baked.snerg import Snerg
from rayloom.baked.survey import survey
from rayloom.cli.main import run
from rayloom.compute import graphs
from rayloom.geometry.rays import Rays, camera_rays
from rayloom.scene import model_file
from rayloom.scene.scene import Scene
from rayloom.synthetic import faults
from rayloom.training.optimiser import Optimiser
from rayloom.volume.marcher import Marcher

FORMS = ["snerg", "nerftree", "plenoctree"]


def psnr(scene, capture):
    return rayloom.evaluate(scene, capture).psnr


@pytest.mark.parametrize("form", FORMS)
def test_each_form_comes_near_its_field_on_gloss_and_thin_parts(form, baked, trained, still_life):
    coarse = rayloom.bake(trained, form, steps=0, settings={"resolution": 64})
    assert psnr(baked(form), still_life) > psnr(trained, still_life) - 2 > psnr(coarse, still_life) + 2


@pytest.mark.parametrize("form", FORMS)
def test_tuning_lowers_the_error_and_keeps_the_cells(form, trained, still_life):
    before, after = (
        rayloom.bake(trained, form, capture=still_life, steps=steps, settings={"resolution": 96}) for steps in (0, 40)
    )
    assert psnr(after, still_life) > psnr(before, still_life) + 0.7
    assert after.field.cells.count == pytest.approx(before.field.cells.count, rel=0.01)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_unbounded_scenes_bake_with_their_outer_boxes_and_sky(form, baked_outdoors, outdoors, landscape):
    scene = baked_outdoors(form)
    assert psnr(scene, landscape) > psnr(outdoors, landscape) - 1
    camera = landscape.held_out[0].camera
    inner = scene.render(camera, crop=rayloom.Box(scene.space.centre, [2 * scene.space.radius] * 3))
    assert scene.render(camera).opacity.min() == 1 and inner.opacity.mean() < 0.9


def test_without_a_capture_tuning_follows_the_field(trained, still_life):
    cameras = [view.camera for view in still_life.held_out]

    def error(scene):
        return np.mean([float((scene.render(c).rgb - trained.render(c).rgb).square().mean()) for c in cameras])

    tuned = rayloom.bake(trained, steps=60)
    assert error(tuned) < 0.7 * error(rayloom.bake(trained, steps=0))
    assert psnr(tuned, still_life) > psnr(trained, still_life) - 2


def test_only_what_the_cameras_see_is_kept(baked, trained):
    kept = baked("nerftree").field.cells
    assert kept.count < 0.7 * survey(trained, kept.side).cells.count


def test_harmonics_keep_the_colour_that_changes_with_the_view(trained, still_life):
    scene, camera = rayloom.bake(trained, "nerftree", steps=0), still_life.held_out[0].camera
    wanted, shiny = trained.render(camera).rgb, scene.render(camera).rgb
    scene.field.rows[:, :24] = 128
    assert (shiny - wanted).square().mean() < 0.8 * (scene.render(camera).rgb - wanted).square().mean()


@pytest.mark.parametrize("form", FORMS)
def test_a_frame_is_one_kernel_and_no_call_of_the_fields_networks(form, baked, still_life):
    scene, camera = baked(form), still_life.cameras[0]
    scene.render(camera)
    assert len(graphs.Graph(lambda: scene.render(camera)).launches) == 1


def test_snerg_changes_with_the_view_before_any_tuning(trained, still_life):
    scene, camera = rayloom.bake(trained, steps=0), still_life.held_out[0].camera
    wanted, shiny = trained.render(camera).rgb, scene.render(camera).rgb
    scene.field.weights["weights"].zero_()
    scene.field.settle(scene.field.rows)
    assert (shiny - wanted).square().mean() < 0.9 * (scene.render(camera).rgb - wanted).square().mean()


@pytest.mark.slow
def test_snergs_last_stage_changes_only_the_tiny_network_and_lowers_the_error(trained):
    volume, rows = baking.bake_volume(trained, Snerg, {}, lambda status: None)
    tuner = tuning.stages(volume, rows, Renderings(trained, volume.cells.side))[-1].start()
    optimiser, errors = Optimiser(tuner.parameters), []
    for step in range(40):
        tuner.plan(0, step % 39)  # the last batch is the first again
        optimiser.set_rate(0.3)
        tuner.step()
        optimiser.step()
        tuner.after_update()
        errors.append(tuner.review())
    assert torch.equal(rows.byte(), volume.rows) and np.mean(errors[-5:]) < 0.95 * np.mean(errors[:2])


@pytest.mark.parametrize("form", FORMS)
def test_a_baked_scene_is_a_field_with_depth_and_normals(form, baked, trained, still_life):
    scene, camera = baked(form), still_life.held_out[0].camera
    picture, wanted = scene.render(camera, normals=True), trained.render(camera, normals=True)
    assert (picture.depth - wanted.depth).abs().nanmedian() < 0.02 * scene.space.radius
    assert (picture.normal * wanted.normal).sum(2)[wanted.depth.isfinite()].median() > 0.6
    marcher = Marcher(scene.field, scene.space, scene.device, resolution=16, step=0.5 / scene.field.cells.side)
    rays = camera_rays(camera, "cpu", scene.space)
    assert (marcher.trace(rays).colour - scene.trace(rays).colour).abs().mean() < 0.01


@pytest.mark.slow
def test_a_baked_scene_bakes_into_another_form(baked_outdoors, landscape):
    first = baked_outdoors("nerftree")
    assert psnr(rayloom.bake(first, steps=30, settings={"resolution": 128}), landscape) > psnr(first, landscape) - 1.5


@pytest.mark.slow
def test_tuning_keeps_the_corrections_that_training_found(landscape, tmp_path):
    drifting = faults.with_drifting_exposure(landscape, tmp_path)
    rayloom.train(drifting, steps=1000, output=tmp_path / "a.rayloom", device="cpu")
    scene = rayloom.load(tmp_path / "a.rayloom", device="cpu")
    corrected = psnr(rayloom.bake(scene, capture=drifting, steps=40, settings={"resolution": 96}), landscape)
    scene.history.corrections = None
    uncorrected = psnr(rayloom.bake(scene, capture=drifting, steps=40, settings={"resolution": 96}), landscape)
    assert corrected > max(uncorrected + 0.5, psnr(scene, landscape) - 1)


@pytest.mark.slow
def test_a_passer_by_does_not_come_back_in_tuning(outdoors, landscape, tmp_path):
    haunted = faults.with_passer_by(landscape, tmp_path)
    pairs = zip(haunted.training, landscape.training, strict=True)
    cameras = [view.camera for view, clean in pairs if (view.read() != clean.read()).any()]
    clean, tuned = (
        rayloom.bake(outdoors, capture=each, steps=100, settings={"resolution": 96}) for each in (landscape, haunted)
    )
    stains = [(tuned.render(c).rgb - clean.render(c).rgb).abs().amax(2).gt(0.15).float().mean() for c in cameras]
    assert len(stains) == 5 and max(stains) < 0.01


@pytest.mark.slow
def test_a_wire_of_one_pixel_survives(wire):
    scene = rayloom.bake(rayloom.train(wire, steps=1000, device="cpu"), capture=wire, steps=20)
    truth = np.stack([view.read() for view in wire.held_out]).astype(int)
    rgb = np.stack([scene.render(view.camera).rgb for view in wire.held_out])
    on_wire = (truth[..., 3] > 127) & (truth[..., 0] > 2 * truth[..., 1:3].max(-1))
    assert (rgb[..., 0] > rgb[..., 1:].max(-1) + 0.2)[on_wire].mean() > 0.9


def test_held_out_photographs_are_never_read_and_sizes_follow_the_model(still_life, tmp_path):
    whole = dataclasses.replace(still_life, views=tuple(still_life.training))
    scene = rayloom.train(whole, hold_out=4, downscale=2, steps=200, device="cpu")
    held_out = {view.name for view in whole.holding_out(4).held_out}
    views = [dataclasses.replace(v, image=tmp_path / "gone.png") if v.name in held_out else v for v in whole.views]
    result = rayloom.bake(scene, capture=dataclasses.replace(whole, views=tuple(views)), steps=5)
    assert rayloom.evaluate(result, whole, downscale=2).views == len(held_out)


def test_too_many_voxels_give_a_lower_resolution(trained, baked, monkeypatch):
    usual = baked("nerftree").field.cells
    monkeypatch.setattr(baking, "most_cells", lambda scene, kind: usual.count / 3)
    cells = rayloom.bake(trained, "nerftree", steps=0).field.cells
    assert cells.side < usual.side and usual.count / 6 < cells.count < usual.count / 2.5


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_scene_opens_unchanged(form, baked_outdoors, landscape, tmp_path):
    scene, camera = baked_outdoors(form), landscape.cameras[0]
    scene.save(tmp_path / "a")
    assert torch.equal(rayloom.load(tmp_path / "a", device="cpu").render(camera).rgb, scene.render(camera).rgb)
    assert rayloom.info(tmp_path / "a")["method"] == form


@pytest.mark.parametrize("name", ["blocks", "masks", "rows", "sky", "weights"])
@pytest.mark.parametrize("change", [lambda tensor: tensor[1:], lambda tensor: tensor.flatten()[0]])
def test_tensors_that_do_not_fit_are_refused(name, change, baked_outdoors, tmp_path):
    description, tensors = baked_outdoors("snerg").contents()
    model_file.write(tmp_path / "a", model_file.Contents(description, tensors | {name: change(tensors[name])}))
    with pytest.raises(rayloom.RayloomError, match="is damaged"):
        rayloom.load(tmp_path / "a")


def test_the_command_bakes_and_keeps_what_exists(model, still_life, tmp_path, capsys):
    line = ["bake", str(model), "-o", str(tmp_path / "b"), "--as", "nerftree", "--set", "resolution=64", "--json"]
    assert run([*line, "--capture", str(still_life.source), "--seconds", "0.2"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["form"] == "nerftree" and result["resolution"] == 64 and result["steps"] > 0
    assert run(line) == 2 and "already exists" in capsys.readouterr().err
    before = (tmp_path / "b").read_bytes()
    assert run(["bake", str(tmp_path / "b"), "-o", str(tmp_path / "b"), "--force"]) == 2
    assert "the input itself" in capsys.readouterr().err and (tmp_path / "b").read_bytes() == before


def test_other_photographs_from_the_same_poses_are_refused(trained, still_life, tmp_path):
    turned = faults.repainted(still_life, tmp_path, lambda index, pixels: pixels[::-1, ::-1].copy())
    with pytest.raises(rayloom.RayloomError, match="other photographs"):
        rayloom.bake(trained, capture=turned)
    with pytest.raises(rayloom.RayloomError, match="smaller than it was"):
        rayloom.bake(trained, capture=still_life.downscaled(2))


@pytest.mark.parametrize("form", FORMS)
def test_broken_rays_end_and_broken_cameras_are_refused(form, baked_outdoors, landscape):
    scene, camera = baked_outdoors(form), landscape.cameras[0]
    values = torch.tensor([0, 1e-30, 1, 1e30, torch.nan, torch.inf])[:, None].expand(6, 3)
    assert len(scene.trace(Rays(values.repeat(6, 1), values.repeat_interleave(6, 0))).colour) == 36
    with pytest.raises(rayloom.RayloomError, match="no rotation"):
        scene.render(dataclasses.replace(camera, pose=2 * camera.pose))


class Flat(Scene):
    trace = normals = tensors = None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"form": "mesh"}, "no baked form"),
        ({"settings": {"resolution": 100}}, "multiple of 16"),
        ({"settings": {"rate": 1}}, "no setting"),
        ({"seconds": -1}, "-1"),
        ({"seconds": 1, "steps": 1}, "only one"),
    ],
)
def test_mistakes_are_named(trained, options, cause):
    with pytest.raises(rayloom.RayloomError, match=cause):
        rayloom.bake(trained, **options)


def test_what_cannot_be_baked_is_refused(trained, outdoors, landscape, monkeypatch):
    with pytest.raises(rayloom.RayloomError, match="no field to bake"):
        rayloom.bake(Flat(trained.space, trained.history, trained.device))
    with pytest.raises(rayloom.RayloomError, match="other photographs"):
        rayloom.bake(trained, capture=landscape)
    with pytest.raises(rayloom.RayloomError, match="too high"):
        rayloom.bake(outdoors, settings={"resolution": 2048})
    with pytest.raises(rayloom.RayloomError, match="is a baked form"):
        rayloom.train(landscape, method="snerg")
    monkeypatch.setattr(trained.field, "density", lambda positions: positions.new_zeros(len(positions)))
    with pytest.raises(rayloom.RayloomError, match="nothing to bake"):
        rayloom.bake(trained)
