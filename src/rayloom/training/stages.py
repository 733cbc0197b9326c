"""What the training loop knows of a method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.team import Team
from rayloom.errors import RayloomError
from rayloom.geometry.space import Space
from rayloom.scene.scene import Adjustments, History, Scene
from rayloom.training.bounds import Bounds
from rayloom.training.optimiser import Parameter
from rayloom.training.photos import Photos
from rayloom.volume.volume_scene import VolumeScene

MAX_SECONDS, MAX_STEPS, MAX_SEED = 30 * 86400, 10**9, 2**32 - 1

_USUAL_SAMPLES, _CPU_STEP_SAMPLES, _GPU_STEP_SAMPLES = 600e6, 40e3, 1e6  # that a small network could have had
_WARM_UP_SHARE, _DECAY_SHARE, _LAST_RATE_SHARE = 0.1, 0.5, 0.01


def decayed(progress: float) -> float:
    """The share of its highest learning rate that a stage has, `progress` into it."""
    return min(1, _LAST_RATE_SHARE + (1 - progress) / _DECAY_SHARE)


def warmed(progress: float) -> float:
    """The same, for a stage whose new optimiser would otherwise jolt what the one before has learned."""
    return min(_LAST_RATE_SHARE + progress / _WARM_UP_SHARE, decayed(progress))


@dataclass(frozen=True)
class Budget:
    """Seconds of optimisation, or steps."""

    seconds: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if (self.seconds is None) == (self.steps is None):
            raise RayloomError("a budget is either seconds or steps; give only one of them")
        if self.seconds is not None and not 0 < self.seconds <= MAX_SECONDS:
            raise RayloomError(f"cannot train for {self.seconds} seconds; choose more than 0, up to {MAX_SECONDS}")
        if self.steps is not None and not 0 < self.steps <= MAX_STEPS:
            raise RayloomError(f"cannot train for {self.steps} steps; choose a whole number from 1 to {MAX_STEPS}")

    def spent(self, history: History) -> float:
        """The share of it that a scene has had."""
        return history.steps / self.steps if self.steps else history.seconds / (self.seconds or 1)

    def part(self, share: float) -> "Budget":
        return Budget(steps=max(round(share * self.steps), 1)) if self.steps else Budget(share * (self.seconds or 0))

    def after(self, part: "Budget") -> "Budget":
        """What is left, and a step at least."""
        if self.steps:
            return Budget(steps=max(self.steps - (part.steps or 0), 1))
        return Budget((self.seconds or 0) - (part.seconds or 0))

    def __str__(self) -> str:
        return f"{self.steps} steps" if self.steps else f"{self.seconds:g} s"


class Job(NamedTuple):
    """What a method is given to train on."""

    photos: Photos
    bounds: Bounds
    space: Space
    budget: Budget
    seed: int
    resuming: bool = False  # the scene comes from a checkpoint, and the trainer's `restore` will follow
    surface: NDArray[np.float64] | None = None  # (points, 3) in normalised space, where the user says that things are
    landmarks: NDArray[np.float64] | None = None  # the same, where the capture says that some are; not on resuming
    tracks: NDArray[np.float64] | None = None  # (moments, points, 3) the same, on tracked meshes; not on resuming
    teacher: VolumeScene[Any, Any] | None = None  # in the same space
    corrections: Adjustments | None = None  # what the teacher found wrong with the photographs

    @property
    def taught_by(self) -> VolumeScene[Any, Any]:
        if self.teacher is None:
            raise ValueError("its teacher is missing")
        return self.teacher

    @property
    def team(self) -> Team:
        return self.photos.team

    @property
    def stream(self) -> int:
        """Where this process's random rays begin; `seed` is for what all processes must draw alike."""
        return self.seed * 0x2545F491 + self.team.rank * 0x3C6EF372

    @property
    def sample_rate(self) -> float:
        return devices.sample_rate(self.photos.device) * self.team.size

    @property
    def effort(self) -> float:
        """The work that the budget allows on its devices; 1 is two minutes on two cores."""
        device = self.photos.device
        steps = (self.budget.steps or 0) * (_GPU_STEP_SAMPLES if devices.is_gpu(device) else _CPU_STEP_SAMPLES)
        return (steps + (self.budget.seconds or 0) * self.sample_rate) / _USUAL_SAMPLES


class Trainer(Protocol):
    """One stage at work. Between `plan` and `review`, the loop repeats `step`, the optimiser and `after_update`."""

    parameters: Sequence[Parameter]
    burst: int  # the most steps in one burst
    recordable: bool  # whether `step` and `after_update` only launch kernels, and so can be one graph

    @property
    def figures(self) -> Mapping[str, float]:
        """Counts for each ray of the last burst, by name."""

    def plan(self, progress: float, steps: int) -> float:
        """Prepares a burst, `progress` (0 to 1) into the stage and `steps` into training. Returns the learning rate."""

    def step(self) -> None:
        """Adds one batch's gradient to the parameters'."""

    def after_update(self) -> None: ...

    def review(self) -> float:
        """Learns from a burst. Returns its mean squared error on the photographs."""

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint needs, beside the scene and the optimiser."""

    def restore(self, state: Mapping[str, Tensor]) -> None: ...


class Stage(NamedTuple):
    """`start` is called when the stages before have had their `share` of the budget."""

    share: float
    start: Callable[[], Trainer]
    refines: bool = False  # whether it starts from a good scene, and so need not gain much


class Method(NamedTuple):
    """A way to make scenes.

    Attributes:
        settings: a frozen dataclass of `setting`s.
        defaults: the settings that suit a job.
        create: an untrained scene. Its history holds the settings, as it does for `restore` and `stages`.
        restore: a scene from stored tensors; raises ValueError if they do not fit.
        paper: the settings that its paper has, as far as they are not the defaults.
        takes_surface: whether it can start from a job's `surface`.
        takes_tracks: whether it can follow a job's `tracks`.
        takes: what it learns from: one "capture", a "family" of them, or "either".
        teacher_share: of a method that takes a teacher, the share of the budget for training one if none is given.
            Zero, if it can do without.
    """

    summary: str
    settings: type
    defaults: Callable[[Job], Any]
    create: Callable[[History, Job], Scene]
    restore: Callable[[History, Space, Mapping[str, Tensor], torch.device], Scene]
    stages: Callable[[Any, Job], list[Stage]]
    paper: Mapping[str, float]
    takes_surface: bool = False
    takes_tracks: bool = False
    takes: Literal["capture", "family", "either"] = "capture"
    teacher_share: Callable[[Job], float] | None = None
