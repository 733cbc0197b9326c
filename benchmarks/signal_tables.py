"""Images, distance fields and volumes: the methods, the hash's sizes, a gigapixel, and the radiance cache."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from bench import Bench, Row
from PIL import Image

import rayloom
from rayloom.api.signals import SIGNAL_METHODS, find_signal_method, find_source
from rayloom.compute import devices, threads
from rayloom.geometry.rays import camera_rays
from rayloom.scene import metrics
from rayloom.scene.protocols import Pixels
from rayloom.signals.cloud_source import VolumeSettings, VolumeSource
from rayloom.synthetic.signals import cloud, land_map

_TABLE_SIZES, _BUDGETS = (10, 12, 14, 16, 18), (0.5, 1, 2, 4)
_FEATURES, _LEVELS, _LOG2_PARAMETERS, _STEPS = (1, 2, 4, 8), (2, 4, 8, 16), 19, 1000
_GIGAPIXEL_SIDE, _BASELINE_ROWS = 32768, 1024
_FRAME_SIDE, _CONVERGED_PATHS = 200, 4096


def _cloud(bench: Bench) -> Path:
    np.save(path := bench.scratch / "cloud.npy", cloud(128))
    return path


def _signals(bench: Bench) -> list[Path]:
    if not bench.options.signal:
        import trimesh

        Image.fromarray(land_map(2048, 2048)).save(bench.scratch / "map.png")
        ring = trimesh.creation.torus(1, 0.25, 400, 200)
        ring.vertices += 0.03 * np.sin(25 * ring.vertices).prod(1, keepdims=True) * ring.vertex_normals
        ring.export(bench.scratch / "ring.ply")
    return [*(bench.options.signal or (bench.scratch / "map.png", bench.scratch / "ring.ply")), _cloud(bench)]


def _quality(result: dict[str, Any]) -> str:
    return f"IoU {result['iou']:.4f}" if "iou" in result else f"{result['psnr']:.2f} dB"


def _error(scene: Any) -> float:
    return 1 - scene.score["iou"] if "iou" in scene.score else 10 ** (-scene.score["psnr"] / 10)


def signals(bench: Bench) -> Iterator[Row]:
    """Each method on each signal, at equal time"""
    for path in _signals(bench):
        for method in bench.options.method or SIGNAL_METHODS:
            if find_source(path).kind in find_signal_method(method).paper:
                fit = partial(bench.command, "fit", path, "-o", bench.model, "--force", "--method", method, "--seconds")
                result = fit(bench.seconds(30, 15))
                cameras = [] if find_source(path).kind == "image" else ["--orbit", "--frames", 3]
                frames = bench.command("render", bench.model, "-o", bench.scratch / "frames", "--force", *cameras)
                yield {
                    "Signal": path.name,
                    "Method": f"`{method}`",
                    "Parameters": f"{result['parameters']:,}",
                    "Time": f"{result['seconds']:.1f} s",
                    "Quality": _quality(result),
                    "Frame": f"{frames['ms_per_frame']:,.0f} ms",
                }


def hash_sizes(bench: Bench) -> Iterator[Row]:
    """Error against time, for table sizes T, and for features F and levels L"""
    from matplotlib.figure import Figure

    paths = _signals(bench)
    figure = Figure(figsize=(4.2 * len(paths), 7), layout="constrained")
    for path, (upper, lower) in zip(paths, figure.subplots(2, len(paths), squeeze=False).T, strict=True):
        fit, row = partial(rayloom.fit, path, device=bench.device), {"Signal": path.name}
        usual = fit(seconds=_BUDGETS[-1]).history.settings
        same = {name: usual[name] for name in ("coarsest", "finest", "batch")}
        for log2 in _TABLE_SIZES:
            runs = [fit(seconds=seconds, settings=same | {"log2_entries": log2}) for seconds in _BUDGETS]
            upper.loglog([run.history.seconds for run in runs], list(map(_error, runs)), ".-", label=f"T = 2^{log2}")
            row[f"T = 2^{log2}"] = _quality(runs[-1].score)
        for features in _FEATURES:  # as in the paper, F T L stays the same
            sizes = ({"levels": n, "log2_entries": _LOG2_PARAMETERS - int(math.log2(features * n))} for n in _LEVELS)
            runs = [fit(steps=_STEPS, settings=same | size | {"features": features}) for size in sizes]
            points = [(run.history.seconds, _error(run)) for run in runs]
            lower.semilogy(*zip(*points, strict=True), ".-", label=f"F = {features}")
            for levels, point in zip(_LEVELS, points, strict=True):
                lower.annotate(str(levels), point, xytext=(3, 3), textcoords="offset points", fontsize=7)
        error = "1 - IoU" if "iou" in runs[0].score else "Mean squared error"
        upper.set(title=path.name, xlabel="Budget (s)", ylabel=error)
        upper.set_xticks(_BUDGETS, map(str, _BUDGETS))
        upper.set_xticks([], minor=True)
        lower.set(xlabel=f"Time of {_STEPS} steps (s); the numbers are L", ylabel=error)
        for axes in (upper, lower):
            axes.legend(fontsize=8)
        yield row
    bench.options.plots.mkdir(parents=True, exist_ok=True)
    figure.savefig(bench.options.plots / "hash-sizes.png", dpi=80)


def _bilinear_psnr(pixels: np.ndarray, parameters: int) -> float:
    """Reduced with Lanczos' filter and enlarged again, a strip at a time."""
    scale, squares = (parameters / pixels.size) ** 0.5, 0.0
    for strip in np.split(pixels, range(_BASELINE_ROWS, len(pixels), _BASELINE_ROWS)):
        image = Image.fromarray(strip)
        small = image.resize([math.ceil(side * scale) for side in image.size], Image.Resampling.LANCZOS)
        errors = np.subtract(small.resize(image.size, Image.Resampling.BILINEAR), strip, dtype=np.float32)
        squares += float(np.square(errors, out=errors).sum(dtype=np.float64))
    return metrics.psnr_of(squares / pixels.size / 255**2)


