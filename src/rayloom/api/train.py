"""From a capture to a trained scene."""

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path

from rayloom.api.captures import open_capture, reopen_capture
from rayloom.api.evaluate import unseen
from rayloom.api.models import Device, FilePath, choose_device, find_method, load, open_scene
from rayloom.captures.capture import Capture, View
from rayloom.captures.screening import screened
from rayloom.compute import devices, threads
from rayloom.errors import DivergedError, RayloomError
from rayloom.files import check_free, remove_leftovers
from rayloom.progress import Progress, Status, log, silent
from rayloom.scene.scene import History, Scene
from rayloom.training.bounds import Bounds
from rayloom.training.checkpoint import Checkpoint, checkpoint_path, write_checkpoint
from rayloom.training.loop import Loop, Watch, deferred_interrupt
from rayloom.training.memory import fitted
from rayloom.training.photos import Photos
from rayloom.training.placement import describe, find_space
from rayloom.training.settings import checked
from rayloom.training.stages import MAX_SEED, Budget, Job

_TYPICAL_PIXELS = 64e6  # 100 photographs of 800×800


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended training early. `scene` is usable, and was saved if there is an output."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.scene = scene


def train(
    capture: Capture | FilePath,
    *,
    downscale: float = 1,
    hold_out: int | None = None,
    method: str = "ngp",
    seconds: float | None = None,
    steps: int | None = None,
    settings: Mapping[str, float | str] | None = None,
    seed: int = 0,
    device: Device = None,
    output: FilePath | None = None,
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
        settings: changes to the method's defaults.
        output: where to save the model. A checkpoint is kept beside it until training ends.
        resume: go on from that checkpoint, with the budget, settings and views that it began with.
        force: replace an existing output.
        watch: gets the scene every few steps, on this thread and outside the budget, and may render it. The last call
            comes after saving, and is the only one in which `scene.history.finished` is true.

    Raises:
        RayloomError: for bad input; `DivergedError`, if training fails.
        Interrupted: after Ctrl-C.
    """
    budget = (
        None
        if seconds is None and steps is None
        else Budget(None if seconds is None else float(seconds), None if steps is None else operator.index(steps))
    )
    changes, where = checked(find_method(method).settings, settings or {}), choose_device(device)
    if not 0 <= (seed := operator.index(seed)) <= MAX_SEED:
        raise RayloomError(f"the seed cannot be {seed}; choose a whole number from 0 to {MAX_SEED}")
    model = None if output is None else Path(output)
    saved = _checkpoint_to_resume(model, resume=resume, force=force)
    finished = _finished_model(model, where) if model and resume and saved is None and model.exists() else None
    earlier = saved or finished
    capture = _capture_to_train_on(capture, earlier.history if earlier else None, downscale, hold_out, progress)
    if len({view.time for view in capture.training}) > 1:
        log.warning("the frames have times, but %s learns one still scene: whatever moves will be blurred", method)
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
        if saved:
            if (budget or saved.budget) != saved.budget or not changes.items() <= saved.history.settings.items():
                log.warning("resuming with the budget (%s) and the settings that training began with", saved.budget)
            loop, job = _resume(saved, photos)
        else:
            loop, job = _begin(method, changes, capture, photos, budget, seed)
        progress(Status("preparing", 1))
        scene = _run(loop, job, views, model, progress, watch)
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
    check_free(model, force=force or resume)
    if model.is_dir():
        raise RayloomError(f"{model}: is a folder; name a file, such as scene.rayloom")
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


def _begin(
    name: str, changes: dict[str, float], capture: Capture, photos: Photos, budget: Budget | None, seed: int
) -> tuple[Loop, Job]:
    method, bounds = find_method(name), Bounds(photos)
    space = find_space(capture, bounds)
    log.info("%s", describe(space))
    job = Job(photos, bounds, space, budget or _default_budget(photos, bounded=space.bounded), seed)
    scene = method.create(History(name, dataclasses.asdict(method.defaults(job)) | changes, photos.cameras), job)
    return Loop(scene, method.stages(scene, job), job.budget), job


def _resume(saved: Checkpoint, photos: Photos) -> tuple[Loop, Job]:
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
