"""What a signal gives to be fitted, what a method makes of that, and the trainer that joins them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices, graphs
from rayloom.compute.counters import count_up
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Function, Vector, dot, function, select, to_float, to_int, uniform, vector
from rayloom.scene.scene import History
from rayloom.signals.fitted import Fitted
from rayloom.signals.regression import Domain, Regressor
from rayloom.training.optimiser import Parameter
from rayloom.training.settings import setting
from rayloom.training.stages import Budget

Kind = Literal["image", "mesh", "volume"]

GROUP = 8  # a shard's rows are a multiple of this

_WARM_UP_STEPS, _LAST_RATE = 32, 0.01
_STEP_SAMPLES = {"cpu": 2**13, "cuda": 2**18}


@dataclass(frozen=True)
class FitSettings:
    batch: int = setting(2**13, 64, 2**23, "samples in each step")
    rate: float = setting(0.01, 1e-6, 1, "the highest learning rate")


@dataclass(frozen=True)
class NoSettings:
    pass


class Batch(NamedTuple):
    """Rows `first` and on of a batch of `total`. A target of NaN asks for nothing.

    Attributes:
        weights: of each row's loss. They stay 1 unless the source draws unevenly.
        errors: each row's loss, without its weight.
    """

    positions: Buffer
    targets: Buffer
    weights: Buffer
    errors: Buffer
    seed: Buffer
    first: int
    total: int

    @classmethod
    def zeros(cls, domain: Domain, rows: int, seed: Tensor, first: int, total: int) -> "Batch":
        widths = domain.dimensions, domain.channels
        positions, targets = (torch.zeros(rows, width, device=seed.device) for width in widths)
        return cls(positions, targets, positions.new_ones(rows), positions.new_zeros(rows), seed, first, total)


@function
def stratified(batch: Batch, row: int, count: int, group: int) -> int:
    """One of `count` things, at random from the share of this row's `group` of rows. A batch reads them in order."""
    index = batch.first + row
    within = to_int(uniform(batch.seed[0], index, vector(0)).x * 2.0**24)
    return (index // group * count + (within * count >> 24)) // (batch.total // group)


@function
def squared_loss(value: Vector, target: Vector) -> tuple[Vector, Vector]:
    """The loss in each channel, and its slope, up to a factor."""
    error = value - target
    return error * error, error


class Source(ABC):
    """A signal, as read from a file.

    Attributes:
        resolution: how many values along its longest side can differ.
        loss: a function like `squared_loss`.
    """

    kind: ClassVar[Kind]
    settings: ClassVar[type] = NoSettings
    loss: ClassVar[Function] = squared_loss
    domain: Domain
    resolution: int

    def __init__(self, path: Path, device: torch.device) -> None:
        self.path, self.device = path, device

    def defaults(self, job: "FitJob") -> dict[str, float]:
        """Of its own settings."""
        return {}

    def prepare(self, settings: Any, seed: int) -> None:  # noqa: B027
        """Work before the first batch, which counts against the budget."""

    def cells(self, side: int) -> Tensor | None:
        """(side, side, side), true where there is something to learn; None for everywhere."""
        return None

    @abstractmethod
    def draw(self, batch: Batch) -> None:
        """Fills it, with kernels alone."""

    def remember(self, batches: Sequence[Batch]) -> None:  # noqa: B027
        """Sees their errors, with kernels alone."""

    def adapt(self) -> None:  # noqa: B027
        """Between bursts of steps."""

    @abstractmethod
    def scene(self, regressor: Regressor, history: History) -> Fitted: ...

    @abstractmethod
    def score(self, scene: Any) -> dict[str, float]: ...


class FitJob(NamedTuple):
    source: Source
    budget: Budget
    seed: int

    @property
    def samples(self) -> float:
        """About how many a small network can learn from within the budget."""
        device = self.source.device
        steps, seconds = self.budget.steps or 0, self.budget.seconds or 0
        return steps * _STEP_SAMPLES[device.type] + seconds * devices.sample_rate(device)

    def batch(self, cost: float = 1) -> int:
        """For a network that takes `cost` times as long as a small one."""
        device = self.source.device
        usual = _STEP_SAMPLES[device.type] * max(devices.workers(device) // 4, 1)
        return max(round(usual / cost), 512 * devices.workers(device))


class SignalMethod(NamedTuple):
    """A way to represent signals.

    Attributes:
        settings: a frozen dataclass that extends `FitSettings`.
        defaults: those of its values that suit a job better.
        create: an untrained regressor, from settings, a source and a generator on the CPU.
        restore: one from settings and stored tensors; raises ValueError if they do not fit.
        paper: its paper's settings, for each kind of signal that it takes.
    """

    summary: str
    settings: type
    defaults: Callable[[FitJob], Mapping[str, float]]
    create: Callable[[Any, Source, torch.Generator], Regressor]
    restore: Callable[[Any, Domain, Mapping[str, Tensor], torch.device], Regressor]
    paper: Mapping[Kind, Mapping[str, float]]


@kernel
def compare_values(row: int, batch: Batch, values: Buffer, loss: Function, d_values: Buffer) -> None:
    """A NaN on either side teaches nothing."""
    error, slope = loss(values[row], batch.targets[row])
    known = error == error
    d_values[row] = select(known, batch.weights[row] * slope, 0.0)
    batch.errors[row] = dot(select(known, error, 0.0), 1.0) / to_float(len(error))


class SignalTrainer:
    """On the CPU, each thread takes a part of the batch from drawing it to its gradients."""

    burst = 16

    def __init__(self, regressor: Regressor, settings: FitSettings, job: FitJob) -> None:
        self.regressor, self.source, self.rate = regressor, job.source, settings.rate
        self.parameters: Sequence[Parameter] = regressor.parameters
        self.figures: dict[str, float] = {}
        self.recordable, device = regressor.recordable and not regressor.uses_autograd, regressor.device
        self._seed = torch.tensor([job.seed * 1_000_003 % 2**31], dtype=torch.int32, device=device)
        shards = devices.workers(device)
        rows = GROUP * math.ceil(settings.batch / shards / GROUP)
        self._batches = [
            Batch.zeros(regressor.domain, rows, self._seed, n * rows, shards * rows) for n in range(shards)
        ]
        self._passes = [regressor.bind(batch.positions, training=True) for batch in self._batches]
        self._progress = 0.0

    def plan(self, progress: float, steps: int) -> float:
        self._progress = progress
        return self.rate * min((steps + 1) / _WARM_UP_STEPS, 1) * max(min(1.5 * (1 - progress), 1), _LAST_RATE)

    def step(self) -> None:
        count_up(1, self._seed)
        if self.regressor.recordable:
            graphs.each(range(len(self._passes)), self._learn)
        else:
            for shard in range(len(self._passes)):
                self._learn(shard)
        self.regressor.collect(self._passes)
        self.source.remember(self._batches)

    def _learn(self, shard: int) -> None:
        batch, bound = self._batches[shard], self._passes[shard]
        self.source.draw(batch)
        bound.forward(len(batch.errors))
        for head in bound.heads:
            compare_values(len(batch.errors), batch, head.values, type(self.source).loss, head.d_values)
        bound.backward()

    def after_update(self) -> None:
        self.regressor.after_update()

    def review(self) -> float:
        errors = [batch.weights * batch.errors for batch in self._batches]
        self.regressor.adapt(self._passes, errors, self._progress)
        self.source.adapt()
        sound = all(decoder.weights.isfinite().all() for decoder in self.regressor.decoders)
        return float(torch.cat(errors).mean()) if sound else math.nan

    def state(self) -> dict[str, Tensor]:
        return {"seed": self._seed}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._seed.copy_(state["seed"])
