"""Runs Rayloom's commands, each in a process of its own, and measures them."""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from rayloom.compute import devices
from rayloom.synthetic.scenes import write_capture

Row = dict[str, str]

# Runs a command, and adds its own peak memory to the JSON that it prints.
_MEASURED = """
import json, re, sys
from rayloom.cli.main import run
status = run(sys.argv[1:])
import torch
if torch.cuda.is_initialized():
    used = torch.cuda.max_memory_reserved()
else:  # unlike getrusage's, this peak is not inherited from the parent
    used = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps({"gigabytes": used / 1e9}))
sys.exit(status)
"""


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.model = options, scratch, scratch / "model.rayloom"
        self.device = devices.choose(options.device)
        self.gpu = devices.is_gpu(self.device)

    def command(self, *arguments: object, **environment: str) -> dict[str, Any]:
        device = [] if arguments[0] == "poses" else ["--device", str(self.device)]
        began, line = time.perf_counter(), [*map(str, arguments), "--json", *device]
        done = subprocess.run(
            [sys.executable, "-c", _MEASURED, *line], capture_output=True, text=True, env=os.environ | environment
        )
        if done.returncode:
            sys.exit(done.stderr)
        result, memory = map(json.loads, done.stdout.splitlines())
        return result | memory | {"wall": time.perf_counter() - began}

    def seconds(self, on_cpu: float, on_gpu: float) -> float:
        return self.options.seconds[0] if self.options.seconds else on_gpu if self.gpu else on_cpu

    def train(self, capture: Path, *options: object) -> dict[str, Any]:
        return self.command("train", capture, "-o", self.model, "--force", "--hold-out", 8, *options)

    @cached_property
    def captures(self) -> list[Path]:
        for name, size in () if self.options.capture else (("still-life", 400), ("landscape", 200)):
            write_capture(name, self.scratch / name, size=size, views=100, test_views=8)
        return self.options.capture or [self.scratch / "still-life", self.scratch / "landscape"]
