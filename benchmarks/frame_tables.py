"""The methods that exist for their frames, beside NeRF."""

from collections.abc import Iterator
from typing import Any

import torch
from bench import Bench, Row
from method_tables import capture_at, milliseconds, some_cameras

import rayloom

_SLOW_SHARE = {"cpu": 8, "cuda": 1}  # along each side, of the rays that a large network is timed on


def frames(bench: Bench) -> Iterator[Row]:
    """Frames at the papers' sizes"""
    path, seconds = bench.captures[0], bench.seconds(30, 60)
    capture, cameras = capture_at(bench, path), some_cameras(rayloom.load_capture(path).holding_out(8))
    teacher = rayloom.train(capture, seconds=seconds / 2, device=bench.device)

    def sized(method: str, **options: Any) -> rayloom.Scene:
        """A frame of these costs the same whatever the weights are, so two steps will do."""
        settings = {"batch": 2**12} | options.pop("settings", {})
        return rayloom.train(
            capture, method=method, preset="paper", settings=settings, device=bench.device, steps=2, **options
        )

    def on_some_rays(scene: rayloom.Scene) -> float:
        fewer = [camera.downscaled(_SLOW_SHARE[bench.device.type]) for camera in cameras]
        return milliseconds(scene, fewer) * cameras[0].width * cameras[0].height / (fewer[0].width * fewer[0].height)

    def row(name: str, frame: float) -> Row:
        return {
            "Scene": name,
            "Frame": f"{frame:,.{1 if frame < 100 else 0}f} ms",
            "Times as fast": f"{nerf / frame:,.0f}",
        }

    yield row("`nerf`, 8×256 with 64 and 128 samples", nerf := on_some_rays(sized("nerf")))
    yield row("`autoint`, 8×256 with 8 sections", on_some_rays(sized("autoint", settings={"sections": 8})))
    yield row("`donerf`, 8×256 with 4 samples", on_some_rays(sized("donerf", teacher=teacher)))
    yield row("`lfn`, 6×256", milliseconds(sized("lfn"), cameras))
    options: dict[str, Any] = {"seconds": seconds, "device": bench.device}
    rates = {"batch": 2**16, "distilling": 0.35, "distilling_rate": 0.01, "rate": 0.003}  # for so short a run
    tiny = rayloom.train(capture, method="kilonerf", teacher=teacher, preset="paper", settings=rates, **options)
    yield row(f"`kilonerf`, {tiny.field.count:,} networks", milliseconds(tiny, cameras))  # type: ignore[attr-defined]
    factored = rayloom.train(capture, method="fastnerf", **options)
    cache = rayloom.bake(factored, "fastnerf", steps=0, settings={"resolution": 512})
    yield row("`fastnerf`'s cache, 512³", milliseconds(cache, cameras))


def heads(bench: Bench) -> Iterator[Row]:
    """DeRF beside one network, in equal time"""
    capture, options = capture_at(bench, bench.captures[0]), {"seconds": bench.seconds(60, 60), "device": bench.device}
    derf = rayloom.train(capture, method="derf", **options)
    alike = {name: derf.history.settings[name] for name in ("width", "colour_width", "rate", "batch")}
    for scene in (derf, *(rayloom.train(capture, method="nerf", settings=each, **options) for each in (alike, {}))):
        yield {
            "Scene": "`{}`, {layers}×{width}".format(scene.history.method, **scene.history.settings),
            "PSNR": f"{rayloom.evaluate(scene, capture).psnr:.2f}",
            "Frame": f"{milliseconds(scene, some_cameras(capture)):,.0f} ms",
        }


def light_field(bench: Bench) -> Iterator[Row]:
    """A light field network"""
    capture, seconds = capture_at(bench, bench.captures[0]), bench.seconds(120, 60)
    teacher, cameras = rayloom.train(capture, seconds=seconds / 6, device=bench.device), some_cameras(capture)
    for given, budget in ((teacher, seconds), (None, seconds / 4)):
        scene = rayloom.train(capture, method="lfn", teacher=given, seconds=budget, device=bench.device)
        found, known = (torch.stack([each.render(c, depth=True).depth for c in cameras]) for each in (scene, teacher))
        yield {
            "Teacher": f"`ngp`, {teacher.history.seconds:.0f} s" if given else "None",
            "Budget": f"{budget:g} s",
            "PSNR": f"{rayloom.evaluate(scene, capture).psnr:.2f}",
            "Frame": f"{milliseconds(scene, cameras):,.1f} ms",
            "Has depth": f"{(found + known).isfinite().sum() / known.isfinite().sum():.0%}",
            "Its median error": f"{(found / known - 1).abs().nanmedian():.1%}",
        }
