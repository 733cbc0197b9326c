"""The photographs that a scene was trained on, found again in a capture."""

import dataclasses
import statistics
from collections.abc import Sequence

import numpy as np
import torch

from rayloom.api.captures import reopen_capture
from rayloom.api.evaluate import pose_finder
from rayloom.api.models import BAKED_NAMES
from rayloom.captures.capture import Capture, View
from rayloom.errors import RayloomError
from rayloom.files import FilePath
from rayloom.progress import Progress, log
from rayloom.scene import metrics
from rayloom.scene.scene import Adjustments, Scene
from rayloom.training.memory import fitted
from rayloom.training.photos import Photos
from rayloom.training.priors import Prior

_COMPARED_VIEWS, _SKETCH_PIXELS = 5, 24
_LEAST_LIKENESS, _RECOGNISABLE_STEPS = 0.85, 256


def _likeness(scene: Scene, view: View) -> float:
    """The correlation of a small photograph with its rendering, which a change of exposure hardly moves."""
    view = dataclasses.replace(view, camera=view.camera.downscaled(max(view.camera.width / _SKETCH_PIXELS, 1)))
    camera, mask = view.camera, view.usable_pixels()
    finer = scene.render(camera.resized(3 * camera.width, 3 * camera.height)).rgb.cpu()
    rendered = finer.view(camera.height, 3, camera.width, 3, 3).mean((1, 3))
    pair = torch.stack([rendered, metrics.over_white(torch.tensor(view.read())) / 255]).flatten(1, 2)
    pair = pair if mask is None else pair[:, torch.from_numpy(mask).flatten()]
    return float(torch.corrcoef((pair - pair.mean(1, keepdim=True)).flatten(1))[0, 1].nan_to_num(1))


def _show_the_scene(scene: Scene, views: Sequence[View]) -> bool:
    """A rig or a turntable gives the same poses for every subject."""
    if scene.history.method not in BAKED_NAMES and scene.history.steps < _RECOGNISABLE_STEPS:
        return True
    some = np.linspace(0, len(views) - 1, _COMPARED_VIEWS).astype(int)
    return statistics.median(_likeness(scene, views[index]) for index in some) > _LEAST_LIKENESS


def own_photographs(scene: Scene, capture: Capture | FilePath, progress: Progress) -> tuple[Photos, Adjustments | None]:
    """At their size in training, with the corrections found then. No others are read, so `eval` stays fair."""
    if scene.history.altered:
        raise RayloomError(
            "the scene is an edit, one moment or fitted, which photographs would undo; bake it with no capture"
        )
    if isinstance(scene, Prior):
        raise RayloomError("a prior's photographs show many things; leave the capture out, or bake a reconstruction")
    cameras, corrections = scene.history.cameras, scene.history.corrections
    if not isinstance(capture, Capture):
        capture = reopen_capture(capture, cameras)
    find, matched = pose_finder(scene), {}
    for view in capture.training:
        if (row := next((row for row in find(view) if row not in matched), None)) is None:
            continue
        if view.camera.width < cameras[row].width:
            raise RayloomError(f"{view.image}: is smaller than it was in training; give those photographs, or none")
        matched[row] = dataclasses.replace(view, camera=cameras[row])
    rows, views = list(matched), list(matched.values())
    if not (views and _show_the_scene(scene, views)):
        raise RayloomError(f"{capture.source}: the model was trained on other photographs; give those, or no capture")
    if len(views) < len(cameras):
        log.warning("%s has only %d of the model's %d photographs", capture.source, len(views), len(cameras))
    photos = Photos(fitted(views, scene.device), scene.device, progress)
    return photos, None if corrections is None else Adjustments(*(part[rows] for part in corrections))
