import dataclasses
import json
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch

import rayloom
from rayloom.files import replacing
from rayloom.methods import ngp
from rayloom.training import loop
from rayloom.training.checkpoint import checkpoint_path
from rayloom.training.stages import Stage


def at(share, action):
    """A progress function that acts once, when that share of training is done."""
    pending = [action]
    return lambda status: pending.pop()() if pending and status.task == "training" and status.done >= share else None


def interrupt(capture, output, share=0.6, **options):
    with pytest.raises(rayloom.Interrupted) as stopped:
        rayloom.train(capture, output=output, progress=at(share, lambda: signal.raise_signal(signal.SIGINT)), **options)
    return stopped.value.scene


def command(capture, output, *options):
    return [sys.executable, "-m", "rayloom", "train", str(capture.source), "-o", str(output), "--json", *options]


@pytest.mark.parametrize("share", [0.1, 0.6])
@pytest.mark.slow
def test_ctrl_c_saves_a_model_and_resuming_ends_where_one_run_would(still_life, trained, tmp_path, share):
    output, steps = tmp_path / "a.rayloom", trained.history.steps
    stopped = interrupt(still_life, output, share, steps=steps, device="cpu")
    assert rayloom.load(output).history.steps == stopped.history.steps < steps
    assert rayloom.evaluate(rayloom.load(output), still_life).psnr > 18
    resumed = rayloom.train(still_life, output=output, resume=True, device="cpu")
    assert resumed.history.steps == steps and torch.equal(resumed.field.table, trained.field.table)
    assert [path.name for path in tmp_path.iterdir()] == ["a.rayloom"]


def test_resuming_keeps_the_first_budget_size_and_views(still_life, tmp_path, caplog):
    output = tmp_path / "a.rayloom"
    fewer = dataclasses.replace(still_life, views=still_life.views[3:]).downscaled(2)
    interrupt(fewer, output, steps=100)
    history = rayloom.train(still_life, output=output, resume=True, steps=5000).history
    assert (history.steps, len(history.cameras), history.cameras[0].width) == (100, 45, 48)
    assert "100 steps" in caplog.text


def test_resuming_on_other_photographs_is_refused(still_life, wire, tmp_path):
    output = tmp_path / "a.rayloom"
    interrupt(still_life, output, steps=100)
    first, second, *others = still_life.views
    retaken = dataclasses.replace(still_life, views=(dataclasses.replace(first, image=second.image), second, *others))
    for capture in (wire, retaken):
        with pytest.raises(rayloom.RayloomError, match="other photographs"):
            rayloom.train(capture, output=output, resume=True)


def test_unfinished_training_is_not_overwritten_by_accident(still_life, tmp_path):
    output = tmp_path / "a.rayloom"
    interrupt(still_life, output, steps=100)
    output.unlink()
    with pytest.raises(rayloom.RayloomError, match="--resume"):
        rayloom.train(still_life, output=output)
    assert rayloom.train(still_life, output=output, steps=20, force=True).history.steps == 20


def test_an_unfinished_model_without_its_checkpoint_is_not_called_finished(still_life, tmp_path):
    interrupt(still_life, tmp_path / "a", steps=100)
    checkpoint_path(tmp_path / "a").unlink()
    with pytest.raises(rayloom.RayloomError, match="checkpoint is gone"):
        rayloom.train(still_life, output=tmp_path / "a", resume=True)


def test_resuming_a_finished_model_leaves_it_alone(still_life, wire, model):
    with pytest.raises(rayloom.RayloomError, match="other photographs"):
        rayloom.train(wire, output=model, resume=True)
    before = model.read_bytes()
    rayloom.train(still_life, output=model, resume=True, steps=3)
    assert model.read_bytes() == before


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, *(pytest.param(each, marks=pytest.mark.slow) for each in (signal.SIGINT, signal.SIGTERM))]
)
def test_a_stopped_command_resumes_with_the_same_schedule(still_life, trained, tmp_path, how):
    output, steps = tmp_path / "a.rayloom", trained.history.steps
    with subprocess.Popen(command(still_life, output, "--steps", str(steps), "--device", "cpu")) as process:
        while not checkpoint_path(output).exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(how)
    assert (process.returncode, output.exists()) == ((-9, False) if how == signal.SIGKILL else (130, True))
    done = subprocess.run(command(still_life, output, "--resume", "--device", "cpu"), capture_output=True, check=True)
    assert json.loads(done.stdout)["steps"] == steps
    assert torch.equal(rayloom.load(output, device="cpu").field.table, trained.field.table)


