"""Several processes beside one, and training that is killed."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import Bench, Row
from method_tables import capture_at

import rayloom
from rayloom.scene import model_file

_STEPS, _KILLS = 2000, 20
_TORCHRUN = sys.executable, "-m", "torch.distributed.run"
_ADDRESS = "10.213.0.{}"  # exists only within the namespaces


@contextmanager
def _two_hosts() -> Iterator[list[list[str]]]:
    """What runs a command in each of two network namespaces, which a virtual cable joins."""
    names = [f"rayloom{os.getpid()}-{number}" for number in range(2)]
    lines = [f"netns add {name}" for name in names]
    lines.append(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
    for number, name in enumerate(names, 1):
        lines.append(f"-n {name} address add {_ADDRESS.format(number)}/24 dev cable")
        lines += [f"-n {name} link set {link} up" for link in ("cable", "lo")]
    try:
        for line in lines:
            subprocess.run(["ip", *line.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def team(bench: Bench) -> Iterator[Row]:
    """Two processes beside one, at the same total batch"""
    path, size = bench.captures[0], bench.options.downscale
    capture = capture_at(bench, path)
    alone = rayloom.train(capture, steps=_STEPS, device=bench.device)
    line = ["-m", "rayloom", "train", path, "-o", bench.model, "--force", "--hold-out", 8, "--downscale", size]
    line += ["--steps", _STEPS, "--device", bench.device]
    line += [word for name, value in alone.history.settings.items() for word in ("--set", f"{name}={value}")]

    def row(name: str, scene: rayloom.Scene, sent: str = "") -> Row:
        step, score = 1000 * scene.history.seconds / _STEPS, rayloom.evaluate(scene, capture).psnr
        return {"Processes": name, "PSNR": f"{score:.2f}", "A step": f"{step:.1f} ms", "Each sends in a step": sent}

    def trained(*launchers: list[object], **environment: str) -> rayloom.Scene:
        options = {"env": os.environ | environment, "stdout": subprocess.DEVNULL}
        processes = [subprocess.Popen([*map(str, each + line)], **options) for each in launchers]
        if any([process.wait() for process in processes]):
            sys.exit("torchrun failed")
        return rayloom.load(bench.model, device=bench.device)

    yield row("One", alone)
    yield row("Two, on one machine", trained([*_TORCHRUN, "--standalone", "--nproc-per-node", 2]))
    if os.geteuid() == 0 and shutil.which("ip"):
        with _two_hosts() as hosts:
            options = "--nnodes", 2, "--master-addr", _ADDRESS.format(1), "--node-rank"
            launchers = ([*host, *_TORCHRUN, *options, rank] for rank, host in enumerate(hosts))
            scene = trained(*launchers, GLOO_SOCKET_IFNAME="cable", OMP_NUM_THREADS="1")
            (link,) = json.loads(subprocess.check_output([*hosts[0], "ip", "-s", "-j", "link", "show", "cable"]))
        yield row("Two, in network namespaces", scene, f"{link['stats64']['tx']['bytes'] / _STEPS / 1e6:.1f} MB")


def _steps_in(path: Path) -> int:
    """It raises for a file that is not whole."""
    return model_file.read(path).description["steps"] if path.exists() else 0


def kills(bench: Bench) -> Iterator[Row]:
    """Training that is killed at random moments"""
    path, steps, chance = bench.captures[0], 15 * _STEPS, random.Random(0)
    checkpoint, stored, in_a_write = bench.model.with_name(f"{bench.model.name}.checkpoint"), [0], 0
    line = [sys.executable, "-m", "rayloom", "train", path, "-o", bench.model, "--hold-out", 8, "--resume"]
    line += ["--steps", steps, "--downscale", bench.options.downscale, "--device", bench.device]
    for kill in range(_KILLS):
        before, late = set(bench.scratch.glob(".*.partial")), time.monotonic() + chance.uniform(1, 22)
        with subprocess.Popen([*map(str, line)], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
            time.sleep(late - time.monotonic())
            while kill % 2 and process.poll() is None and set(bench.scratch.glob(".*.partial")) <= before:
                time.sleep(0.001)  # every second kill waits for the next write
            process.kill()
        in_a_write += not set(bench.scratch.glob(".*.partial")) <= before
        stored.append(max(_steps_in(checkpoint), _steps_in(bench.model)))
    subprocess.run([*map(str, line)], check=True, capture_output=True)
    whole = rayloom.train(capture_at(bench, path), steps=steps, device=bench.device).tensors()
    resumed = rayloom.load(bench.model, device=bench.device).tensors()
    yield {
        "Kills": f"{_KILLS}",
        "During a write": f"{in_a_write}",
        "Stored steps, after the last": f"{stored[-1]:,} of {steps:,}",
        "They never fell": f"{stored == sorted(stored)}",
        "Ends as one run, bit for bit": f"{all(each.equal(resumed[name]) for name, each in whole.items())}",
    }
