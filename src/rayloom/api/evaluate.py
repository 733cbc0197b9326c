"""Scoring a scene on photographs that it has not seen."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rayloom.api.captures import reopen_capture
from rayloom.api.reconstruct import chosen, from_views
from rayloom.captures.capture import Capture, View
from rayloom.captures.family import by_member, fingerprint
from rayloom.compute import threads
from rayloom.errors import RayloomError
from rayloom.files import FilePath
from rayloom.progress import Progress, Status, log, silent
from rayloom.scene import metrics
from rayloom.scene.scene import Scene
from rayloom.signals.fitted import Fitted, named
from rayloom.training.priors import Prior

_SAME_POSE = 1e-5  # of the scene's radius: a camera file may have been written again, with fewer digits


@dataclass(frozen=True)
class Scores:
    """Means over `views` pictures. `lpips` is None unless the extra `lpips` is installed."""

    psnr: float
    ssim: float
    lpips: float | None
    views: int


def pose_finder(scene: Scene) -> Callable[[View], list[int]]:
    """A function that gives the places, among the scene's training cameras, of those in a view's pose and time."""
    scale = np.array([1, 1, 1, scene.space.radius])
    trained = np.stack([camera.pose for camera in scene.history.cameras])
    times = np.array([camera.time for camera in scene.history.cameras], float)

    def find(view: View) -> list[int]:
        at_other_times = np.abs(times - np.array(view.time, float)) > _SAME_POSE  # false where either has none
        same_pose = (np.abs(trained - view.camera.pose) / scale).max((1, 2)) <= _SAME_POSE
        return np.flatnonzero(same_pose & ~at_other_times).tolist()

    return find


def unseen(scene: Scene, views: Sequence[View]) -> list[View]:
    """The views that were not taken from a pose that the scene was trained on."""
    return list(itertools.filterfalse(pose_finder(scene), views))


def _trials_of_prior(prior: Prior, capture: Capture, inputs: Sequence[int]) -> tuple[int, Iterator[tuple[Scene, View]]]:
    """How many views are to be scored, and each with its scene, which is reconstructed when it is reached."""
    members, known, plans = by_member(capture.views), set(prior.family.fingerprints.tolist()), []
    for views in [each for each in members if all(view.held_out for view in each)] or members:
        if fingerprint(views) not in known:
            where = str(capture.source / (views[0].member or ""))
            given = chosen(views, inputs, where)
            plans.append((where, given, [view for view in views if view not in given]))
    if not plans:
        raise RayloomError(f"{capture.source}: the prior was trained on all of it; train with --hold-out 20")
    if not (count := sum(len(scored) for *_, scored in plans)):
        raise RayloomError(f"{capture.source}: all of its views are inputs; leave some to be scored")
    scenes = ((from_views(prior, given, where), scored) for where, given, scored in plans)
    return count, ((scene, view) for scene, scored in scenes for view in scored)


def evaluate(
    scene: Scene,
    capture: Capture | FilePath,
    *,
    downscale: float = 1,
    inputs: Sequence[int] | None = None,
    progress: Progress = silent,
) -> Scores:
    """PSNR, SSIM and LPIPS on 8-bit sRGB over white, averaged over the views that were not trained on.

    Masked pixels are left out. A prior reconstructs each capture that it was not trained on from the views at the
    places `inputs`, by default the first, and is scored on the others.
    """
    if isinstance(scene, Fitted):
        raise RayloomError(f"{named(scene)} has no photographs to be scored on; rayloom info gives its score")
    if not isinstance(capture, Capture):
        capture = reopen_capture(capture, scene.history.cameras)
        for note in capture.notes:
            log.warning("%s", note)
    capture = capture.downscaled(downscale)
    if isinstance(scene, Prior):
        count, trials = _trials_of_prior(scene, capture, (0,) if inputs is None else inputs)
    elif capture.members or inputs is not None:
        raise RayloomError(f"{named(scene)} is no prior, so it is scored on one capture, with no --inputs")
    elif views := unseen(scene, capture.held_out or capture.views):
        count, trials = len(views), ((scene, view) for view in views)
    else:
        raise RayloomError(f"{capture.source}: the model was trained on all of its views; train with --hold-out 8")
    psnrs, ssims = [], []
    distances: list[float] | None = [] if metrics.lpips_available() else None
    for done, (shown, view) in enumerate(trials, 1):
        kept = None if (mask := view.usable_pixels()) is None else torch.from_numpy(mask).to(scene.device)
        if kept is not None and not kept.any():
            continue
        with threads.exclusive():
            rendered = metrics.to_bytes(shown.render(view.camera).rgb)
        truth = metrics.over_white(torch.tensor(view.read(), device=scene.device))
        if kept is not None:
            rendered, truth = rendered * kept[..., None], truth * kept[..., None]
        psnrs.append(metrics.psnr(rendered, truth, kept))
        ssims.append(metrics.ssim(rendered, truth, kept))
        if distances is not None:
            try:
                distances.append(metrics.lpips(rendered, truth))
            except RayloomError as error:
                log.warning("LPIPS is left out: %s", error)
                distances = None
        progress(Status("scoring", done / count, f"{statistics.fmean(psnrs):.2f} dB"))
    if not psnrs:
        raise RayloomError(f"{capture.source}: the views to score are wholly masked; check that masks are not inverted")
    lpips = statistics.fmean(distances) if distances else None
    return Scores(statistics.fmean(psnrs), statistics.fmean(ssims), lpips, len(psnrs))
