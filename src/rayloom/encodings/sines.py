"""NeRF's positional encoding, sin(2^k pi x) and cos(2^k pi x), and its mean under a Gaussian (mip-NeRF, eq. 13)."""

import math
from typing import NamedTuple

import torch

from rayloom.compute.language import Buffer, Vector, exp, function, group_sums, spread
from rayloom.geometry.trigonometry import sine_of_turns

_TURN = 2 * math.pi


class Waves(NamedTuple):
    """One row each, with a lane for each result: for each input, its sines and then its cosines."""

    turns: Buffer  # for each unit of the input
    phases: Buffer

    @classmethod
    def of(cls, inputs: int, frequencies: int, device: torch.device) -> "Waves":
        turns = (2.0 ** torch.arange(frequencies) / 2).repeat(1, 2 * inputs)
        phases = torch.tensor([0, 0.25]).repeat_interleave(frequencies).repeat(1, inputs)
        return cls(turns.to(device), phases.to(device))


@function
def _angles(waves: Waves, values: Vector) -> Vector:
    turns = waves.turns[0]
    return spread(values, turns) * turns + waves.phases[0]


@function
def sines(waves: Waves, values: Vector) -> Vector:
    return sine_of_turns(_angles(waves, values))


@function
def sines_backward(waves: Waves, values: Vector, d_sines: Vector) -> Vector:
    return _TURN * group_sums(d_sines * waves.turns[0] * sine_of_turns(_angles(waves, values) + 0.25), values)


@function
def expected_sines(waves: Waves, mean: Vector, variance: Vector) -> Vector:
    turns = waves.turns[0]
    return sines(waves, mean) * exp((-0.5 * _TURN * _TURN) * turns * turns * spread(variance, turns))
