"""Faults of a whole capture, which are found before training."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

import rayloom
from rayloom.captures.layers import DepthMap
from rayloom.captures.screening import fold_notes, screened
from rayloom.synthetic.scenes import SCENES, photograph


def with_depth(capture, folder, scale_of):
    views = []
    for index, view in enumerate(capture.training):
        np.save(folder / f"{index}.npy", photograph("landscape", view.camera)[1] * scale_of(index))
        views.append(dataclasses.replace(view, depth=DepthMap(path=folder / f"{index}.npy", unit=1)))
    return dataclasses.replace(capture, views=tuple(views))


@pytest.mark.parametrize("scale", [1, 0.001, 0.5, 1.2, 5, 1000])
@pytest.mark.slow
def test_depth_in_another_unit_is_brought_into_that_of_the_poses(landscape, tmp_path, scale):
    capture = screened(with_depth(landscape, tmp_path, lambda index: scale))
    truth = photograph("landscape", capture.cameras[3])[1]
    assert np.nanmedian(capture.views[3].read_depth() / truth) == pytest.approx(1, abs=0.01 * (scale != 1))
    assert any("another unit" in note for note in capture.notes) == (scale != 1)


def test_depth_with_a_scale_for_each_photograph_is_not_used(landscape, tmp_path):
    scales = np.exp(np.random.default_rng(0).normal(size=64))
    capture = screened(with_depth(landscape, tmp_path, scales.__getitem__))
    assert "at no scale" in capture.notes[-1] and not any(view.has_depth for view in capture.views)


@pytest.mark.parametrize(("times_as_far", "kept"), [(5, True), (100, False)])
def test_a_stray_camera_is_skipped_and_a_wide_shot_is_not(landscape, times_as_far, kept):
    first, *others = landscape.views
    pose = first.camera.pose.copy()
    pose[:3, 3] *= times_as_far
    views = (dataclasses.replace(first, camera=dataclasses.replace(first.camera, pose=pose)), *others)
    capture = screened(dataclasses.replace(landscape, views=views))
    assert capture.views == views[not kept :] and any(first.name in note for note in capture.notes) != kept


def test_given_poses_that_fold_are_pointed_out_and_a_real_leap_is_not(tmp_path):
    def sequence(shown, claimed):
        views = []
        for index, (true, stated) in enumerate(zip(shown, claimed, strict=True)):
            Image.fromarray(photograph("landscape", SCENES["landscape"].camera(true, 10, 32))[0]).save(
                tmp_path / f"{index}.png"
            )
            views.append(
                rayloom.View(
                    f"{index:02d}", SCENES["landscape"].camera(stated, 10, 32), tmp_path / f"{index}.png", False
                )
            )
        return views

    smooth = np.arange(0, 120, 5)
    leaping = smooth + 170 * (smooth > 60)
    (note,) = fold_notes(sequence(smooth, leaping))
    assert note.startswith("12 and 13 look alike") and fold_notes(sequence(leaping, leaping)) == []


@pytest.mark.parametrize("name", ["beer", "fox", "garden", "kitchen", "lego", "fern"])
def test_only_the_folded_real_capture_is_pointed_out(data, name):
    assert len(fold_notes(rayloom.load_capture(data / name).views)) == (name == "beer")


@pytest.mark.parametrize("name", ["fox", "garden", "kitchen", "fern"])
def test_sound_real_captures_pass_unchanged(data, name):
    capture = rayloom.load_capture(data / name)
    assert screened(capture) == capture
