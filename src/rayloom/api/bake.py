"""From a trained field to a scene that needs no large network."""

import threading
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from rayloom.api.models import BAKED_NAMES, FORMS, METHODS, find_form
from rayloom.api.moments import still
from rayloom.api.own_photographs import own_photographs
from rayloom.api.requests import check_model_output, checked_budget
from rayloom.baked.baking import bake_volume
from rayloom.baked.cells import BLOCK, MAX_BLOCK_PLACES
from rayloom.baked.lessons import Lessons, Photographs, Renderings
from rayloom.baked.textures import Textures
from rayloom.baked.tuning import batch_rays, stages
from rayloom.baked.volume import BakedScene, BakedVolume
from rayloom.captures.capture import Capture
from rayloom.compute import devices, threads
from rayloom.errors import RayloomError
from rayloom.files import FilePath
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
) -> BakedScene | Textures:
    """Caches the scene's field in sparse voxels, on its device, and fine-tunes those.

    Args:
        form: "snerg", "nerftree" or "plenoctree", for any field; "fastnerf" or "nex", for a scene of that method.
            The last becomes textures, which are not tuned.
        capture: the one that the scene was trained on, or its path. Without it, tuning follows the scene's renderings.
        time: the moment to bake, of a scene that moves.
        seconds, steps: the budget of the tuning; zero skips it. With neither, it suits the device and the scene.
        settings: `resolution`, the voxels across each box; for those two, `directions`.
        output: where to save the result.
        force: replace an existing output.
    """
    kind, scene = find_form(form), still(scene, time)
    if not kind.takes(scene):
        raise RayloomError(_refusal(scene, form))
    if not scene.history.cameras:
        raise RayloomError("the scene has no training cameras, which baking looks through; train it again")
    known, changes = scene.history, checked(kind.settings, settings or {})
    name = next(name for name, each in BAKED_NAMES.items() if each == form)
    history = History(name, changes, known.cameras, corrections=known.corrections, altered=known.altered)
    history.other_cameras = known.other_cameras
    skipped = (seconds, steps) in ((0, None), (None, 0))
    if min(seconds or 0, steps or 0) < 0:
        raise RayloomError(f"cannot tune for {seconds or steps} {'seconds' if seconds else 'steps'}; choose 0 or more")
    budget = None if skipped else checked_budget(seconds, steps)
    if output is not None:
        check_model_output(Path(output), force=force)

    if not known.finished:
        log.warning("the scene's training is unfinished; train --resume would give more to bake")

    with threads.exclusive():
        if issubclass(kind, BakedVolume):
            assert isinstance(scene, VolumeScene)
            baked: BakedScene | Textures = _voxels(scene, kind, history, capture, budget, progress, tuned=not skipped)
        elif budget or capture is not None:
            raise RayloomError(f"{form} is baked exactly, and not tuned; leave out --capture, --seconds and --steps")
        else:
            baked = kind.of(scene, history, progress)
    history.finished = True
    if output is not None:
        baked.save(output)
    return baked


def _refusal(scene: Scene, form: str) -> str:
    if form in METHODS:
        return f"{named(scene)} cannot be baked as {form}; that form needs one trained with --method {form}"
    if own := next((each for each in FORMS if find_form(each).takes(scene)), None):
        return f"{named(scene)} has no field to bake as {form}; bake it with --as {own}"
    return f"{named(scene)} has no field to bake; train a scene with ngp"


def _voxels(
    scene: VolumeScene[Any, Any],
    kind: type[BakedVolume],
    history: History,
    capture: Capture | FilePath | None,
    budget: Budget | None,
    progress: Progress,
    *,
    tuned: bool,
) -> BakedScene:
    began, side = perf_counter(), history.settings.get("resolution")
    if side and scene.space.boxes * (side // BLOCK) ** 3 > MAX_BLOCK_PLACES:
        raise RayloomError(f"a resolution of {side} is too high for {scene.space.boxes} boxes; choose a lower one")
    photographs = None if capture is None else own_photographs(scene, capture, progress)
    volume, rows = bake_volume(scene, kind, history.settings, progress)
    history.settings["resolution"] = side = volume.cells.side
    baked = BakedScene(volume, volume, scene.space, history, scene.device)
    if tuned:
        lessons = Photographs(*photographs, scene.space, side) if photographs else Renderings(scene, side)
        budget = budget or _default_budget(lessons, scene.device, perf_counter() - began)
        loop = Loop(baked, stages(volume, rows, lessons), budget)
        loop.run(threading.Event(), lambda: None, lambda status: progress(status._replace(task="tuning")))
        del loop, lessons, photographs
        volume.settle(rows)
    return baked


def _default_budget(lessons: Lessons, device: torch.device, elapsed: float) -> Budget:
    """What is left of the usual time for all of baking; less, where that would only repeat the same rays."""
    seconds = max(_WHOLE_SECONDS[device.type] - elapsed, _LEAST_SECONDS[device.type])
    rays = _MOST_PASSES * lessons.pixels
    if rays * lessons.cost / devices.sample_rate(device) > seconds / 2:
        return Budget(seconds=seconds)
    return Budget(steps=max(rays // batch_rays(device), _LEAST_STEPS))
