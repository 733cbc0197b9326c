"""Scenes that move."""

import dataclasses
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from references import held_out_psnr

import rayloom
from rayloom.cli.main import run
from rayloom.geometry.stage import Stage
from rayloom.scene.metrics import to_bytes


@pytest.fixture(scope="module")
def moving(juggler):
    return rayloom.train(juggler, method="nsvf", steps=1500, device="cpu")


def test_it_shows_unseen_times_far_better_than_a_still_scene(moving, juggler, caplog):
    assert not {view.time for view in juggler.held_out} & {view.time for view in juggler.training}
    still = rayloom.train(juggler, method="nsvf", steps=600, settings={"moments": 0})
    assert "learns one still scene" in caplog.text and moving.moves and not still.moves
    assert rayloom.evaluate(moving, juggler).psnr > max(21, rayloom.evaluate(still, juggler).psnr + 4)


def test_moments_share_their_embeddings_and_differ_only_in_the_trunk(moving):
    early, late = moving.at(0.1).field, moving.at(0.9).field
    trunk = early.design.trunk_size
    assert early.table is late.table and torch.equal(early.weights[trunk:], late.weights[trunk:])
    assert (early.weights[:trunk] != late.weights[:trunk]).float().mean() > 0.9


def test_the_commands_take_a_time(moving, juggler, tmp_path):
    moving.save(model := tmp_path / "a.rayloom")
    cameras = [view.camera for view in juggler.held_out]
    line = ["render", str(model), "--cameras", str(juggler.source / "transforms_test.json"), "--device", "cpu"]
    assert run([*line, "-o", str(tmp_path / "own")]) == run([*line, "-o", str(tmp_path / "one"), "--time", "0.9"]) == 0
    own, one = (np.asarray(Image.open(tmp_path / name / "00001.png")) for name in ("own", "one"))
    assert np.array_equal(own, to_bytes(moving.render(cameras[1]).rgb)) and np.abs(own - one.astype(int)).mean() > 3
    assert np.array_equal(one, to_bytes(moving.at(0.9).render(cameras[1]).rgb))
    line = ["bake", str(model), "-o", str(tmp_path / "b"), "--time", "0.9", "--steps", "0", "--as", "nerftree"]
    assert run(line) == 0
    baked = to_bytes(rayloom.load(tmp_path / "b").render(cameras[1]).rgb).cpu().numpy().astype(int)
    assert np.abs(baked - one).mean() < 0.4 * np.abs(baked - own).mean()


def test_a_path_without_times_goes_through_the_motion(moving, juggler, tmp_path):
    camera = dataclasses.replace(juggler.cameras[0], time=None)
    rayloom.render(moving, [camera] * 3, tmp_path / "frames")
    assert np.array_equal(Image.open(tmp_path / "frames/00001.png"), to_bytes(moving.at(0.5).render(camera).rgb))


def test_one_moment_is_a_scene_of_its_own(moving, juggler, tmp_path):
    view = juggler.held_out[2]
    moving.at(view.time).save(tmp_path / "a")
    moment, only = rayloom.load(tmp_path / "a"), dataclasses.replace(juggler, views=(view,))
    assert not moment.moves and held_out_psnr(moment, only) == pytest.approx(held_out_psnr(moving, only), abs=0.05)
    with pytest.raises(rayloom.RayloomError, match="photographs would undo"):
        rayloom.bake(moment, capture=juggler)
    with pytest.raises(rayloom.RayloomError, match="take one moment"):
        rayloom.Edit(moving)


def test_the_viewer_has_a_slider(moving):
    stage = Stage(moving.space, moving.history.cameras)
    camera = stage.camera(stage.viewpoint(stage.best_camera()), 96, 64)

    def shows(time):
        wanted = to_bytes(moving.at(time).render(camera).rgb).numpy().astype(int)
        return client.frames[-1].shape == wanted.shape and np.abs((client.frames[-1] - wanted).mean(2)).mean() < 2.5

    served = rayloom.view(moving, port=0, block=False)
    with served, pytest.importorskip("viewer_client").Client(served.url, (96, 64)) as client:
        assert client.sharp_frame().any() and shows(0) and not shows(0.7)
        client.set("Time", 0.7)
        client.wait_for(lambda: shows(0.7))


def test_a_time_must_have_a_meaning(moving, trained, tmp_path):
    for scene, time, cause in ((moving, 1.5, "from 0 to 1"), (moving, np.nan, "from 0 to 1"), (trained, 0, "not move")):
        with pytest.raises(rayloom.RayloomError, match=cause):
            rayloom.render(scene, scene.history.cameras[:1], tmp_path / "frames", time=time)


def test_resuming_ends_where_one_run_would(juggler, tmp_path):
    def stop(status):
        if status.task == "training" and status.done > 0.5:
            signal.raise_signal(signal.SIGINT)

    options = {"method": "nsvf", "steps": 100, "device": "cpu"}
    with pytest.raises(rayloom.Interrupted):
        rayloom.train(juggler, output=tmp_path / "a", progress=stop, **options)
    resumed = rayloom.train(juggler, output=tmp_path / "a", resume=True, **options)
    torch.testing.assert_close(resumed.tensors(), rayloom.train(juggler, **options).tensors(), atol=0, rtol=0)
