"""One run of training: begun or resumed, with its teacher first if it needs one, and saved at its end."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rayloom.api.models import METHODS, find_method, open_scene
from rayloom.api.requests import Interrupted, checked_seed, wants_paper
from rayloom.api.teachers import check_teacher, corrections_for, open_teacher
from rayloom.captures.capture import Capture, View
from rayloom.captures.surfaces import read_surface
from rayloom.captures.tracks import tracks_of
from rayloom.compute import devices
from rayloom.errors import DivergedError, RayloomError
from rayloom.files import FilePath, remove_leftovers
from rayloom.progress import Progress, Status, log
from rayloom.scene import model_file
from rayloom.scene.scene import History, Scene
from rayloom.training.bounds import Bounds
from rayloom.training.checkpoint import Checkpoint, Course, checkpoint_path, write_checkpoint
from rayloom.training.loop import Loop, Watch, deferred_interrupt
from rayloom.training.photos import Photos
from rayloom.training.placement import describe, find_space, surface_points
from rayloom.training.settings import checked
from rayloom.training.stages import Budget, Job
from rayloom.volume.volume_scene import VolumeScene

_TYPICAL_PIXELS = 64e6  # 100 photographs of 800×800
_TEACHING_METHOD = next(iter(METHODS))
_ABOUT_THE_CAPTURE = ("depth", "tolerance", "exposure", "poses")  # settings that hold for a teacher too


class Recipe(NamedTuple):
    """What the caller asked for."""

    method: str
    budget: Budget | None
    changes: dict[str, float]
    seed: int
    teacher: VolumeScene[Any, Any] | None = None
    surface: NDArray[np.float64] | None = None
    meshes: Path | None = None  # a folder of tracked ones

    @classmethod
    def checked(
        cls, name: str, budget: Budget | None, preset: str | None, settings: Mapping[str, float | str] | None, seed: int
    ) -> "Recipe":
        method = find_method(name)
        changes = checked(method.settings, {**(method.paper if wants_paper(preset) else {}), **(settings or {})})
        return cls(name, budget, changes, checked_seed(seed))

    def starting_from(
        self, teacher: Scene | FilePath | None, surface: FilePath | None, device: torch.device
    ) -> "Recipe":
        method = find_method(self.method)
        if surface is not None and not method.takes_surface:
            raise RayloomError(f"{self.method} does not start from a surface; leave it out, or choose nsvf or mvp")
        if teacher is not None and not method.teacher_share:
            pupils = ", ".join(name for name in METHODS if find_method(name).teacher_share)
            raise RayloomError(f"{self.method} takes no teacher; leave it out, or choose one of {pupils}")
        tracked = surface is not None and method.takes_tracks and os.path.isdir(surface)  # noqa: PTH112
        return self._replace(
            teacher=None if teacher is None else open_teacher(teacher, device),
            surface=None if surface is None or tracked else read_surface(Path(surface)),
            meshes=Path(surface) if surface is not None and tracked else None,
        )

    def check_fits(self, capture: Capture) -> None:
        takes = find_method(self.method).takes
        if capture.members and takes == "capture":
            raise RayloomError(
                f"{capture.source}: is a folder of {capture.members} captures; give one of them, or learn a prior "
                "from all with --method lfn or pixelnerf"
            )
        if not capture.members and takes == "family":
            raise RayloomError(
                f"{capture.source}: is one capture, and {self.method} learns from a folder of many; give such a "
                "folder, or use rayloom reconstruct with a prior"
            )
        if capture.members and self.teacher:
            raise RayloomError(f"{capture.source}: a folder of captures takes no teacher; leave it out")


class Run(NamedTuple):
    loop: Loop
    job: Job
    course: Course
    views: Sequence[View]

    def complete(self, model: Path | None, progress: Progress, watch: Watch | None) -> Scene:
        """Raises `Interrupted` after Ctrl-C."""
        if self.course.pupil is None:
            return self._train(model, progress, watch)
        method, changes = self.course.pupil
        teacher = self._train(model, lambda status: progress(status._replace(task="teacher")), watch)
        progress(Status("preparing", 0, method))
        job = _taught(self.job._replace(resuming=False), teacher, self.views)
        job = job._replace(budget=self.course.budget.after(self.job.budget))
        run = Run(_loop(method, changes, job), job, self.course._replace(pupil=None), self.views)
        progress(Status("preparing", 1))
        return run.complete(model, progress, watch)

    def _train(self, model: Path | None, progress: Progress, watch: Watch | None) -> Scene:
        def checkpoint() -> None:
            if model:
                write_checkpoint(checkpoint_path(model), *self)

        scene, history, own = self.loop.scene, self.loop.scene.history, model if self.job.team.leads else None
        with deferred_interrupt() as stop:
            try:
                self.loop.run(stop, checkpoint, progress, watch)
                scene.contents()  # raises if a value is not finite
            except DivergedError:
                if own and history.seconds < 60:  # too young to be worth blocking the next attempt
                    checkpoint_path(own).unlink(missing_ok=True)
                raise
            if self.course.pupil and not any(self.job.team.numbers(stop.is_set())):
                return scene
            history.finished &= self.course.pupil is None
            if not history.finished:
                checkpoint()
            elif self.course.own_teacher:
                history.steps += self.job.taught_by.history.steps
                history.seconds += self.job.taught_by.history.seconds
            self.job.team.led(lambda: _save(scene, own) if own else None)
        if not history.finished:
            raise Interrupted(scene)
        return scene


def _save(scene: Scene, model: Path) -> None:
    scene.save(model)
    if scene.history.finished:
        checkpoint_path(model).unlink(missing_ok=True)
        remove_leftovers(checkpoint_path(model))
        remove_leftovers(model)


def _default_budget(photos: Photos, *, bounded: bool) -> Budget:
    if photos.members:
        return Budget(seconds=150 if devices.is_gpu(photos.device) else 600)
    size = min(max(math.sqrt(photos.pixel_count / _TYPICAL_PIXELS), 1 if photos.moving else 0.25), 2)
    return Budget(seconds=round((15 if devices.is_gpu(photos.device) else 60) * size * (1 if bounded else 2)))


def _taught(job: Job, teacher: Scene, views: Sequence[View]) -> Job:
    return job._replace(teacher=open_teacher(teacher, job.photos.device), corrections=corrections_for(teacher, views))


def _loop(name: str, changes: Mapping[str, float], job: Job) -> Loop:
    method = find_method(name)
    settings = dataclasses.asdict(method.defaults(job)) | dict(changes)
    settings = json.loads(job.team.led(json.dumps(settings).encode))  # defaults follow a machine's cores
    history = History(name, settings, job.photos.cameras)
    if job.photos.members:
        history.other_cameras = job.photos.cameras[: len(job.photos.members[0].views)]
    scene = method.create(history, job)
    return Loop(scene, method.stages(scene, job), job.budget, team=job.team)


def begun(recipe: Recipe, capture: Capture, photos: Photos, views: Sequence[View]) -> Run:
    if recipe.teacher:
        check_teacher(recipe.teacher, capture)
    bounds, points = Bounds(photos), surface_points(capture)
    space = recipe.teacher.space if recipe.teacher else find_space(capture, bounds, points)
    log.info("%s", describe(space))
    budget = recipe.budget or _default_budget(photos, bounded=space.bounded)
    surface = None if recipe.surface is None else space.normalise(recipe.surface)
    job = Job(photos, bounds, space, budget, recipe.seed, surface=surface, landmarks=space.normalise(points))
    if find_method(recipe.method).takes_tracks and recipe.surface is None:
        tracks = tracks_of(capture, recipe.meshes, views)
        job = job._replace(tracks=None if tracks is None else space.normalise(tracks))
    if recipe.teacher:
        job = _taught(job, recipe.teacher, views)
    elif (share_for := find_method(recipe.method).teacher_share) and (share := share_for(job)):
        job, course = job._replace(budget=budget.part(share)), Course(budget, (recipe.method, recipe.changes), True)
        shared = {name: value for name, value in recipe.changes.items() if name in _ABOUT_THE_CAPTURE}
        return Run(_loop(_TEACHING_METHOD, shared, job), job, course, views)
    return Run(_loop(recipe.method, recipe.changes, job), job, Course(budget), views)


def resumed(saved: Checkpoint, recipe: Recipe, photos: Photos, views: Sequence[View]) -> Run:
    budget, settings = saved.course.budget, saved.course.pupil[1] if saved.course.pupil else saved.history.settings
    if (recipe.budget or budget) != budget or not recipe.changes.items() <= settings.items():
        log.warning("resuming with the budget (%s) and the settings that training began with", budget)
    job = Job(photos, Bounds(photos), saved.space, saved.budget, saved.seed, resuming=True)
    if saved.teacher:
        job = _taught(job, open_scene(saved.path, saved.teacher, photos.device), views)
    scene = open_scene(saved.path, saved.contents, photos.device)
    with model_file.understanding(saved.path):
        loop = Loop(scene, find_method(scene.history.method).stages(scene, job), job.budget, saved.stage, job.team)
    saved.restore(loop, photos)
    return Run(loop, job, saved.course, views)
