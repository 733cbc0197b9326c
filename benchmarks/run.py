"""Prints the tables of docs/benchmarks.md. Every figure comes from the command line, with default settings.

Usage: python benchmarks/run.py [TABLE ...] [--capture FOLDER]... [--seconds S]... [--device NAME]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import rayloom
from rayloom.compute import devices
from rayloom.synthetic.scenes import write_capture

Row = dict[str, str]

# Runs a command, and adds its own peak memory to the JSON that it prints.
_MEASURED = """
import json, resource, sys
from rayloom.cli.main import run
status = run(sys.argv[1:])
import torch
used = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 1024 * resource.getrusage(0).ru_maxrss
print(json.dumps({"gigabytes": used / 1e9}))
sys.exit(status)
"""


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.model = options, scratch, scratch / "model.rayloom"
        self.device = devices.choose(options.device)
        self.gpu = devices.is_gpu(self.device)

    def command(self, *arguments: object, **environment: str) -> dict[str, Any]:
        began, line = time.perf_counter(), [*map(str, arguments), "--json", "--device", str(self.device)]
        done = subprocess.run(
            [sys.executable, "-c", _MEASURED, *line], capture_output=True, text=True, env=os.environ | environment
        )
        if done.returncode:
            sys.exit(done.stderr)
        result, memory = map(json.loads, done.stdout.splitlines())
        return result | memory | {"wall": time.perf_counter() - began}

    def train(self, capture: Path, *options: object) -> dict[str, Any]:
        return self.command("train", capture, "-o", self.model, "--force", "--hold-out", 8, *options)

    @cached_property
    def captures(self) -> list[Path]:
        for name, size in () if self.options.capture else (("still-life", 400), ("landscape", 200)):
            write_capture(name, self.scratch / name, size=size, views=100, test_views=8)
        return self.options.capture or [self.scratch / "still-life", self.scratch / "landscape"]

    def quality(self) -> Iterator[Row]:
        """Quality against time"""
        for capture in self.captures:
            self.train(capture, "--steps", 1)  # compiles
            for seconds in self.options.seconds or ((1.25, 3.75, 15) if self.gpu else (5, 15, 30, 60)):
                trained, scores = self.train(capture, "--seconds", seconds), self.command("eval", self.model, capture)
                yield {
                    "Capture": capture.name,
                    "Budget": f"{seconds:g} s",
                    "PSNR": f"{scores['psnr']:.2f}",
                    "SSIM": f"{scores['ssim']:.3f}",
                    "Frame": f"{self._frame_milliseconds(capture):.3g} ms",
                    "Beyond the budget": f"{trained['wall'] - seconds:.1f} s",
                    "Peak memory": f"{max(trained['gigabytes'], scores['gigabytes']):.2f} GB",
                }

    def _frame_milliseconds(self, capture: Path) -> float:
        cameras = [view.camera for view in rayloom.load_capture(capture).holding_out(8).held_out]
        scene = rayloom.load(self.model, device=self.device)
        return rayloom.render(scene, cameras, self.scratch / "frames", force=True).ms_per_frame

    def seeds(self) -> Iterator[Row]:
        """Ten seeds on a thin wire"""
        capture = write_capture("wire", self.scratch / "wire", size=400, views=60, test_views=8)
        truth = np.stack([view.read() for view in capture.held_out]).astype(int)
        wire = (truth[..., 3] > 127) & (truth[..., 0] > 2 * truth[..., 1:3].max(-1))
        scores, found = [], []
        for seed in range(10):
            scene = rayloom.train(capture, seed=seed, device=self.device)
            scores.append(rayloom.evaluate(scene, capture).psnr)
            rgb = np.stack([scene.render(view.camera).rgb.cpu().numpy() for view in capture.held_out])
            found.append((rgb[..., 0] > rgb[..., 1:].max(-1) + 0.2)[wire].mean())
        yield {
            "Budget": f"{scene.history.seconds:.0f} s",
            "Empty pixels": f"{(truth[..., 3] == 0).mean():.1%}",
            "Lowest PSNR": f"{min(scores):.2f}",
            "Highest PSNR": f"{max(scores):.2f}",
            "Wire pixels found, at worst": f"{min(found):.1%}",
        }

    def startup(self) -> Iterator[Row]:
        """Start-up"""
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "rayloom", "--help"], capture_output=True, check=True)
        yield {"Command": "`--help`", "Time": f"{time.perf_counter() - began:.2f} s"}
        demo = self.command("demo", "-o", self.scratch / "demo", RAYLOOM_CACHE=str(self.scratch / "empty"))
        yield {"Command": f"`demo`, with an empty cache ({demo['psnr']:.1f} dB)", "Time": f"{demo['wall']:.0f} s"}

    def contention(self) -> Iterator[Row]:
        """Beside a program that keeps one core busy"""
        capture = self.captures[0]
        alone = self.train(capture, "--steps", 2000)["seconds"]
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                beside = self.train(capture, "--steps", 2000)["seconds"]
            finally:
                other.kill()
        yield {
            "2,000 steps alone": f"{alone:.1f} s",
            "Beside it": f"{beside:.1f} s",
            "Speed kept": f"{alone / beside:.0%}",
        }


TABLES = {table.__name__: table for table in (Bench.quality, Bench.seeds, Bench.startup, Bench.contention)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints Rayloom's benchmark tables.")
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--capture", type=Path, action="append", help="generated scenes by default")
    parser.add_argument("--seconds", type=float, action="append", help="budgets for the quality table")
    parser.add_argument("--device")
    options = parser.parse_args()
    if unknown := set(options.tables) - TABLES.keys():
        parser.error(f"there is no table {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        print(devices.describe(bench.device))
        for table in (TABLES[name] for name in options.tables or TABLES):
            print(f"\n## {table.__doc__}\n")
            for index, row in enumerate(table(bench)):
                if index == 0:
                    print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
                print("| " + " | ".join(row.values()) + " |", flush=True)


if __name__ == "__main__":
    main()
