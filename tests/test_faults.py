"""Captures with the faults of real ones. Each remedy is shown beside the same run without it."""

import dataclasses
import functools
import signal

import numpy as np
import pytest
import references
import torch
from PIL import Image

import rayloom
from rayloom.captures.layers import DepthMap, Mask
from rayloom.geometry.rays import camera_rays
from rayloom.geometry.space import Space
from rayloom.scene import metrics
from rayloom.synthetic import faults
from rayloom.synthetic.scenes import photograph
from rayloom.synthetic.shapes import around
from rayloom.training.batches import Source
from rayloom.training.photos import Photos
from rayloom.training.volume_trainer import VolumeTrainer

STEPS = 1500


def score(capture, device="cpu", **settings):
    return references.held_out_psnr(rayloom.train(capture, steps=STEPS, settings=settings, device=device), capture)


@pytest.fixture
def trainers(monkeypatch):
    made, build = [], VolumeTrainer.__init__
    monkeypatch.setattr(VolumeTrainer, "__init__", lambda self, *rest: (made.append(self), build(self, *rest))[1])
    return made


@pytest.fixture(scope="module")
def faultless(request):
    """A function from a capture's fixture to its scene and its score."""

    @functools.cache
    def train(fixture):
        scene = rayloom.train(capture := request.getfixturevalue(fixture), steps=STEPS, device="cpu")
        return scene, references.held_out_psnr(scene, capture)

    return train


@pytest.fixture
def clean(faultless):
    return faultless("landscape")[1]


@pytest.mark.parametrize("fixture", ["still_life", "landscape"])
@pytest.mark.slow
def test_a_clean_capture_keeps_its_exposures_and_poses(fixture, request, faultless):
    scene, psnr = faultless(fixture)
    assert psnr > score(request.getfixturevalue(fixture), tolerance=0, exposure=0, poses=0) - 0.2
    assert not any(each.any() for each in scene.history.corrections)


def smooth_room(cameras, folder):
    """Walls with soft colours alone, which leave their own distance in doubt for long."""
    waves = np.random.default_rng(0).normal(size=(3, 3, 5)) * (0.4, 0.8, 1.2, 2, 3.5)
    views = [rayloom.View(f"{at:02d}", each, folder / f"{at}.png", at % 8 == 4) for at, each in enumerate(cameras)]
    for view in views:
        origin, direction = (part.double().numpy() for part in camera_rays(view.camera)[:2])
        walls = np.where(direction > 0, (5, 5, 3.5), (-5, -5, -0.6))
        points = origin + direction * np.abs((walls - origin) / direction).min(1, keepdims=True)
        colours = 0.5 + 0.09 * np.sin(np.einsum("pa,acw->pcw", points, waves)).sum(-1)
        Image.fromarray((255 * colours).round().astype(np.uint8).reshape(120, 160, 3)).save(view.image)
    return rayloom.Capture(folder, "test", tuple(views))


@pytest.mark.parametrize("outwards", [False, True])
@pytest.mark.slow
def test_soft_textures_neither_move_right_poses_nor_close_a_lens(outwards, tmp_path, trainers):
    eyes = [around(9 * at, 1 if outwards else 3.5, 1.4 + 0.4 * np.sin(at / 2)) for at in range(40)]
    targets = [around(9 * at + 17, 5, 1) if outwards else (0, 0, 0) for at in range(40)]
    cameras = [
        rayloom.Camera.looking_at(*each, width=160, height=120, focal=160) for each in zip(eyes, targets, strict=True)
    ]
    capture = smooth_room(cameras, tmp_path)
    scene = rayloom.train(capture, steps=2500, device="cpu")
    assert not trainers[0].corrections.alignment.moves.any() and references.held_out_psnr(scene, capture) > 35
    assert max((scene.render(each.downscaled(4)).depth < 0.5).float().mean() for each in cameras) < 0.01


@pytest.mark.slow
def test_white_balance_may_drift_alone(landscape, clean, tmp_path):
    def tint(index, rgba):
        return (rgba * np.exp(0.12 * (-1) ** index * np.array([1, 0, -1, 0]))).round().clip(0, 255).astype(np.uint8)

    assert (
        score(faults.repainted(landscape, tmp_path, tint)) > clean - 1.2
    )  # seeds lose 0.1 to 0.7 dB, or 2.3 uncorrected


