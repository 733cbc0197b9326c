"""A new scene from one picture or a few, through a prior."""

import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from rayloom.api.requests import check_model_output, checked_budget, checked_seed
from rayloom.captures.capture import Capture, View
from rayloom.captures.load import NoPosesError, load_capture
from rayloom.compute import threads
from rayloom.errors import RayloomError
from rayloom.files import FilePath
from rayloom.geometry.gaze import typical_pinhole
from rayloom.progress import Progress, log, silent
from rayloom.scene.scene import Scene
from rayloom.signals.fitted import named
from rayloom.training.bounds import Bounds
from rayloom.training.loop import Loop
from rayloom.training.photos import Photos
from rayloom.training.priors import Prior
from rayloom.training.stages import Budget, Job

MAX_INPUTS = 64

_USUAL_BUDGET = Budget(steps=200)


def reconstruct(
    prior: Scene,
    capture: Capture | FilePath,
    *,
    inputs: Sequence[int] | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    output: FilePath | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Scene:
    """The scene that some posed pictures show, as a prior that was trained on a folder of captures completes it.

    Args:
        inputs: the places of the views to use, counted from 0; by default, all that are not held out.
        seconds, steps: the budget for fitting lfn's code. pixelnerf optimises nothing.
        output: where to save the scene.
        force: replace an existing output.
    """
    if not isinstance(prior, Prior):
        raise RayloomError(f"{named(prior)} is no prior; train one on a folder of captures, with lfn or pixelnerf")
    budget, seed = checked_budget(seconds, steps), checked_seed(seed)
    if output is not None:
        check_model_output(Path(output), force=force)
    capture = capture if isinstance(capture, Capture) else _posed(capture)
    if capture.members:
        raise RayloomError(f"{capture.source}: is a folder of {capture.members} captures; give one of them")
    views = capture.training if inputs is None else chosen(capture.views, inputs, str(capture.source))
    scene = from_views(prior, views, str(capture.source), budget, seed, progress)
    if output is not None:
        scene.save(output)
    return scene


def _posed(path: FilePath) -> Capture:
    try:
        capture = load_capture(path)
    except NoPosesError as error:
        raise RayloomError(f"{error.pictures}: has no cameras; add a transforms.json in the family's units") from error
    for note in capture.notes:
        log.warning("%s", note)
    return capture


def chosen(views: Sequence[View], inputs: Sequence[int], where: str) -> list[View]:
    if wrong := [place for place in inputs if place not in range(len(views))]:
        raise RayloomError(f"{where}: has no view {wrong[0]}; choose inputs from 0 to {len(views) - 1}")
    return [views[place] for place in dict.fromkeys(inputs)]


def from_views(
    prior: Prior,
    views: Sequence[View],
    where: str,
    budget: Budget | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> Scene:
    if not 0 < len(views) <= MAX_INPUTS:
        raise RayloomError(f"{where}: gives {len(views)} pictures; choose 1 to {MAX_INPUTS} of them with --inputs")
    with threads.exclusive(), torch.inference_mode(False):
        try:
            space = prior.space_for([view.camera for view in views])
            photos = Photos([_as_in_family(prior, view) for view in views], prior.device)
            if prior.space.kind == "object":
                photos.put_before(prior.family.backdrop)
            job = Job(photos, Bounds(photos), space, budget or _USUAL_BUDGET, seed)
        except RayloomError as error:
            raise RayloomError(f"{where}: {error}") from error
        scene, stages = prior.begin(job)
        if stages:
            Loop(scene, stages, job.budget).run(threading.Event(), lambda: None, progress)
        elif budget:
            raise RayloomError(f"{prior.history.method} optimises nothing here; leave out --seconds and --steps")
    scene.history.finished = True
    return scene


def _as_in_family(prior: Prior, view: View) -> View:
    """No larger than its pictures, since it has learned no finer detail."""
    return view.downscaled(max(view.camera.width / typical_pinhole(prior.history.viewpoints)[0], 1))
