"""Methods that learn from another scene: given, or trained first."""

import dataclasses
import json
import signal

import pytest
import torch

import rayloom
from rayloom.cli.main import run

OPTIONS = {"method": "kilonerf", "steps": 240, "settings": {"batch": 2**12}, "device": "cpu"}


@pytest.fixture(scope="module")
def small(still_life):
    return still_life.downscaled(2)


@pytest.fixture(scope="module")
def whole_run(small):
    statuses, finished = [], []
    scene = rayloom.train(
        small, progress=statuses.append, watch=lambda each: finished.append(each.history.finished), **OPTIONS
    )
    return scene, statuses, finished


def test_its_own_teacher_comes_out_of_the_budget(whole_run):
    scene, statuses, finished = whole_run
    steps = {status.task: status.figures["steps"] for status in statuses if status.figures}
    assert steps == {"teacher": 60, "training": 180} and scene.history.steps == 240
    assert finished.index(True) == len(finished) - 1


@pytest.mark.parametrize(("task", "done"), [("teacher", 0.5), ("teacher", 1), ("training", 0.1), ("training", 0.5)])
@pytest.mark.slow
def test_resuming_at_any_stage_ends_where_one_run_would(task, done, whole_run, small, tmp_path):
    def stop(status):
        if status.task == task and status.done >= done:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(rayloom.Interrupted):
        rayloom.train(small, output=tmp_path / "a", progress=stop, **OPTIONS)
    assert not rayloom.load(tmp_path / "a").history.finished
    resumed = rayloom.train(small, output=tmp_path / "a", resume=True, device="cpu")
    assert torch.equal(resumed.field.weights, whole_run[0].field.weights) and resumed.history.steps == 240
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_the_command_takes_any_field_as_a_teacher(baked, still_life, tmp_path, capsys):
    baked("nerftree").save(tmp_path / "teacher")
    line = ["train", str(still_life.source), "--method", "kilonerf", "--teacher", str(tmp_path / "teacher")]
    assert run([*line, "-o", str(tmp_path / "a"), "--steps", "500", "--json", "--plot", str(tmp_path / "a.svg")]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 500 and "samples" in (tmp_path / "a.svg").read_text()
    assert rayloom.evaluate(rayloom.load(tmp_path / "a"), still_life).psnr > 23
    assert run([*line, "-o", str(tmp_path / "teacher"), "--force"]) == 2 and "itself" in capsys.readouterr().err


def test_the_teachers_corrections_carry_over(model, still_life):
    teacher = rayloom.load(model)
    teacher.history.corrections.moves[:, 3] = 1e-3 * torch.arange(48)
    fewer = dataclasses.replace(still_life, views=still_life.views[5:])
    scene = rayloom.train(fewer, method="donerf", teacher=teacher, steps=4)
    assert torch.equal(scene.history.corrections.moves, teacher.history.corrections.moves[5:])


def test_unfit_teachers_are_refused(trained, whole_run, still_life, landscape):
    oracle = rayloom.train(still_life, method="donerf", teacher=trained, steps=2)
    unsplit = dataclasses.replace(still_life, views=tuple(still_life.training))
    for capture, options, cause in (
        (still_life, {"method": "nerf"}, "nerf takes no teacher.*kilonerf, donerf"),
        (still_life, {"teacher": oracle}, "donerf has no field to learn from"),
        (landscape, {}, "trained on other photographs"),
        (unsplit, {"hold_out": 8}, "has seen 6 of the held-out views"),
    ):
        with pytest.raises(rayloom.RayloomError, match=cause):
            rayloom.train(capture, **{"method": "kilonerf", "teacher": trained} | options)