@pytest.mark.slow
def test_drifting_exposure_is_found_and_the_mean_is_rendered(landscape, clean, tmp_path, trainers, device):
    capture = faults.with_drifting_exposure(landscape, tmp_path)
    assert score(capture, device) > max(clean - 0.7, score(capture, device, exposure=0) + 1.5)
    pairs = zip(capture.training, landscape.training, strict=True)
    true_gains = [np.median(a.read()[..., :3] / b.read()[..., :3].clip(1), axis=(0, 1)) for a, b in pairs]
    assert np.abs(trainers[0].corrections.exposures.log_gains - np.log(true_gains)).mean() < 0.02


@pytest.mark.slow
def test_shaken_poses_are_refined(still_life, trainers, device):
    capture = faults.with_shaken_poses(still_life, 0.25)
    assert score(capture, device) > score(capture, device, poses=0) + 1.5

    def miss(positions, forwards):
        """How far from the middle of the scene the cameras' axes pass, where the true ones meet."""
        return np.linalg.norm(np.cross(middle - positions, forwards), axis=1).mean()

    given, table = Source.of(Photos(capture.training, device), Space()).cameras, trainers[0].source.cameras
    space = rayloom.train(capture, steps=1, device=device).space
    middle, positions = np.array([0, 0, -0.12]), table.position.cpu().numpy() * space.radius + space.centre
    before = miss(given.position.cpu().numpy(), given.forward.cpu().numpy())
    assert miss(positions, table.forward.cpu().numpy()) < 0.5 * before


@pytest.mark.slow
def test_corrections_survive_resuming(still_life, tmp_path, trainers):
    def stop_late(status):
        if status.task == "training" and status.done > 0.9:
            signal.raise_signal(signal.SIGINT)

    capture = faults.with_shaken_poses(faults.with_drifting_exposure(still_life, tmp_path), 0.25)
    with pytest.raises(rayloom.Interrupted):
        rayloom.train(capture, steps=STEPS, output=tmp_path / "a", progress=stop_late, device="cpu")
    rayloom.train(capture, output=tmp_path / "a", resume=True, device="cpu")
    stopped, resumed = (trainer.source for trainer in trainers)
    assert stopped.gains.std() > 0.05 and (resumed.gains - stopped.gains).abs().max() < 0.02
    given = torch.tensor(np.array([view.camera.forward for view in capture.training])).float()
    moved = (stopped.cameras.forward - given).abs().mean()
    assert (resumed.cameras.forward - stopped.cameras.forward).abs().mean() < 0.1 * moved


@pytest.mark.slow
def test_a_passer_by_leaves_no_ghost(landscape, tmp_path, device):
    capture = faults.with_passer_by(landscape, tmp_path)
    without_one = score(dataclasses.replace(capture, views=(*landscape.training, *capture.held_out)), device)
    assert score(capture, device) > without_one - 3 > score(capture, device, tolerance=0, damping=0) + 2


def masked(capture, folder, kept, views):
    Image.fromarray(kept).save(folder / "mask.png")
    masks = (Mask(path=folder / "mask.png"),)
    return dataclasses.replace(
        capture, views=tuple(dataclasses.replace(v, masks=masks) if v in views else v for v in capture.views)
    )


@pytest.mark.parametrize("fixture", ["still_life", "landscape"])
@pytest.mark.slow
def test_a_mask_means_ignore_and_not_empty(fixture, request, faultless, tmp_path, device):
    original, kept = request.getfixturevalue(fixture), np.ones((96, 96), bool)
    kept[30:70, 20:60] = False

    def paint(index, rgba):
        rgba[~kept & (index % 3 > 0)] = (255, 0, 255, 255 * (index % 2))
        return rgba

    spoiled = faults.repainted(original, tmp_path, paint)
    capture = masked(spoiled, tmp_path, kept, [view for index, view in enumerate(spoiled.training) if index % 3])
    assert score(capture, device) > faultless(fixture)[1] - 2.5 > score(spoiled, device, tolerance=0) + 3


@pytest.mark.slow
def test_masks_that_all_outline_a_subject_cut_it_out(still_life, landscape, tmp_path):
    views = []
    for index, view in enumerate(still_life.training):
        rgba = view.read()
        Image.fromarray(rgba[..., 3] > 127).save(tmp_path / f"mask{index}.png")
        Image.fromarray(np.where(rgba[..., 3:] > 127, rgba, landscape.views[index].read())[..., :3]).save(
            tmp_path / f"{index}.png"
        )
        views.append(
            dataclasses.replace(
                view, image=tmp_path / f"{index}.png", masks=(Mask(path=tmp_path / f"mask{index}.png"),)
            )
        )
    scene = rayloom.train(dataclasses.replace(still_life, views=tuple(views)), steps=600)
    assert scene.space.bounded and references.held_out_psnr(scene, still_life) > 23

    circle = np.hypot(*np.mgrid[-48:48, -48:48]) < 44
    assert not Photos(masked(landscape, tmp_path, circle, landscape.views).views, torch.device("cpu")).is_object