def test_a_crash_loses_only_the_steps_since_the_last_checkpoint(still_life, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SHARE", 1e9)
    output, reports = tmp_path / "a.rayloom", []
    with pytest.raises(ZeroDivisionError):
        rayloom.train(still_life, output=output, steps=200, progress=at(0.5, lambda: 1 / 0))
    rayloom.train(still_life, output=output, resume=True, progress=reports.append)
    assert next(status.done for status in reports if status.task == "training") >= 0.5


def test_what_a_killed_write_left_is_removed_in_the_end(still_life, tmp_path):
    writes = [replacing(tmp_path / name) for name in ("a.checkpoint", "another")]
    ours, other = (write.__enter__() for write in writes)
    for temporary in (ours, other):
        temporary.touch()
    rayloom.train(still_life, steps=2, output=tmp_path / "a")
    assert set(tmp_path.iterdir()) == {tmp_path / "a", other}


def test_a_full_disk_leaves_the_old_file_whole(still_life, model, tmp_path):
    output = tmp_path / "a.rayloom"
    output.write_bytes(model.read_bytes())

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    arguments = command(still_life, output, "--steps", "20", "--force")
    done = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=fill_disk)
    assert (
        done.returncode == 2 and "cannot be written" in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr
    )
    assert output.read_bytes() == model.read_bytes() and list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize(("rate", "steps"), [(5, 600), (1000, 600), (1000, 100)])
def test_a_wild_rate_diverges_and_is_not_saved(still_life, tmp_path, rate, steps):
    with pytest.raises(rayloom.DivergedError, match="not saved"):
        rayloom.train(still_life, output=tmp_path / "a.rayloom", steps=steps, settings={"rate": rate})
    assert not list(tmp_path.iterdir())


def with_stages(monkeypatch, stages):
    monkeypatch.setattr(ngp, "METHOD", ngp.METHOD._replace(stages=stages))


@pytest.mark.parametrize("tensor", ["table", "weights"])
def test_a_nan_is_noticed_and_the_old_model_kept(still_life, model, tmp_path, monkeypatch, tensor):
    output, scenes, stages = tmp_path / "a.rayloom", [], ngp.METHOD.stages
    output.write_bytes(model.read_bytes())
    with_stages(monkeypatch, lambda scene, job: scenes.append(scene) or stages(scene, job))
    spoil = at(0.5, lambda: scenes[0].tensors()[tensor][:64].fill_(torch.nan))
    with pytest.raises(rayloom.DivergedError):
        rayloom.train(still_life, output=output, steps=100, force=True, progress=spoil)
    assert output.read_bytes() == model.read_bytes()


class Descent:
    """A trainer that uses autograd, to show that the loop cannot tell."""

    burst, recordable, figures = 4, False, dict[str, float]()

    def __init__(self, value, target, plans):
        self.value, self.target, self.plans = value, target, plans
        self.parameters = [rayloom.training.optimiser.Parameter(value, torch.zeros_like(value))]

    def plan(self, progress, steps):
        self.plans.append((self.target, progress, steps))
        return 0.1 * (1.01 - progress)

    def step(self):
        value = self.value.detach().requires_grad_()
        self.parameters[0].gradient.add_(torch.autograd.grad((value - self.target).square().sum(), value)[0])

    def review(self):
        return (self.value - self.target).square().mean().item()

    def after_update(self):
        pass

    def state(self):
        return {}

    def restore(self, state):
        pass


def test_stages_share_the_budget_and_resume_where_they_were(still_life, tmp_path, monkeypatch):
    plans, output = [], tmp_path / "a.rayloom"

    def stages(scene, job):
        return [
            Stage(share, lambda to=to: Descent(scene.field.weights, to, plans)) for share, to in ((1, 1.0), (3, -1.0))
        ]

    with_stages(monkeypatch, stages)
    interrupt(still_life, output, steps=200)
    scene = rayloom.train(still_life, output=output, resume=True)
    assert all((target == 1) == (steps < 50) for target, _, steps in plans)
    assert (-1.0, 0.0, 50) in plans and [steps for *_, steps in plans] == sorted({steps for *_, steps in plans})
    assert (scene.field.weights + 1).abs().max() < 0.05
