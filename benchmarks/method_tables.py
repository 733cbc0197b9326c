"""The methods beside each other, and the claims of EfficientNeRF's and NSVF's papers."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench import Bench, Row

import rayloom
from rayloom.api.models import FORMS, METHODS
from rayloom.compute import devices
from rayloom.fields.networks import NetworkSettings
from rayloom.synthetic.scenes import write_capture

_TIMED_VIEWS = 5
_APART = ("nex", "lfn", "pixelnerf", "mvp")  # the first refuses most captures, and the others have their own tables
_TIME_NOISE, _PSNR_NOISE = 0.1, 0.2  # between runs that are alike: a share, and dB
_PUBLISHED = {  # in EfficientNeRF's supplement: for each value, the milliseconds of a step and the PSNR
    "initial_density": {0.1: (18, 31.54), 1.0: (21, 31.68), 10.0: (57, 31.75)},
    "pivotal_threshold": {1e-2: (18, 31.27), 1e-4: (21, 31.68), 1e-6: (29, 31.71)},
}
_ABLATION_COLUMNS = ("Setting", "A step", "PSNR", "A step, published", "PSNR, published")
_ZOOMS = (0.25, 0.35, 0.5, 0.7, 1, 1.4, 2, 3)


def capture_at(bench: Bench, path: Path) -> rayloom.Capture:
    return rayloom.load_capture(path).downscaled(bench.options.downscale).holding_out(8)


def some_cameras(capture: rayloom.Capture) -> list[rayloom.Camera]:
    return [view.camera for view in capture.held_out[:: -(-len(capture.held_out) // _TIMED_VIEWS)]]


def milliseconds(scene: rayloom.Scene, cameras: Sequence[rayloom.Camera]) -> float:
    scene.render(cameras[0].downscaled(1 if devices.is_gpu(scene.device) else 2))
    devices.wait(scene.device)
    began = time.perf_counter()
    for camera in cameras:
        scene.render(camera)
    devices.wait(scene.device)
    return 1000 * (time.perf_counter() - began) / len(cameras)


def _never_ending_early(bench: Bench, scene: rayloom.Scene) -> rayloom.Scene:
    scene.save(bench.model)
    copy: Any = rayloom.load(bench.model, device=bench.device)
    copy.sampler.cutoff = 0.0
    return copy


def methods(bench: Bench) -> Iterator[Row]:
    """The methods at equal time"""
    seconds = bench.seconds(120, 10)
    for path in bench.captures:
        capture, points = capture_at(bench, path), {}
        for method in bench.options.method or [each for each in METHODS if each not in _APART]:
            scenes = {f"`{method}`": rayloom.train(capture, method=method, seconds=seconds, device=bench.device)}
            if method in FORMS:
                scenes[f"`{method}`, baked"] = rayloom.bake(scenes[f"`{method}`"], method)
            for name, scene in scenes.items():
                scene.save(bench.model)
                scores, frame = rayloom.evaluate(scene, capture), milliseconds(scene, some_cameras(capture))
                points[name.replace("`", "")] = frame, scores.psnr
                yield {
                    "Capture": path.name,
                    "Method": name,
                    "Budget": f"{seconds:g} s",
                    "PSNR": f"{scores.psnr:.2f}",
                    "SSIM": f"{scores.ssim:.3f}",
                    "Frame": f"{frame:,.{1 if frame < 10 else 0}f} ms",
                    "File": f"{bench.model.stat().st_size / 1e6:.1f} MB",
                }
        plot_methods(points, bench.options.plots / f"methods-{path.name}.png")


def plot_methods(points: dict[str, tuple[float, float]], path: Path) -> None:
    """Each is the milliseconds of a frame, and the PSNR."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(*zip(*points.values(), strict=True))
    for name, point in points.items():
        axes.annotate(name.replace(" ", "\n"), point, (5, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set(xlabel="A frame (ms)", ylabel="PSNR (dB)", xscale="log")
    axes.margins(0.14, 0.05)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def networks(bench: Bench) -> Iterator[Row]:
    """At equal network sizes"""
    capture, seconds = capture_at(bench, bench.captures[0]), bench.seconds(120, 180)

    def row(name: str, scene: rayloom.Scene, spent: float | None = None) -> Row:
        return {
            "Scene": name,
            "Training": f"{spent or scene.history.seconds:.0f} s",
            "PSNR": f"{rayloom.evaluate(scene, capture).psnr:.2f}",
            "Frame": f"{milliseconds(scene, some_cameras(capture)):,.0f} ms",
        }

    def train(method: str, share: float, **settings: float) -> rayloom.Scene:
        return rayloom.train(capture, method=method, seconds=share * seconds, settings=settings, device=bench.device)

    nerf = train("nerf", 1, coarse_samples=64, fine_samples=128)
    sizes = {field.name: nerf.history.settings[field.name] for field in dataclasses.fields(NetworkSettings)}
    yield row("`nerf`, {layers}×{width}".format(**sizes), nerf)
    for share in (1 / 16, 1 / 8):
        yield row("`efficientnerf`", efficient := train("efficientnerf", share, **sizes))
    baked = rayloom.bake(efficient, "nerftree")
    yield row("Its NerfTree, with no capture", baked, efficient.history.seconds)
    del sizes["frequencies"]  # those of an embedding are no measure of detail
    yield row("`nsvf`", nsvf := train("nsvf", 1 / 4, **sizes))
    yield row("The same, never ending a ray early", _never_ending_early(bench, nsvf))


def _trend(values: Sequence[float], noise: float) -> str:
    """Of values that are published to rise."""
    if max(values) - min(values) < noise:
        return "flat"
    return "holds" if all(later > earlier - noise for earlier, later in itertools.combinations(values, 2)) else "fails"


def ablations(bench: Bench) -> Iterator[Row]:
    """EfficientNeRF's ablations"""
    capture, rays = capture_at(bench, bench.captures[0]), 4096 if bench.gpu else 256
    # As in the paper, every run has the same steps of the same rays, so that more samples take more time.
    shared = {"most_rays": rays, "batch": 512 * rays, "fine_samples": 5, "most_fine_samples": 640}
    for name, published in _PUBLISHED.items():
        results = []
        for value, (step, psnr) in published.items():
            settings = shared | {"initial_density": 1, "pivotal_threshold": 1e-4, name: value}
            scene = rayloom.train(capture, method="efficientnerf", steps=3000, settings=settings, device=bench.device)
            results.append((1000 * scene.history.seconds / scene.history.steps, rayloom.evaluate(scene, capture).psnr))
            cells = f"`{name}={value:g}`", f"{results[-1][0]:.2f} ms", f"{results[-1][1]:.2f}", f"{step} ms", f"{psnr}"
            yield dict(zip(_ABLATION_COLUMNS, cells, strict=True))
        times, scores = zip(*results, strict=True)
        slower, better = _trend(times, _TIME_NOISE * times[0]), _trend(scores, _PSNR_NOISE)
        yield dict(zip(_ABLATION_COLUMNS, ("The trend", slower, better, "rises", "rises"), strict=True))


def foreground(bench: Bench) -> Iterator[Row]:
    """NSVF's frame against the share of foreground"""
    from matplotlib.figure import Figure

    capture = capture_at(bench, bench.captures[0])
    scene = rayloom.train(capture, method="nsvf", seconds=bench.seconds(30, 15), device=bench.device)
    scenes, points = {"Early termination": scene, "None": _never_ending_early(bench, scene)}, []
    for zoom in _ZOOMS:
        cameras = [dataclasses.replace(each, fx=zoom * each.fx, fy=zoom * each.fy) for each in some_cameras(capture)]
        share = statistics.fmean(float((scene.render(camera).opacity > 0.5).float().mean()) for camera in cameras)
        times = {name: milliseconds(each, cameras) for name, each in scenes.items()}
        points.append((100 * share, *times.values()))
        yield {"Zoom": f"{zoom:g}", "Foreground": f"{share:.0%}"} | {name: f"{ms:.1f} ms" for name, ms in times.items()}
    figure, (shares, early, whole) = Figure(figsize=(6, 3.2), layout="constrained"), zip(*points, strict=True)
    axes = figure.subplots()
    axes.plot(shares, whole, "o-", label="Without early termination")
    axes.plot(shares, early, "o-", label="With it")
    axes.set(xlabel="Foreground (% of the pixels)", ylabel="A frame (ms)", xlim=(0, 100), ylim=(0, None))
    axes.legend()
    bench.options.plots.mkdir(parents=True, exist_ok=True)
    figure.savefig(bench.options.plots / "foreground.png", dpi=100)


def motion(bench: Bench) -> Iterator[Row]:
    """A generated scene that moves"""
    capture = write_capture("juggler", bench.scratch / "juggler", size=200, views=200, test_views=20).source
    for name, options in (("`nsvf`", ("--method", "nsvf")), ("`ngp`, which ignores time", ())):
        trained = bench.train(capture, "--seconds", bench.seconds(60, 15), *options)
        scores = bench.command("eval", bench.model, capture)
        yield {"Method": name, "Budget": f"{trained['seconds']:.0f} s", "PSNR": f"{scores['psnr']:.2f}"}
