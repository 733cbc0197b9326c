"""Quality against time, and how steady and quick to start the engine is."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from bench import Bench, Row

import rayloom
from rayloom.synthetic.scenes import write_capture


def quality(bench: Bench) -> Iterator[Row]:
    """Quality against time"""
    for capture in bench.captures:
        bench.train(capture, "--steps", 1)  # compiles
        for seconds in bench.options.seconds or ((1.25, 3.75, 15) if bench.gpu else (5, 15, 30, 60)):
            trained, scores = bench.train(capture, "--seconds", seconds), bench.command("eval", bench.model, capture)
            yield {
                "Capture": capture.name,
                "Budget": f"{seconds:g} s",
                "PSNR": f"{scores['psnr']:.2f}",
                "SSIM": f"{scores['ssim']:.3f}",
                "Depth error": _depth_error(bench, capture),
                "Frame": f"{frame_milliseconds(bench, bench.model, capture):.{2 if bench.gpu else 0}f} ms",
                "Beyond the budget": f"{trained['wall'] - seconds:.1f} s",
                "Peak memory": f"{max(trained['gigabytes'], scores['gigabytes']):.2f} GB",
            }


def _depth_error(bench: Bench, capture: Path) -> str:
    """The median over the held-out pixels that the sensor measured; where nothing is rendered, all of it is error."""
    views = [view for view in rayloom.load_capture(capture).holding_out(8).held_out if view.has_depth]
    scene = rayloom.load(bench.model, device=bench.device)
    ratios = [scene.render(view.camera).depth.nan_to_num(0).cpu().numpy() / view.read_depth() for view in views]
    return f"{np.nanmedian(np.abs(np.concatenate(ratios, None) - 1)):.2%}" if views else ""


def frame_milliseconds(bench: Bench, model: Path, capture: Path) -> float:
    cameras = [view.camera for view in rayloom.load_capture(capture).holding_out(8).held_out]
    scene = rayloom.load(model, device=bench.device)
    return rayloom.render(scene, cameras, bench.scratch / "frames", force=True).ms_per_frame


def seeds(bench: Bench) -> Iterator[Row]:
    """Ten seeds on a thin wire"""
    capture = write_capture("wire", bench.scratch / "wire", size=400, views=60, test_views=8)
    truth = np.stack([view.read() for view in capture.held_out]).astype(int)
    wire = (truth[..., 3] > 127) & (truth[..., 0] > 2 * truth[..., 1:3].max(-1))
    scores, found = [], []
    for seed in range(10):
        scene = rayloom.train(capture, seed=seed, device=bench.device)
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


def startup(bench: Bench) -> Iterator[Row]:
    """Start-up"""
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "rayloom", "--help"], capture_output=True, check=True)
    yield {"Command": "`--help`", "Time": f"{time.perf_counter() - began:.2f} s"}
    demo = bench.command("demo", "-o", bench.scratch / "demo", RAYLOOM_CACHE=str(bench.scratch / "empty"))
    yield {"Command": f"`demo`, with an empty cache ({demo['psnr']:.1f} dB)", "Time": f"{demo['wall']:.0f} s"}


def contention(bench: Bench) -> Iterator[Row]:
    """Beside a program that keeps one core busy"""
    capture = bench.captures[0]
    alone = bench.train(capture, "--steps", 2000)["seconds"]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            beside = bench.train(capture, "--steps", 2000)["seconds"]
        finally:
            other.kill()
    yield {
        "2,000 steps alone": f"{alone:.1f} s",
        "Beside it": f"{beside:.1f} s",
        "Speed kept": f"{alone / beside:.0%}",
    }