def gigapixel(bench: Bench) -> Iterator[Row]:
    """A generated map, beside a bilinear image of as many parameters"""
    side = round(_GIGAPIXEL_SIDE / bench.options.downscale)
    Image.fromarray(land_map(side, side)).save(path := bench.scratch / "map.tif")
    result = bench.command("fit", path, "-o", bench.model, "--force", "--seconds", bench.seconds(60, 60))
    path.unlink()
    yield {
        "Size": f"{side:,}²",
        "Budget": f"{result['seconds']:.0f} s",
        "Parameters": f"{result['parameters']:,}",
        "PSNR": f"{result['psnr']:.2f}",
        "Bilinear": f"{_bilinear_psnr(land_map(side, side), result['parameters']):.2f}",
        "Beyond the budget": f"{result['wall'] - result['seconds']:.0f} s",
        "Peak memory": f"{result['gigabytes']:.2f} GB",
    }


def radiance_cache(bench: Bench) -> Iterator[Row]:
    """The cached cloud and path tracing, against a converged reference"""
    scene = rayloom.fit(path := _cloud(bench), seconds=bench.seconds(10, 5), device=bench.device)
    source = VolumeSource(path, bench.device)
    source.prepare(VolumeSettings(), 0)
    rays = camera_rays(scene.history.cameras[2].resized(_FRAME_SIDE, _FRAME_SIDE), bench.device, scene.space)

    def timed(trace: Callable[[], Pixels], repeats: int) -> tuple[torch.Tensor, float]:
        with threads.exclusive():
            pixels, began = trace(), time.perf_counter()
            for _ in range(repeats):
                trace()
            devices.wait(bench.device)
        picture = metrics.to_bytes(pixels.colour + pixels.transmittance[:, None])[None]
        return picture, 1000 * (time.perf_counter() - began) / max(repeats, 1)

    converged = timed(partial(source.path_traced, rays, _CONVERGED_PATHS, 1), 0)[0]
    renderers = {f"The cache, after {scene.history.seconds:.0f} s": partial(scene.trace, rays)}
    renderers |= {f"Path tracing, {n} for each pixel": partial(source.path_traced, rays, n) for n in (1, 4, 16, 256)}
    for name, trace in renderers.items():
        picture, milliseconds = timed(trace, 3)
        yield {"Renderer": name, "Frame": f"{milliseconds:,.1f} ms", "PSNR": f"{metrics.psnr(picture, converged):.2f}"}
