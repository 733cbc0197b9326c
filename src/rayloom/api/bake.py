"""From a trained field to a scene that needs no large network."""

import threading
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter

import torch

from rayloom.api.models import FORMS, FilePath, find_form
from rayloom.api.moments import still
from rayloom.api.own_photographs import own_photographs
from rayloom.api.requests import check_model_output, checked_budget
from rayloom.baked.baking import bake_volume
from rayloom.baked.cells import BLOCK, MAX_BLOCK_PLACES
from rayloom.baked.lessons import Lessons, Photographs, Renderings
from rayloom.baked.tuning import batch_rays, stages
from rayloom.baked.volume import BakedScene
from rayloom.captures.capture import Capture
from rayloom.compute import devices, threads
from rayloom.errors import RayloomError
from rayloom.progress import Progress, log, silent
from rayloom.scene.scene import History, Scene
from rayloom.signals.fitted import named
from rayloom.training.loop import Loop
from rayloom.training.settings import checked
from rayloom.training.stages import Budget
from rayloom.volume.volume_scene import VolumeScene

DEFAULT_FORM = next(iter(FORMS))

_WHOLE_SECONDS, _LEAST_SECONDS = {"cpu": 48, "cuda": 5}, {"cpu": 20, "cuda": 2.5}
_MOST_PASSES, _LEAST_STEPS = 6, 60


def bake(
    scene: Scene,
    form: str = DEFAULT_FORM,
    *,
    capture: Capture | FilePath | None = None,
    time: float | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    settings: Mapping[str, float | str] | None = None,
    output: FilePath | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> BakedScene:
    """Caches the scene's field in sparse voxels, on its device, and fine-tunes those.

    Args:
        form: "snerg", "nerftree" or "plenoctree".
        capture: the one that the scene was trained on, or its path. Without it, tuning follows the scene's renderings.
        time: the moment to bake, of a scene that moves.
        seconds, steps: the budget of the tuning; zero skips it. With neither, it suits the device and the scene.
        settings: `resolution`, the voxels across each box.
        output: where to save the result.
        force: replace an existing output.
    """
    began, kind, scene = perf_counter(), find_form(form), still(scene, time)
    if not isinstance(scene, VolumeScene):
        raise RayloomError(f"{named(scene)} has no field to bake; train a scene with ngp")
    if not scene.history.cameras:
        raise RayloomError("the scene has no training cameras, which baking looks through; train it again")
    side = checked(kind.settings, settings or {}).get("resolution")
    if side and scene.space.boxes * (side // BLOCK) ** 3 > MAX_BLOCK_PLACES:
        raise RayloomError(f"a resolution of {side} is too high for {scene.space.boxes} boxes; choose a lower one")
    skipped = (seconds, steps) in ((0, None), (None, 0))
    if min(seconds or 0, steps or 0) < 0:
        raise RayloomError(f"cannot tune for {seconds or steps} {'seconds' if seconds else 'steps'}; choose 0 or more")
    budget = None if skipped else checked_budget(seconds, steps)
    if output is not None:
        check_model_output(Path(output), force=force)

    if not scene.history.finished:
        log.warning("the scene's training is unfinished; train --resume would give more to bake")

    with threads.exclusive():
        photographs = None if capture is None else own_photographs(scene, capture, progress)
        volume, rows = bake_volume(scene, kind, side, progress)
        known = scene.history
        history = History(
            form, {"resolution": volume.cells.side}, known.cameras, corrections=known.corrections, altered=known.altered
        )
        baked = BakedScene(volume, volume, scene.space, history, scene.device)
        if not skipped:
            lessons: Lessons
            if photographs:
                lessons = Photographs(*photographs, scene.space, volume.cells.side)
            else:
                lessons = Renderings(scene, volume.cells.side)
            budget = budget or _default_budget(lessons, scene.device, perf_counter() - began)
            loop = Loop(baked, stages(volume, rows, lessons), budget)
            loop.run(threading.Event(), lambda: None, lambda status: progress(status._replace(task="tuning")))
            del loop, lessons, photographs
            volume.settle(rows)
    history.finished = True
    if output is not None:
        baked.save(output)
    return baked


def _default_budget(lessons: Lessons, device: torch.device, elapsed: float) -> Budget:
    """What is left of the usual time for all of baking; less, where that would only repeat the same rays."""
    seconds = max(_WHOLE_SECONDS[device.type] - elapsed, _LEAST_SECONDS[device.type])
    rays = _MOST_PASSES * lessons.pixels
    if rays * lessons.cost / devices.sample_rate(device) > seconds / 2:
        return Budget(seconds=seconds)
    return Budget(steps=max(rays // batch_rays(device), _LEAST_STEPS))