def test_masked_pixels_take_no_memory_and_hardly_any_rays(landscape, tmp_path, trainers):
    kept = np.ones((96, 96), bool)
    kept[:, :64] = False
    rayloom.train(masked(landscape, tmp_path, kept, landscape.training), steps=100, device="cpu")
    columns = trainers[0].shards[0].targets.place[:50, 1]
    assert trainers[0].source.pixels.numel() == 4 * 64 * 96 * 96 and (columns >= 64).float().mean() > 0.9


def test_scores_leave_out_masked_pixels(trained, still_life, tmp_path):
    view, kept = still_life.held_out[0], np.ones((96, 96), bool)
    kept[:40] = False
    Image.fromarray(np.where(kept[..., None], view.read(), (0, 255, 0, 255)).astype(np.uint8)).save(tmp_path / "a.png")
    alone = dataclasses.replace(still_life, views=(dataclasses.replace(view, image=tmp_path / "a.png"),))
    scores = rayloom.evaluate(trained, masked(alone, tmp_path, kept, alone.views))
    rendered, truth = metrics.to_bytes(trained.render(view.camera).rgb)[40:], references.photograph(view)[40:]
    assert scores.psnr == metrics.psnr(rendered, truth)
    assert scores.ssim == pytest.approx(metrics.ssim(rendered, truth), abs=0.01)
    with pytest.raises(rayloom.RayloomError, match="wholly masked"):
        rayloom.evaluate(trained, masked(alone, tmp_path, kept & False, alone.views))


@pytest.mark.slow
def test_depth_maps_place_the_surfaces_that_few_photographs_cannot(landscape, tmp_path, device):
    unit = 1e5  # beyond what half precision holds

    def in_units(view):
        pose = view.camera.pose.copy()
        pose[:3, 3] *= unit
        return dataclasses.replace(view, camera=dataclasses.replace(view.camera, pose=pose))

    views = []
    for index, view in enumerate(landscape.training[::8]):
        depth = photograph("landscape", view.camera)[1]
        depth[::3] = np.nan
        np.save(tmp_path / f"{index}.npy", depth)
        views.append(dataclasses.replace(in_units(view), depth=DepthMap(path=tmp_path / f"{index}.npy", unit=unit)))

    def error(**settings):
        scene = rayloom.train(
            dataclasses.replace(landscape, views=tuple(views)), steps=800, settings=settings, device=device
        )
        truth = np.stack([photograph("landscape", view.camera)[1] for view in landscape.held_out]) * unit
        depth = np.stack([scene.render(in_units(view).camera).depth.cpu().numpy() for view in landscape.held_out])
        return np.median(np.nan_to_num(np.abs(depth / truth - 1), nan=1)[truth < 10 * unit])

    assert error() < min(0.02, 0.5 * error(depth=0))


def test_a_moving_scene_is_pointed_out(still_life, caplog):
    views = tuple(
        dataclasses.replace(view, camera=dataclasses.replace(view.camera, time=index / 100))
        for index, view in enumerate(still_life.views)
    )
    rayloom.train(dataclasses.replace(still_life, views=views), steps=1)
    assert "blurs what moves" in caplog.text


@pytest.mark.parametrize(("name", "floor"), [("fern", 23), ("fox", 26), ("garden", 23)])
@pytest.mark.slow
def test_real_captures_reach_their_floors(data, name, floor):
    capture = rayloom.load_capture(data / name).holding_out(8).downscaled(8 if name == "fox" else 4)
    assert score(capture) > floor > references.nearest_photograph_psnr(capture) + 2


@pytest.mark.slow
def test_a_real_sensors_depth_is_met(data):
    capture = rayloom.load_capture(data / "kitchen").holding_out(8).downscaled(2)
    scene = rayloom.train(capture, steps=STEPS)
    ratios = [scene.render(v.camera).depth.nan_to_num(0).cpu().numpy() / v.read_depth() for v in capture.held_out]
    assert scene.space.kind == "room" and np.nanmedian(np.abs(np.array(ratios) - 1)) < 0.02


@pytest.mark.slow
def test_damping_does_not_follow_a_plain_floor_into_the_distance(data, trainers):
    scene = rayloom.train(rayloom.load_capture(data / "beer").downscaled(8), steps=1000, device="cpu")
    subject = np.median([np.linalg.norm(scene.space.normalise(each.position)) for each in scene.history.cameras])
    assert 0 < trainers[0].shaping.near < subject
