"""The methods that learn across many scenes or moments."""

import dataclasses
import statistics
import time
from collections.abc import Iterator

import torch
from bench import Bench, Row
from method_tables import milliseconds
from primitive_loop import march_by_loop

import rayloom
from rayloom import nn
from rayloom.captures.family import by_member
from rayloom.compute import devices
from rayloom.scene import metrics
from rayloom.synthetic.families import FAMILIES
from rayloom.synthetic.tracer import trace

_MEMBERS = {"chairs": 1000, "rooms": 300}
_LOOPED_SIDE = 64


def mean_picture_psnr(name: str, family: rayloom.Capture, members: int = 200) -> float:
    """The score of the mean of so many training members, as they look from each view but the first two."""
    tests, worlds = by_member(family.held_out), [FAMILIES[name].world(member) for member in range(members)]
    scores = []
    for views in list(zip(*tests, strict=True))[2:]:
        pictures = [metrics.over_white(torch.tensor(trace(world, views[0].camera)[0])) for world in worlds]
        mean = torch.stack(pictures).float().mean(0).round().byte()
        scores += [metrics.psnr(mean, metrics.over_white(torch.tensor(view.read()))) for view in views]
    return statistics.fmean(scores)


def priors(bench: Bench) -> Iterator[Row]:
    """New members of a family, from one picture or two"""
    for name in bench.options.family or _MEMBERS:
        family, seconds = rayloom.generate(name, bench.scratch / name, count=_MEMBERS[name]), bench.seconds(600, 60)
        yield _prior_row(name, "The mean picture", "", [mean_picture_psnr(name, family)])
        for method in bench.options.method or ("lfn", "pixelnerf"):
            prior = rayloom.train(family, method=method, seconds=seconds, device=bench.device)
            scores = [rayloom.evaluate(prior, _without_second_views(family)).psnr]
            scores.append(rayloom.evaluate(prior, family, inputs=[0, 1]).psnr)
            began = time.perf_counter()
            rayloom.reconstruct(prior, family.source / "test/00000", inputs=[0])
            devices.wait(bench.device)
            yield _prior_row(name, f"`{method}`", f"{seconds:g} s", scores, f"{time.perf_counter() - began:.2f} s")


def _without_second_views(family: rayloom.Capture) -> rayloom.Capture:
    """So that one input and two are scored on the same views."""
    seconds = {views[1].name for views in by_member(family.held_out)}
    return dataclasses.replace(family, views=tuple(view for view in family.views if view.name not in seconds))


def _prior_row(family: str, method: str, budget: str, scores: list[float], making: str = "") -> Row:
    one, two, *_ = [*(f"{score:.2f}" for score in scores), ""]
    return {"Family": family, "Method": method, "Budget": budget, "One": one, "Two": two, "Reconstructing": making}


def primitives(bench: Bench) -> Iterator[Row]:
    """Volumetric primitives on a video"""
    video, seconds = rayloom.generate("octopus", bench.scratch / "octopus"), bench.seconds(60, 15)
    cameras = [view.camera.resized(1024, 1024) for view in video.held_out[::13]]
    for name, options in (
        ("Tracked meshes", {}),
        ("A point cloud", {"surface": video.source / "points.ply"}),
        ("Tracked meshes, and `code=0`", {"settings": {"code": 0}}),
    ):
        scene = rayloom.train(video, method="mvp", seconds=seconds, device=bench.device, **options)
        yield {
            "From": name,
            "Budget": f"{seconds:g} s",
            "PSNR": f"{rayloom.evaluate(scene, video).psnr:.2f}",
            "A frame of 1024×1024": f"{milliseconds(scene, cameras):.1f} ms",
            "Its marcher against a loop": f"{_gain_over_a_loop(scene, cameras[0]):,.0f} times as fast",
        }


def _gain_over_a_loop(scene: rayloom.Scene, camera: rayloom.Camera) -> float:
    rays = nn.camera_rays(camera.resized(_LOOPED_SIDE, _LOOPED_SIDE), scene.device, scene.space)
    boxes, seconds = scene.at(0).primitives(rays.origin[0]), {}  # type: ignore[attr-defined]
    for march in (nn.march_primitives, march_by_loop) * 2:  # the first round warms up
        began = time.perf_counter()
        march(rays.origin, rays.direction, *boxes, step=scene.step)  # type: ignore[attr-defined]
        devices.wait(scene.device)
        seconds[march] = time.perf_counter() - began
    return seconds[march_by_loop] / seconds[nn.march_primitives]
