"""From a capture to a trained scene."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayloom.api.captures import open_capture, reopen_capture
from rayloom.api.evaluate import unseen
from rayloom.api.models import Device, FilePath, choose_device, find_method, load, open_scene
from rayloom.api.requests import Interrupted, check_model_output, checked_budget, checked_seed, wants_paper
from rayloom.captures.capture import Capture, View
from rayloom.captures.screening import screened
from rayloom.captures.surfaces import read_surface
from rayloom.compute import devices, threads
from rayloom.errors import DivergedError, RayloomError
from rayloom.exports.curves import check_plot, plotting
from rayloom.files import remove_leftovers
from rayloom.progress import Progress, Status, log, silent
from rayloom.scene.scene import History, Scene
from rayloom.training.bounds import Bounds
from rayloom.training.checkpoint import Checkpoint, checkpoint_path, write_checkpoint
from rayloom.training.loop import Loop, Watch, deferred_interrupt
from rayloom.training.memory import fitted
from rayloom.training.photos import Photos
from rayloom.training.placement import describe, find_space
from rayloom.training.settings import checked
from rayloom.training.stages import Budget, Job

_TYPICAL_PIXELS = 64e6  # 100 photographs of 800×800


class _Recipe(NamedTuple):
    """What the caller asked for."""

    method: str
    budget: Budget | None
    changes: dict[str, float]
    surface: NDArray[np.float64] | None
    seed: int

    @classmethod
    def checked(
        cls,
        name: str,
        seconds: float | None,
        steps: int | None,
        preset: str | None,
        settings: Mapping[str, float | str] | None,
        surface: FilePath | None,
        seed: int,
    ) -> "_Recipe":
        method, budget, seed = find_method(name), checked_budget(seconds, steps), checked_seed(seed)
        changes = checked(method.settings, {**(method.paper if wants_paper(preset) else {}), **(settings or {})})
        if surface is not None and not method.takes_surface:
            raise RayloomError(f"{name} does not start from a surface; leave it out, or choose the method nsvf")
        return cls(name, budget, changes, None if surface is None else read_surface(Path(surface)), seed)


def train(
    capture: Capture | FilePath,
    *,
    downscale: float = 1,
    hold_out: int | None = None,
    method: str = "ngp",
    seconds: float | None = None,
    steps: int | None = None,
    preset: str | None = None,
    settings: Mapping[str, float | str] | None = None,
    surface: FilePath | None = None,
    seed: int = 0,
    device: Device = None,
    output: FilePath | None = None,
    plot: FilePath | None = None,
    resume: bool = False,
    force: bool = False,
    progress: Progress = silent,
    watch: Watch | None = None,
) -> Scene:
    """Trains on the capture's views that are not held out.

    Args:
        capture: or its path. A video or a folder of photographs has its poses recovered first.
        downscale, hold_out: as `Capture.downscaled` and `Capture.holding_out`.
        seconds, steps: the budget, which the schedule adapts to. Seconds count optimisation only. With neither, it
            suits the device and the capture.
        preset: "paper" puts the settings of the method's paper in place of the defaults.
        settings: changes to either.
        surface: a mesh or a point cloud in the capture's coordinates, around which nsvf puts its first voxels.
        output: where to save the model. A checkpoint is kept beside it until training ends.
        plot: where to save a picture of the samples for each ray, and of the PSNR, step by step.
        resume: go on from that checkpoint, with the budget, settings and views that it began with.
        force: replace an existing output.
        watch: gets the scene every few steps, on this thread and outside the budget, and may render it. The last call
            comes after saving, and is the only one in which `scene.history.finished` is true.

    Raises:
        RayloomError: for bad input; `DivergedError`, if training fails.
        Interrupted: after Ctrl-C.
    """
    recipe, where = _Recipe.checked(method, seconds, steps, preset, settings, surface, seed), choose_device(device)
    if plot is not None:
        check_plot(Path(plot), force=force or resume)
    model = None if output is None else Path(output)
    saved = _checkpoint_to_resume(model, resume=resume, force=force)
    finished = _finished_model(model, where) if model and resume and saved is None and model.exists() else None
    earlier = saved or finished
    capture = _capture_to_train_on(capture, earlier.history if earlier else None, downscale, hold_out, progress)
    if finished:
        if len(unseen(finished, capture.views)) == len(capture.views):
            raise RayloomError(f"{model}: was trained on other photographs; give those, or start anew with --force")
        log.warning("%s is already finished", model)
        if watch:
            watch(finished)
        return finished

    with threads.exclusive():
        views = saved.views_in(capture) if saved else fitted(capture.training, where)
        if not views:
            raise RayloomError(f"{capture.source}: all of its images are held out; leave some to train on")
        photos = Photos(views, where, progress)
        progress(Status("preparing", 0, "the first run compiles kernels"))
        loop, job = _resume(saved, recipe, photos) if saved else _begin(recipe, capture, photos)
        if photos.moving and not loop.scene.moves:
            log.warning("the frames have times, but this learns one still scene, and blurs what moves; nsvf does not")
        progress(Status("preparing", 1))
        with plotting(None if plot is None else Path(plot), progress) as noting:
            scene = _run(loop, job, views, model, noting, watch)
    if watch:
        watch(scene)
    return scene


def _capture_to_train_on(
    given: Capture | FilePath, earlier: History | None, downscale: float, hold_out: int | None, progress: Progress
) -> Capture:
    """Logs the notes that the caller has not had the chance to see."""
    if isinstance(given, Capture):
        capture, known_notes = given, len(given.notes)
    else:
        capture = reopen_capture(given, earlier.cameras) if earlier else open_capture(given, progress=progress)
        known_notes = 0
    capture = capture.downscaled(downscale)
    capture = screened(capture if hold_out is None else capture.holding_out(hold_out))
    for note in capture.notes[known_notes:]:
        log.warning("%s", note)
    return capture


def _checkpoint_to_resume(model: Path | None, *, resume: bool, force: bool) -> Checkpoint | None:
    if resume and (model is None or force):
        raise RayloomError("--resume needs the output that training began with, and cannot be used with --force")
    if model is None:
        return None
    check_model_output(model, force=force or resume)
    path = checkpoint_path(model)
    if path.exists() and not (resume or force):
        raise RayloomError(f"{path}: holds unfinished training; go on with --resume, or start anew with --force")
    return Checkpoint(path) if resume and path.exists() else None


def _finished_model(model: Path, device: Device) -> Scene:
    scene = load(model, device=device)
    if not scene.history.finished:
        raise RayloomError(f"{model}: is unfinished, but its checkpoint is gone; start anew with --force")
    return scene


def _default_budget(photos: Photos, *, bounded: bool) -> Budget:
    size = min(max(math.sqrt(len(photos.pixels) / _TYPICAL_PIXELS), 0.25), 2)
    return Budget(seconds=round((15 if devices.is_gpu(photos.device) else 60) * size * (1 if bounded else 2)))


def _begin(recipe: _Recipe, capture: Capture, photos: Photos) -> tuple[Loop, Job]:
    method, bounds = find_method(recipe.method), Bounds(photos)
    space = find_space(capture, bounds)
    log.info("%s", describe(space))
    job = Job(photos, bounds, space, recipe.budget or _default_budget(photos, bounded=space.bounded), recipe.seed)
    job = job._replace(surface=None if recipe.surface is None else space.normalise(recipe.surface))
    settings = dataclasses.asdict(method.defaults(job)) | recipe.changes
    scene = method.create(History(recipe.method, settings, photos.cameras), job)
    return Loop(scene, method.stages(scene, job), job.budget), job


def _resume(saved: Checkpoint, recipe: _Recipe, photos: Photos) -> tuple[Loop, Job]:
    if (recipe.budget or saved.budget) != saved.budget or not recipe.changes.items() <= saved.history.settings.items():
        log.warning("resuming with the budget (%s) and the settings that training began with", saved.budget)
    job = Job(photos, Bounds(photos), saved.space, saved.budget, saved.seed, resuming=True)
    scene = open_scene(saved.path, saved.contents, photos.device)
    loop = Loop(scene, find_method(scene.history.method).stages(scene, job), job.budget, saved.stage)
    saved.restore(loop, photos)
    return loop, job


def _run(
    loop: Loop, job: Job, views: Sequence[View], model: Path | None, progress: Progress, watch: Watch | None
) -> Scene:
    def checkpoint() -> None:
        if model:
            write_checkpoint(checkpoint_path(model), loop, job, views)

    with deferred_interrupt() as stop:
        try:
            loop.run(stop, checkpoint, progress, watch)
            loop.scene.contents()  # raises if a value is not finite
        except DivergedError:
            if model and loop.scene.history.seconds < 60:  # too young to be worth blocking the next attempt
                checkpoint_path(model).unlink(missing_ok=True)
            raise
        finished = loop.scene.history.finished
        if not finished:
            checkpoint()
        if model:
            loop.scene.save(model)
        if model and finished:
            checkpoint_path(model).unlink(missing_ok=True)
            remove_leftovers(checkpoint_path(model))
            remove_leftovers(model)
    if not finished:
        raise Interrupted(loop.scene)
    return loop.scene
