"""The optimiser as kernels, whose step count and rate stay on the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.emitter import LARGEST_HALF
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, clamp, group_sums, spread, sqrt, to_float

_MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.99, 1e-20


class Parameter(NamedTuple):
    """Trainable values. Steps add to `gradient`, and the optimiser clears it."""

    value: Buffer
    gradient: Buffer
    rate: float = 1.0  # relative to the stage's
    is_table: bool = False  # whether it is (rows, features), of which a step reaches only some rows
    decay: Buffer = None  # (1,) of a table: this times its values is added to their gradient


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


class Optimiser:
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters, device = parameters, parameters[0].value.device
        self.clock = Clock(torch.zeros(1, device=device), torch.ones(2, device=device))
        self.moments = [
            torch.zeros((1, len(value)) if is_table else (2, value.numel()), device=device)
            for value, _, _, is_table, _ in parameters
        ]

    def set_rate(self, rate: float) -> None:
        self.clock.rate.fill_(rate)

    def step(self) -> None:
        tick(1, self.clock)
        for (value, gradient, rate, is_table, decay), moments in zip(self.parameters, self.moments, strict=True):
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
