"""The optimiser as kernels, whose step count and rate stay on the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.emitter import LARGEST_HALF
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, bit_mask, clamp, group_sums, lowest_bit, spread, sqrt, to_float
from rayloom.compute.team import Team

_MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.99, 1e-20
_MARKS_AT_ONCE = 64
_COLUMN_GROUPS, _SUM_DECAY, _LEAST_SUM = 8, 0.97, 1e-4


class Parameter(NamedTuple):
    """Trainable values. Steps add to `gradient`, and the optimiser clears it."""

    value: Buffer
    gradient: Buffer
    rate: Vector = 1.0  # relative to the stage's; with `touched`, it may be an array with one for each column
    is_table: bool = False  # whether it is (rows, features), of which a step reaches only some rows
    decay: Buffer = None  # (1,) of a table: this times its values is added to their gradient
    touched: Buffer = None  # of a table that is too large to sweep: steps mark the rows that they reach
    limits: tuple[float, float] = (-LARGEST_HALF, LARGEST_HALF)  # of such a table's values


class Clock(NamedTuple):
    rate: Buffer
    decays: Buffer  # the two decays, each to the power of the step count


@kernel
def tick(_: int, clock: Clock) -> None:
    clock.decays[0] *= _MEAN_DECAY
    clock.decays[1] *= _SQUARE_DECAY


@kernel
def adam(index: int, clock: Clock, rate: float, value: Buffer, gradient: Buffer, mean: Buffer, square: Buffer) -> None:
    slope = gradient[index]
    mean[index] = first = mean[index] + (1.0 - _MEAN_DECAY) * (slope - mean[index])
    square[index] = second = square[index] + (1.0 - _SQUARE_DECAY) * (slope * slope - square[index])
    rate *= clock.rate[0] * sqrt(1.0 - clock.decays[1]) / (1.0 - clock.decays[0])
    value[index] -= rate * first / sqrt(second + _EPSILON)
    gradient[index] = 0.0


@kernel
def row_rmsprop(
    index: int, clock: Clock, rate: float, decay: Buffer, value: Buffer, gradient: Buffer, square: Buffer
) -> None:
    """A table's step is bound by memory. With no momentum and one mean square for each row, it trains as well as
    with Adam, on an eighth of the state. A row with no gradient does not move."""
    slope, second = clamp(gradient[index], -LARGEST_HALF, LARGEST_HALF), square[index]
    if decay is not None:
        slope += decay[0] * value[index]
    squared = group_sums(slope * slope, second) * (to_float(len(second)) / to_float(len(slope)))
    square[index] = second = second + (1.0 - _SQUARE_DECAY) * (squared - second)
    scale = rate * clock.rate[0] * sqrt(1.0 - clock.decays[1]) / sqrt(second + _EPSILON)
    value[index] -= slope * spread(scale, slope)
    gradient[index] = 0.0


@kernel
def touched_adagrad(
    group: int,
    clock: Clock,
    rate: Vector,
    limits: Vector,
    touched: Buffer,
    value: Buffer,
    gradient: Buffer,
    square: Buffer,
) -> None:
    """A row is reached only some dozens of times, so its steps shrink with its own count, not the clock's."""
    marks = touched[group]
    left = bit_mask(marks != 0)
    if left != 0:
        touched[group] = 0
    while left != 0:
        row = group * len(marks) + lowest_bit(left)
        left &= left - 1
        slope = clamp(gradient[row], -LARGEST_HALF, LARGEST_HALF)
        square[row] = second = _SUM_DECAY * square[row] + group_sums(slope * slope, square[row])
        step = rate * slope * spread(clock.rate[0] / sqrt(second + _LEAST_SUM), slope)
        value[row], gradient[row] = clamp(value[row] - step, limits[0], limits[1]), 0.0


@kernel
def drain_rows(index: int, source: Buffer, target: Buffer) -> None:
    target[index] += source[index]
    source[index] = 0.0


def drain(source: Tensor, target: Tensor) -> None:
    """Moves one thread's sums of a gradient into the total."""
    rows = len(source) // math.gcd(len(source), devices.widest_vector(source.device))
    drain_rows(rows, source.view(rows, -1), target.view(rows, -1))


def no_marks(table: Tensor) -> Tensor:
    """A `touched` for its rows."""
    return torch.zeros(len(table) + -len(table) % _MARKS_AT_ONCE, dtype=torch.uint8, device=table.device)


def _moments_shape(parameter: Parameter) -> tuple[int, int]:
    if parameter.touched is not None:
        return len(parameter.value), _COLUMN_GROUPS
    return (1, len(parameter.value)) if parameter.is_table else (2, parameter.value.numel())


class Optimiser:
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters, device = parameters, parameters[0].value.device
        self.clock = Clock(torch.zeros(1, device=device), torch.ones(2, device=device))
        self.moments = [
            devices.large_zeros(*_moments_shape(each), dtype=torch.float32, device=device) for each in parameters
        ]

    def set_rate(self, rate: float) -> None:
        self.clock.rate.fill_(rate)

    def exchange(self, team: Team) -> None:
        """Sums the gradients of all processes. Of a table that is too large to sweep, only the touched rows travel."""
        plain = [each.gradient for each in self.parameters if each.touched is None and not each.is_table]
        if plain:  # one message, since each has a cost of its own
            sums = team.combine(torch.cat([gradient.flatten() for gradient in plain]))
            for gradient, part in zip(plain, sums.split([each.numel() for each in plain]), strict=True):
                gradient.copy_(part.view_as(gradient))
        for parameter in self.parameters:
            if parameter.touched is not None:
                rows = team.combine(parameter.touched, "max").nonzero().view(-1)
                parameter.gradient[rows] = team.combine(parameter.gradient[rows])
            elif parameter.is_table:
                team.combine(parameter.gradient)

    def step(self) -> None:
        tick(1, self.clock)
        for (value, gradient, rate, is_table, decay, touched, limits), moments in zip(
            self.parameters, self.moments, strict=True
        ):
            if touched is not None:
                marks = touched.view(-1, math.gcd(len(touched), devices.widest_vector(value.device)))
                touched_adagrad(len(marks), self.clock, rate, limits, marks, value, gradient, moments)
                continue
            row = value.shape[1] if is_table else 1
            rows = value.numel() // row
            count = rows // math.gcd(rows, max(1, devices.widest_vector(value.device) // row))
            tensors = (each.view(count, -1) for each in (value, gradient, *moments))
            if is_table:
                row_rmsprop(count, self.clock, rate, decay, *tensors)
            else:
                adam(count, self.clock, rate, *tensors)

    def state(self) -> dict[str, Tensor]:
        """Live tensors: copy into them to restore."""
        return {"decays": self.clock.decays} | {f"moments{index}": each for index, each in enumerate(self.moments)}
