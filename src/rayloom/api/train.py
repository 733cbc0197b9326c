"""From a capture to a trained scene."""

from collections.abc import Mapping
from pathlib import Path

from rayloom.api.captures import open_capture, reopen_capture
from rayloom.api.evaluate import unseen
from rayloom.api.models import Device, FilePath, choose_device, load
from rayloom.api.requests import check_model_output, checked_budget
from rayloom.api.runs import Recipe, begun, resumed
from rayloom.captures.capture import Capture
from rayloom.captures.screening import screened
from rayloom.compute import threads
from rayloom.errors import RayloomError
from rayloom.exports.curves import check_plot, plotting
from rayloom.progress import Progress, Status, log, silent
from rayloom.scene.scene import History, Scene
from rayloom.training.checkpoint import Checkpoint, checkpoint_path
from rayloom.training.loop import Watch
from rayloom.training.memory import fitted
from rayloom.training.photos import Photos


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
    teacher: Scene | FilePath | None = None,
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
        capture: or its path. A video or a folder of photographs has its poses recovered first. From a folder of
            captures, lfn and pixelnerf learn a prior for `reconstruct`.
        downscale, hold_out: as `Capture.downscaled` and `Capture.holding_out`.
        seconds, steps: the budget, which the schedule adapts to. Seconds count optimisation only. With neither, it
            suits the device and the capture.
        preset: "paper" puts the settings of the method's paper in place of the defaults.
        settings: changes to either.
        teacher: a scene of the same capture, or its path, for a method that learns from one. Without it, such a
            method first trains the default one, out of the same budget.
        surface: a mesh or a point cloud in the capture's coordinates, around which nsvf puts its first voxels
            and mvp its primitives; for mvp also a folder of tracked meshes, if not the capture's own `meshes`.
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
    budget, where = checked_budget(seconds, steps), choose_device(device)
    recipe = Recipe.checked(method, budget, preset, settings, seed).starting_from(teacher, surface, where)
    if plot is not None:
        check_plot(Path(plot), force=force or resume)
    model = None if output is None else Path(output)
    saved = _checkpoint_to_resume(model, teacher, resume=resume, force=force)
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

    if saved is None:
        recipe.check_fits(capture)
    with threads.exclusive():
        views = saved.views_in(capture) if saved else fitted(capture.training, where)
        if not views:
            raise RayloomError(f"{capture.source}: all of its images are held out; leave some to train on")
        photos = Photos(views, where, progress)
        progress(Status("preparing", 0, "the first run compiles kernels"))
        run = resumed(saved, recipe, photos, views) if saved else begun(recipe, capture, photos, views)
        if photos.moving and not run.loop.scene.moves:
            log.warning("the frames have times, but this learns one still scene, and blurs what moves; try nsvf or mvp")
        progress(Status("preparing", 1))
        with plotting(None if plot is None else Path(plot), progress) as noting:
            scene = run.complete(model, noting, watch)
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


def _checkpoint_to_resume(
    model: Path | None, teacher: Scene | FilePath | None, *, resume: bool, force: bool
) -> Checkpoint | None:
    if resume and (model is None or force):
        raise RayloomError("--resume needs the output that training began with, and cannot be used with --force")
    if model is None:
        return None
    check_model_output(
        model, force=force or resume, source=None if isinstance(teacher, Scene | None) else Path(teacher)
    )
    path = checkpoint_path(model)
    if path.exists() and not (resume or force):
        raise RayloomError(f"{path}: holds unfinished training; go on with --resume, or start anew with --force")
    return Checkpoint(path) if resume and path.exists() else None


def _finished_model(model: Path, device: Device) -> Scene:
    scene = load(model, device=device)
    if not scene.history.finished:
        raise RayloomError(f"{model}: is unfinished, but its checkpoint is gone; start anew with --force")
    return scene
