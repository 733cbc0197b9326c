"""The scene that another method learns from, when the user gives it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rayloom.api.evaluate import pose_finder, unseen
from rayloom.api.models import load, open_scene
from rayloom.captures.capture import Capture, View
from rayloom.errors import RayloomError
from rayloom.files import FilePath
from rayloom.progress import log
from rayloom.scene.scene import Adjustments, Scene
from rayloom.signals.fitted import named
from rayloom.volume.volume_scene import VolumeScene


def open_teacher(given: Scene | FilePath, device: torch.device) -> VolumeScene[Any, Any]:
    scene = given if isinstance(given, Scene) else load(given, device=device)
    if not isinstance(scene, VolumeScene):
        raise RayloomError(f"{named(scene)} has no field to learn from; train a teacher with ngp, or give none")
    if scene.moves:
        raise RayloomError("a scene that moves cannot be a teacher; give a still one, or none")
    if not scene.history.finished:
        log.warning("the teacher's training is unfinished; train --resume would give more to learn from")
    return scene if scene.device == device else open_teacher(open_scene(Path(), scene.contents(), device), device)


def check_teacher(teacher: Scene, capture: Capture) -> None:
    """It must show this capture, and must not pass on what `eval` will ask for."""
    if not teacher.history.cameras or len(unseen(teacher, capture.training)) == len(capture.training):
        raise RayloomError(
            f"{capture.source}: the teacher was trained on other photographs; give its own, or no teacher"
        )
    trained_on = {view.camera.pose.tobytes() for view in capture.training}
    scored = [view for view in capture.held_out if view.camera.pose.tobytes() not in trained_on]
    if known := len(scored) - len(unseen(teacher, scored)):
        raise RayloomError(
            f"{capture.source}: the teacher has seen {known} of the held-out views, which would raise their scores; "
            "train it with the same --hold-out"
        )


def corrections_for(teacher: Scene, views: Sequence[View]) -> Adjustments | None:
    """What the teacher found wrong with each of these photographs; nothing, for those that it did not have."""
    if (known := teacher.history.corrections) is None:
        return None
    rows = [next(iter(found), -1) for found in map(pose_finder(teacher), views)]
    return Adjustments(*(torch.cat([part, torch.zeros_like(part[:1])])[rows] for part in known))
