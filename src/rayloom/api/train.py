"""From a capture to a trained scene."""

from collections.abc import Mapping
from pathlib import Path

import torch

from rayloom.api.captures import open_capture, reopen_capture
from rayloom.api.evaluate import unseen
from rayloom.api.models import Device, choose_device, load
from rayloom.api.requests import check_model_output, checked_budget
from rayloom.api.runs import Recipe, Run, begun, resumed
from rayloom.captures.capture import Capture
from rayloom.captures.screening import screened
from rayloom.compute import devices, threads
from rayloom.compute.team import SOLO, Team, join
from rayloom.errors import RayloomError
from rayloom.exports.curves import check_plot, plotting
from rayloom.files import FilePath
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
    distributed: bool = False,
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
        distributed: under torchrun, share the photographs and the batch among its processes. All make the same call
            and get the scene; the first one writes.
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
    budget, where = checked_budget(seconds, steps), choose_device(device, distributed=distributed)
    recipe = Recipe.checked(method, budget, preset, settings, seed).starting_from(teacher, surface, where)
    team, model = join(where) if distributed else SOLO, None if output is None else Path(output)
    plot = Path(plot) if plot is not None and team.leads else None
    with team.leaders_file(lambda: _file_to_resume(model, teacher, plot, resume=resume, force=force)) as file:
        saved = Checkpoint(file) if file and model and file.name != model.name else None
        finished = _finished_model(file, where) if file and not saved else None
    earlier = saved or finished
    history = earlier.history if earlier else None
    capture = team.leader_first(lambda: _capture_to_train_on(capture, history, downscale, hold_out, progress))
    if finished:
        if len(unseen(finished, capture.views)) == len(capture.views):
            raise RayloomError(f"{model}: was trained on other photographs; give those, or start anew with --force")
        log.warning("%s is already finished", model)
        scene = finished
    else:
        with threads.exclusive():
            run = _prepared(recipe, saved, capture, where, team, progress)
            with plotting(plot, progress) as noting:
                scene = run.complete(model, noting, watch)
    if watch:
        watch(scene)
    return scene


def _prepared(
    recipe: Recipe, saved: Checkpoint | None, capture: Capture, device: torch.device, team: Team, progress: Progress
) -> Run:
    if saved is None:
        recipe.check_fits(capture)
    views = saved.views_in(capture) if saved else fitted(capture.training, device, team)
    if not views:
        raise RayloomError(f"{capture.source}: all of its images are held out; leave some to train on")
    cameras = [(view.name, view.camera.width, view.camera.pose.round(6).tobytes()) for view in views]
    if not team.agrees_on(recipe[:4], cameras, device.type, devices.gradient_float(device)):
        raise RayloomError("the processes differ in their captures, options or kinds of device; give all the same")
    photos = Photos(views, device, progress, team)
    progress(Status("preparing", 0, "the first run compiles kernels"))
    run = resumed(saved, recipe, photos, views) if saved else begun(recipe, capture, photos, views)
    if photos.moving and not run.loop.scene.moves:
        log.warning("the frames have times, but this learns one still scene, and blurs what moves; try nsvf or mvp")
    progress(Status("preparing", 1))
    return run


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


def _file_to_resume(
    model: Path | None, teacher: Scene | FilePath | None, plot: Path | None, *, resume: bool, force: bool
) -> Path | None:
    """The checkpoint, or else the model, if either is there. Refuses outputs that may not be written."""
    if plot is not None:
        check_plot(plot, force=force or resume)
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
    return next((each for each in (path, model) if resume and each.exists()), None)


def _finished_model(model: Path, device: Device) -> Scene:
    scene = load(model, device=device)
    if not scene.history.finished:
        raise RayloomError(f"{model}: is unfinished, but its checkpoint is gone; start anew with --force")
    return scene
