"""The one training loop."""

import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from rayloom.compute import devices, graphs
from rayloom.compute.team import SOLO, Team
from rayloom.errors import DivergedError
from rayloom.progress import Progress, Status
from rayloom.scene import model_file
from rayloom.scene.scene import Scene
from rayloom.training.optimiser import Optimiser
from rayloom.training.stages import Budget, Stage, Trainer

_CHECKPOINT_SECONDS = 5.0
_CHECKPOINT_SHARE = 0.02  # of the time, at most, on a slow disk
_SETTLING_STEPS, _SETTLING_SHARE = 256, 0.1
_RELAPSE, _NO_GAIN, _SMALL_ERROR, _LARGE_ERROR = 10.0, 0.8, 1e-3, 0.05

Watch = Callable[[Scene], None]


@dataclass
class Health:
    """Follows a stage's training error, which must stay finite, fall, and not return."""

    untrained: float = 0.0
    recent: float = 0.0
    best: float = 0.0
    steps: int = 0
    must_gain: bool = True

    def note(self, error: float, steps: int, progress: float) -> None:
        if not math.isfinite(error):
            raise _diverged("its error is not finite")
        if self.steps == 0:
            self.untrained = self.recent = self.best = error
        self.steps += steps
        self.recent += (error - self.recent) * min(1.0, max(steps / 64, 4 * steps / self.steps))
        self.best = min(self.best, self.recent)
        if self.steps > _SETTLING_STEPS and self.recent > _SMALL_ERROR:
            if self.must_gain and progress > _SETTLING_SHARE and self.recent > _NO_GAIN * self.untrained:
                raise _diverged("it fits no better than at the start")
            if self.recent > max(_RELAPSE * self.best, self.untrained / 4):
                raise _diverged(f"its error rose from {self.best:.2g} to {self.recent:.2g}")

    def check_result(self) -> None:
        """A short run may have gained little, but it cannot be far worse than no training."""
        if self.recent > max(2 * self.untrained, _LARGE_ERROR):
            raise _diverged("it fits worse than at the start")

    @property
    def psnr(self) -> float:
        return -10 * math.log10(max(self.recent, 1e-10))


def _diverged(symptom: str) -> DivergedError:
    return DivergedError(
        f"training diverged ({symptom}) and was not saved; set a lower rate, or check a capture's poses"
    )


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Within it, Ctrl-C and SIGTERM only set the event, so that they never land in the middle of a step or a save."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return
    before = {number: signal.signal(number, lambda *_: asked.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


class Loop:
    """Trains a scene through its stages. Building it compiles the current stage, outside the budget.

    In a team, each process has a whole copy of the scene. They sum their gradients, and agree on the clock.
    """

    def __init__(
        self, scene: Scene, stages: Sequence[Stage], budget: Budget, stage: int = 0, team: Team = SOLO
    ) -> None:
        self.scene, self.stages, self.budget, self.team = scene, stages, budget, team
        shares = [0.0, *itertools.accumulate(each.share for each in stages)]
        self._marks = [share / shares[-1] for share in shares]
        self._start(stage)

    def _start(self, stage: int) -> None:
        self.stage, self.health = stage, Health(must_gain=not self.stages[stage].refines)
        self.trainer: Trainer = self.stages[stage].start()
        self.optimiser = Optimiser(self.trainer.parameters)
        self._repeat = self._steps_together() if self.team.size > 1 else self._repeater(self._step)
        self._step_seconds: float | None = None
        devices.wait(self.scene.device)

    def _repeater(self, launch: Callable[[], None]) -> Callable[[int], None]:
        return graphs.repeater(launch, record=self.trainer.recordable)

    def _step(self) -> None:
        self.trainer.step()
        self._update()

    def _update(self) -> None:
        self.optimiser.step()
        self.trainer.after_update()

    def _steps_together(self) -> Callable[[int], None]:
        learn, update = self._repeater(self.trainer.step), self._repeater(self._update)

        def repeat(times: int) -> None:
            for _ in range(times):
                learn(1)
                self.optimiser.exchange(self.team)
                update(1)

        return repeat

    def run(
        self, stop: threading.Event, checkpoint: Callable[[], None], progress: Progress, watch: Watch | None = None
    ) -> None:
        """Returns when the budget is spent, or soon after `stop` is set. `watch` runs between bursts, off the clock."""
        history, checkpoint_due = self.scene.history, 0.0
        while (spent := self.budget.spent(history)) < 1 and not any(self.team.numbers(stop.is_set())):
            if spent >= self._marks[self.stage + 1]:
                self._start(self.stage + 1)
            began = time.perf_counter()
            if any(self.team.numbers(self.team.leads and began >= checkpoint_due)):
                checkpoint()
                ended = time.perf_counter()
                checkpoint_due = ended + max(_CHECKPOINT_SECONDS, (ended - began) / _CHECKPOINT_SHARE)
            self._burst(spent)
            if watch:
                watch(self.scene)
            progress(self._status())
        history.finished = spent >= 1
        self.health.check_result()

    def _status(self) -> Status:
        history = self.scene.history
        spent, figures = self.budget.spent(history), {"steps": history.steps, "PSNR": self.health.psnr}
        left = history.seconds * max(0, 1 / spent - 1) if history.seconds or spent >= 1 else None
        detail = f"{self.health.psnr:.1f} dB  {history.steps} steps"
        return Status("training", spent, detail, left, {**figures, **self.trainer.figures})

    def _burst(self, spent: float) -> None:
        history, began = self.scene.history, time.perf_counter()
        first, end = self._marks[self.stage : self.stage + 2]
        if self.budget.steps:
            steps_left = end * self.budget.steps - history.steps
        else:
            steps_left = (end - spent) * (self.budget.seconds or 0) / max(self._step_seconds or 0, 1e-9)
        # A stage's first step runs alone, to measure the error that training must beat.
        steps = max(1, min(self.trainer.burst, math.ceil(steps_left))) if self.health.steps else 1
        progress = (spent - first) / (end - first)
        self.optimiser.set_rate(self.trainer.plan(progress, history.steps))
        self._repeat(steps)
        self.health.note(self.team.numbers(self.trainer.review(), how="mean")[0], steps, progress)
        devices.wait(self.scene.device)
        # The first burst pays for whatever compiles or loads on first use.
        seconds = 0.0 if self._step_seconds is None else time.perf_counter() - began
        (seconds,) = self.team.numbers(seconds, how="max")
        history.steps, history.seconds = history.steps + steps, history.seconds + seconds
        self._step_seconds = seconds / steps

    def state(self) -> model_file.Contents:
        tensors = _prefixed("optimiser", self.optimiser.state()) | _prefixed("trainer", self.trainer.state())
        return model_file.Contents({"stage": self.stage, "health": asdict(self.health)}, tensors)

    def restore(self, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.health = Health(**description["health"])
        for name, tensor in _prefixed("optimiser", self.optimiser.state()).items():
            tensor.copy_(model_file.expect(tensors, name, *tensor.shape))
        self.trainer.restore({name.removeprefix("trainer."): tensor for name, tensor in tensors.items()})
