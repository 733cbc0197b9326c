"""A checkpoint is a model file with the rest of the training state added. It lies beside the model."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rayloom.captures.capture import Capture, View
from rayloom.errors import RayloomError
from rayloom.scene import model_file
from rayloom.scene.scene import stored_origin
from rayloom.training.loop import Loop
from rayloom.training.photos import Photos
from rayloom.training.stages import Budget, Job

_TEACHER = "teacher."
_OF_PHOTOGRAPHS = {"trainer.errors", "trainer.misses"}  # which only the process that holds a photograph knows


class Course(NamedTuple):
    """A method that is given no teacher trains one first, out of the same budget.

    Attributes:
        pupil: while that goes on, the method that is to follow, and the changes to its settings.
        own_teacher: whether there is such a teacher, at either time.
    """

    budget: Budget
    pupil: tuple[str, dict[str, float]] | None = None
    own_teacher: bool = False


def checkpoint_path(model: Path) -> Path:
    return model.parent / f"{model.name}.checkpoint"


def write_checkpoint(path: Path, loop: Loop, job: Job, course: Course, views: Sequence[View]) -> None:
    """All processes call this, and the leader writes. Any number of them can resume from it."""
    scene, state = loop.scene.contents(), loop.state()
    for name in sorted(_OF_PHOTOGRAPHS & state.tensors.keys()):
        state.tensors[name] = job.photos.merged(state.tensors[name])
    if not job.team.leads:
        return
    plan: dict[str, Any] = {
        "budget": dataclasses.asdict(job.budget),
        "seed": job.seed,
        "views": [view.name for view in views],
        "fingerprint": job.photos.fingerprint,
    }
    if course.own_teacher:
        plan |= {"whole_budget": dataclasses.asdict(course.budget), "pupil": course.pupil}
    if job.teacher is not None:
        plan["teacher"], tensors = job.teacher.contents()
        state.tensors.update({_TEACHER + name: tensor for name, tensor in tensors.items()})
    description = scene.description | {"checkpoint": plan | state.description}
    model_file.write(path, model_file.Contents(description, scene.tensors | state.tensors))


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path, self.contents = path, model_file.read(path)
        with model_file.understanding(path):
            self._state: dict[str, Any] = self.contents.description["checkpoint"]
            self.budget, self.seed, self.stage = (
                Budget(**self._state["budget"]),
                self._state["seed"],
                self._state["stage"],
            )
            self.space, self.history = stored_origin(self.contents)
            whole = self._state.get("whole_budget")
            self.course = Course(Budget(**whole), self._state["pupil"], True) if whole else Course(self.budget)

    @property
    def teacher(self) -> model_file.Contents | None:
        if "teacher" not in self._state:
            return None
        own = {name: tensor for name, tensor in self.contents.tensors.items() if name.startswith(_TEACHER)}
        return model_file.Contents(self._state["teacher"], {n.removeprefix(_TEACHER): t for n, t in own.items()})

    def views_in(self, capture: Capture) -> list[View]:
        """The views that training began with, at the size that they had then."""
        by_name, views = {view.name: view for view in capture.views}, []
        for name, camera in zip(self._state["views"], self.history.cameras, strict=True):
            if name not in by_name or not np.allclose(by_name[name].camera.pose, camera.pose, rtol=1e-12):
                raise self._other_capture()
            views.append(dataclasses.replace(by_name[name], camera=camera))
        return views

    def restore(self, loop: Loop, photos: Photos) -> None:
        if photos.fingerprint != self._state["fingerprint"]:
            raise self._other_capture()
        with model_file.understanding(self.path):
            loop.restore(self._state, self.contents.tensors)

    def _other_capture(self) -> RayloomError:
        return RayloomError(f"{self.path}: was trained on other photographs; give those, or start anew with --force")
