"""Quality floors, each beside a trivial method that fails on the same scene. Budgets are in steps, not seconds."""

import copy
import dataclasses
import multiprocessing
import pickle

import numpy as np
import pytest
import references
import torch
from PIL import Image

import rayloom
from rayloom.scene.metrics import to_bytes
from rayloom.synthetic.scenes import photograph
from rayloom.volume.pruning import Pruner


def with_cameras(capture, change):
    views = tuple(dataclasses.replace(view, camera=change(view.camera)) for view in capture.views)
    return dataclasses.replace(capture, views=views)


def depth_errors(scene, name, capture):
    truth = np.stack([photograph(name, view.camera)[1] for view in capture.held_out])
    depth = np.stack([scene.render(view.camera).depth.cpu().numpy() for view in capture.held_out])
    return truth, np.nan_to_num(np.abs(depth / truth - 1), nan=1.0)


def test_the_still_life_reaches_its_floor(trained, still_life):
    scores = rayloom.evaluate(trained, still_life)
    assert scores.psnr > 27 and scores.ssim > 0.94 and scores.views == 4
    assert references.nearest_photograph_psnr(still_life) < 20
    truth, errors = depth_errors(trained, "still-life", still_life)
    assert np.median(errors[np.isfinite(truth)]) < 0.01


def test_density_ignores_direction_and_colour_does_not(trained):
    rays = rayloom.geometry.rays.Rays(torch.zeros(2, 3), torch.tensor([[0, 0, -1.0], [0.8, 0, -0.6]]))
    samples = rayloom.scene.protocols.Samples.zeros(2000, torch.device("cpu"))
    samples.position.copy_((torch.rand(1000, 3) - 0.5).repeat(2, 1))
    samples.ray[1000:] = 1
    shading = rayloom.scene.protocols.Shading.zeros(2000, 3, torch.device("cpu"))
    trained.field.shader(rays, samples, shading).shade(torch.tensor([0, 2000], dtype=torch.int32))
    assert torch.equal(*shading.density.chunk(2)) and torch.sub(*shading.colour.chunk(2)).abs().mean() > 0.01
    torch.testing.assert_close(trained.field.density(samples.position), shading.density)


def test_the_occupancy_grid_drops_empty_space(trained):
    assert 0.005 < trained.sampler.occupancy.cells.float().mean() < 0.15


@pytest.mark.slow
def test_origin_and_scale_do_not_matter(trained, still_life):
    def moved(camera):
        pose = camera.pose.copy()
        pose[:3, 3] = pose[:3, 3] * 250 + [4.1e6, 5.3e6, 300]
        return dataclasses.replace(camera, pose=pose)

    elsewhere = with_cameras(still_life, moved)
    scene = rayloom.train(elsewhere, steps=trained.history.steps, device="cpu")
    assert rayloom.evaluate(scene, elsewhere).psnr == pytest.approx(rayloom.evaluate(trained, still_life).psnr, abs=0.3)
    depths = scene.render(elsewhere.cameras[-1]).depth, trained.render(still_life.cameras[-1]).depth
    assert torch.div(*depths).nanmedian().item() == pytest.approx(250, rel=0.01)


def test_images_of_mixed_and_odd_sizes_train_together(still_life):
    sizes = iter([96, 77, 61] * 100)
    mixed = with_cameras(still_life, lambda camera: camera.resized(*[next(sizes)] * 2))
    assert rayloom.evaluate(rayloom.train(mixed, steps=500), still_life).psnr > 24


def wire_found(scene, capture):
    """The share of the wire's pixels that are reddish in the rendering too."""

    def redness(rgb):
        return rgb[..., 0].int() - rgb[..., 1:].amax(-1)

    found = []
    for view in capture.held_out:
        rendered = to_bytes(scene.render(view.camera).rgb).cpu()
        found.append(redness(rendered)[redness(references.photograph(view)) > 100] > 30)
    return torch.cat(found).float().mean().item()


@pytest.mark.slow
def test_a_thin_wire_survives_on_every_seed(wire):
    assert np.mean([(view.read()[..., 3] == 0).mean() for view in wire.views]) > 0.95
    scenes = [rayloom.train(wire, steps=1000, seed=seed) for seed in range(4)]
    scores = [rayloom.evaluate(scene, wire).psnr for scene in scenes]
    assert min(scores) > 38 and max(scores) - min(scores) < 1
    assert min(wire_found(scene, wire) for scene in scenes) > 0.98
    assert references.nearest_photograph_psnr(wire) < 25


