"""Several processes on this machine, joined by Gloo."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import rayloom
from rayloom.api.models import METHODS
from rayloom.cli.main import run
from rayloom.compute.team import Team
from rayloom.training.photos import Photos


@contextlib.contextmanager
def launched(*lines):
    """One process for each line, with the variables that torchrun sets. Nothing watches over them."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "OMP_NUM_THREADS": 1}
    processes = []
    for rank, line in enumerate(lines):
        own = shared | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": len(lines), "LOCAL_WORLD_SIZE": len(lines)}
        options = {"env": os.environ | {name: str(value) for name, value in own.items()}, "text": True}
        command = [sys.executable, *map(str, line)]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options))
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def results(*lines):
    with launched(*lines) as processes:
        return [(*process.communicate(timeout=600), process.returncode) for process in processes]


def training(capture, model, *options):
    return ["-m", "rayloom", "train", capture.source, "-o", model, "--device", "cpu", *options]


def test_each_process_holds_only_its_share_of_the_pixels(still_life, monkeypatch):
    monkeypatch.setattr(Team, "combine", lambda self, values, how="sum": values)
    whole, part = (Photos(still_life.training, torch.device("cpu"), team=team) for team in (Team(), Team(1, 3)))
    assert 3 * len(part.pixels) == len(whole.pixels) == part.pixel_count and part.held == list(range(1, 48, 3))
    assert torch.equal(part.pictures[7], whole.pictures[7])


def test_two_processes_end_where_one_does(still_life, tmp_path):
    alone = rayloom.train(still_life, steps=400, settings={"log2_entries": 14}, device="cpu")
    changes = [word for name, value in alone.history.settings.items() for word in ("--set", f"{name}={value}")]
    line = training(still_life, tmp_path / "a", "--steps", 400, "--json", *changes)
    (printed, _, status), follower = results(line, line)
    assert status == 0 and json.loads(printed)["steps"] == 400 and follower == ("", "", 0)
    together = rayloom.evaluate(rayloom.load(tmp_path / "a", device="cpu"), still_life).psnr
    assert together == pytest.approx(rayloom.evaluate(alone, still_life).psnr, abs=0.3) and together > 24


@pytest.mark.slow
def test_every_method_keeps_the_processes_copies_alike(still_life, forward_facing, chairs, octopus):
    captures = {"ngp": still_life.source, "nex": forward_facing.source, "mvp": octopus.source}
    captures |= dict.fromkeys(("lfn", "pixelnerf"), chairs.source / "test")
    line = [Path(__file__).with_name("team_member.py"), json.dumps(captures, default=str)]
    (first, errors, status), (second, *_) = results(line, line)
    assert status == 0, errors
    assert first.splitlines() == second.splitlines() and len(first.splitlines()) == len(METHODS)


@pytest.mark.slow
def test_a_death_ends_the_run_and_any_number_of_processes_resumes_it(still_life, tmp_path):
    model, checkpoint = tmp_path / "a", tmp_path / "a.checkpoint"
    line = training(still_life, model, "--seconds", 6, "--set", "log2_entries=14")
    with launched(line, line) as (leader, follower):
        while leader.poll() is None and not (checkpoint.exists() and rayloom.info(checkpoint)["steps"]):
            time.sleep(0.05)
        follower.kill()
        assert "another process has ended" in leader.communicate(timeout=30)[1].splitlines()[-1]
    assert leader.returncode == 2 and not model.exists()
    steps, stored = rayloom.info(checkpoint)["steps"], checkpoint.read_bytes()
    assert rayloom.train(still_life, output=model, resume=True, device="cpu").history.steps > steps
    checkpoint.write_bytes(stored)
    here, elsewhere = (training(still_life, each, "--resume") for each in (model, tmp_path / "another machine/a"))
    assert [status for *_, status in results(here, elsewhere, elsewhere)] == [0, 0, 0]
    assert rayloom.evaluate(rayloom.load(model), still_life).psnr > 20 and list(tmp_path.iterdir()) == [model]


def test_processes_that_differ_are_told_so(still_life, tmp_path):
    lines = (training(still_life, tmp_path / "a", "--steps", steps) for steps in (10, 20))
    assert all("the processes differ" in errors and status == 2 for _, errors, status in results(*lines))


def test_torchrun_shares_out_frames(model, tmp_path):
    line = ["render", str(model), "--orbit", "--frames", "3", "--channels", "rgb,depth", "--device", "cpu", "-o"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    launcher += ["--local-addr", "127.0.0.1", "-m", "rayloom"]
    done = subprocess.run([*launcher, *line, tmp_path / "two", "--json"], capture_output=True, check=True)
    assert json.loads(done.stdout)["frames"] == 3 and run([*line, str(tmp_path / "one")]) == 0
    for name in ("00001.png", "00002.png"):
        assert (tmp_path / "two" / name).read_bytes() == (tmp_path / "one" / name).read_bytes()
    np.testing.assert_array_equal(*(np.load(tmp_path / each / "00001_depth.npy") for each in ("one", "two")))


def test_other_commands_refuse_several_processes(monkeypatch, capsys):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert run(["info"]) == 2 and "Only train and render" in capsys.readouterr().err