@pytest.mark.slow
def test_a_wire_that_was_pruned_grows_back(wire, monkeypatch):
    def cut_the_middle_out(pruner, *arguments, **options):
        update(pruner, *arguments, **options)
        if (side := pruner.density.shape[1]) > 8 and not cuts:
            cuts.append(pruner.density[:, side // 3 : -side // 3].zero_())
            pruner.occupancy.assign(pruner.occupancy.cells & (pruner.density > 0))

    update, cuts = Pruner.update, []
    monkeypatch.setattr(Pruner, "update", cut_the_middle_out)
    assert wire_found(rayloom.train(wire, steps=1000), wire) > 0.98 and cuts


@pytest.mark.parametrize("backdrop", ["white", "black", "#20b040"])
@pytest.mark.slow
def test_an_object_before_a_plain_backdrop_needs_no_alpha_channel(wire, tmp_path, backdrop):
    views = [dataclasses.replace(view, image=tmp_path / f"{index}.jpg") for index, view in enumerate(wire.views)]
    for view, opaque in zip(wire.views, views, strict=True):
        picture = Image.alpha_composite(Image.new("RGBA", (400, 400), backdrop), Image.fromarray(view.read()))
        picture.convert("RGB").save(opaque.image, quality=95, subsampling=0)
    capture = dataclasses.replace(wire, views=tuple(views))
    scene = rayloom.train(capture, steps=2500 if backdrop == "black" else 1000)  # a sigmoid leaves black slowly
    assert scene.space.sky and scene.space.boxes == 1 and wire_found(scene, capture) > 0.9
    assert rayloom.evaluate(scene, capture).psnr > 35


@pytest.mark.slow
def test_a_distant_background_goes_into_the_outer_boxes_and_the_sky(landscape):
    scene = rayloom.train(landscape, steps=3000)
    score = rayloom.evaluate(scene, landscape).psnr
    assert score > 25 and references.nearest_photograph_psnr(landscape) < 20
    truth, errors = depth_errors(scene, "landscape", landscape)
    assert np.median(errors[truth < 5]) < 0.03 and np.median(errors[(truth > 8) & (truth < 20)]) < 0.15

    inner_box_alone = scene.sampler.occupancy.cells
    inner_box_alone[1:] = False
    scene.sampler.occupancy.assign(inner_box_alone)
    assert rayloom.evaluate(scene, landscape).psnr < score - 5


def test_a_seed_repeats_on_the_cpu(still_life):
    first, again, other = (rayloom.train(still_life, steps=100, seed=seed, device="cpu") for seed in (5, 5, 6))
    assert torch.equal(first.field.table, again.field.table) and not torch.equal(first.field.table, other.field.table)


def test_progress_reports_quality_and_time_left(still_life):
    reports = []
    scene = rayloom.train(still_life, steps=70, progress=reports.append)
    training = [status for status in reports if status.task == "training"]
    assert scene.history.steps == 70 and [status.done for status in training] == sorted(s.done for s in training)
    assert training[-1].done == 1 and training[-1].seconds_left == 0 < training[1].seconds_left
    assert "dB" in training[-1].detail


def test_a_budget_in_seconds_is_spent(still_life):
    assert rayloom.train(still_life, seconds=0.3).history.seconds >= 0.3


@pytest.mark.slow
def test_the_papers_sizes_train(still_life):
    paper = {"levels": 16, "features": 2, "log2_entries": 19, "coarsest": 16, "finest": 2048, "colour_layers": 2}
    assert rayloom.evaluate(rayloom.train(still_life, steps=300, settings=paper), still_life).psnr > 21


@pytest.mark.slow
def test_lego_reaches_its_floor(data):
    capture = rayloom.load_capture(data / "lego").downscaled(4)
    assert rayloom.evaluate(rayloom.train(capture, steps=2000), capture).psnr > 30
    assert references.nearest_photograph_psnr(capture) < 21


@pytest.mark.slow
def test_a_real_capture_with_a_distorting_lens_reaches_its_floor(data):
    capture = rayloom.load_capture(data / "fox").downscaled(8).holding_out(8)
    assert rayloom.evaluate(rayloom.train(capture, steps=2000), capture).psnr > 23
    assert references.nearest_photograph_psnr(capture) < 19


def test_numpy_arguments_are_ordinary_numbers(still_life, tmp_path):
    scene = rayloom.train(still_life, steps=np.int64(3), seed=np.int32(1), output=tmp_path / "a")
    assert rayloom.train(still_life, seconds=np.float32(0.01), output=tmp_path / "b").history.finished
    assert scene.render(still_life.cameras[0], background=np.array([0, 1, 0])).rgb[0, 0, 1] > 0.9


def test_a_scene_renders_in_inference_mode_as_a_copy_and_after_a_fork(model, still_life):
    scene, camera = rayloom.load(model, device="cpu"), still_life.cameras[0]
    with torch.inference_mode():
        expected = scene.render(camera).rgb
    assert torch.equal(copy.deepcopy(scene).render(camera).rgb, expected)
    assert torch.equal(pickle.loads(pickle.dumps(scene)).render(camera).rgb, expected)
    child = multiprocessing.get_context("fork").Process(target=scene.render, args=(camera,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_crop_shows_only_what_lies_in_its_box(trained, still_life):
    camera, space = still_life.held_out[0].camera, trained.space
    whole = trained.render(camera)
    turned = np.array([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 1]])
    box = rayloom.Box(space.centre, space.radius * np.array([0.6, 3, 3]), turned)
    cropped, rays = trained.render(camera, crop=box), rayloom.geometry.rays.camera_rays(camera)

    def offsets(picture):
        distance = picture.depth.flatten() / (rays.direction @ torch.tensor(camera.forward).float())
        return np.abs(((rays.origin + distance[:, None] * rays.direction).numpy() - box.centre) @ turned[:, 0])

    inside = offsets(whole) < 0.2 * space.radius
    assert np.nanmax(offsets(cropped)) < 0.32 * space.radius < np.nanmax(offsets(whole)) and inside.sum() > 200
    assert (cropped.rgb - whole.rgb).flatten(0, 1)[inside].abs().mean() < 0.01
    assert torch.equal(trained.render(camera).rgb, whole.rgb)
    with pytest.raises(rayloom.RayloomError, match="positive sizes"):
        trained.render(camera, crop=rayloom.Box((0, 0, 0), (1, 0, 1)))
