"""Instant-NGP's multiresolution hash encoding (section 3), in two or three dimensions."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute import graphs
from rayloom.compute.arguments import Constant
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    accumulate,
    clamp,
    dot,
    function,
    select,
    spread,
    to_float,
    to_int,
)

PRIMES = (1, 2654435761, 805459861)
INITIAL_SPREAD = 1e-4


class Level(NamedTuple):
    """One level as scalars, or all of them as the lanes of vectors."""

    scale: Vector
    side: Vector  # vertices along each axis of a dense level, which has a row for each; 0 for a hashed one
    entries: Vector
    first: Vector


class Column(NamedTuple):
    """One level's features: every `stride`-th of the rows, from `offset` on."""

    rows: Buffer
    stride: int
    offset: int


@function
def all_levels(levels: Level) -> Level:
    return Level(levels.scale[0], levels.side[0], levels.entries[0], levels.first[0])


@function
def along_axis(level: Level, coordinate: float, upper: Vector) -> tuple[Vector, Vector]:
    """The lower or upper vertex beside a coordinate, and its linear weight."""
    scaled = coordinate * level.scale + 0.5
    cell = to_int(scaled)
    fraction = scaled - to_float(cell)
    return cell + upper, select(upper == 1, fraction, 1.0 - fraction)


@function
def corner_of(level: Level, position: Vector, corner: Vector) -> tuple[Vector, Vector]:
    """The table row and the weight of a corner of the cell around a position; bit k of `corner` is its side on axis k.

    Either the levels or the corners are a vector, whichever suits the caller.
    """
    x, weight = along_axis(level, position.x, corner & 1)
    y, y_weight = along_axis(level, position.y, corner >> 1 & 1)
    dense, hashed, weight = x + y * level.side, x ^ y * PRIMES[1], weight * y_weight
    if len(position) == 3:
        z, z_weight = along_axis(level, position[len(position) - 1], corner >> 2 & 1)
        dense, hashed, weight = dense + z * (level.side * level.side), hashed ^ z * PRIMES[2], weight * z_weight
    dense = select(dense < level.entries, dense, dense - level.entries)
    return level.first + select(level.side > 0, dense, hashed & level.entries - 1), weight


@function
def weighted(table: Buffer, rows: Vector, weights: Vector) -> Vector:
    features = table[rows]
    return spread(weights, features) * features


@function
def four_corners(level: Level, table: Buffer, position: Vector, first: int) -> Vector:
    """Their weighted features, summed. Written out, since LLVM finds the loop too large to unroll."""
    return (
        weighted(table, *corner_of(level, position, first))
        + weighted(table, *corner_of(level, position, first + 1))
        + weighted(table, *corner_of(level, position, first + 2))
        + weighted(table, *corner_of(level, position, first + 3))
    )


@kernel
def interpolate(point: int, levels: Level, table: Buffer, positions: Buffer, features: Buffer) -> None:
    position, level = clamp(positions[point], 0.0, 1.0), all_levels(levels)
    result = four_corners(level, table, position, 0)
    features[point] = result + four_corners(level, table, position, 4) if len(position) == 3 else result


@kernel
def scatter(
    index: int, level: Level, corners: Buffer, positions: Buffer, points: Buffer, d_features: Column, d_table: Buffer
) -> None:
    point = index if points is None else points[index]
    rows, weights = corner_of(level, clamp(positions[point], 0.0, 1.0), corners[0])
    gradient = d_features.rows[index * d_features.stride + d_features.offset]
    for corner in range(len(rows)):
        accumulate(d_table, rows[corner], weights[corner] * gradient)


@kernel
def position_gradient(
    point: int, levels: Level, table: Buffer, positions: Buffer, d_features: Buffer, d_positions: Buffer
) -> None:
    position, level = positions[point], all_levels(levels)
    inside = clamp(position, 0.0, 1.0)
    for axis in range(len(position)):
        slope = 0.0
        for corner in range(1 << len(position)):
            # The weights of two corners that face each other along the axis add up to that of the other axes.
            rows, weights = corner_of(level, inside, corner)
            weights = (weights + corner_of(level, inside, corner ^ 1 << axis)[1]) * level.scale
            change = dot(weighted(table, rows, weights), d_features[point])
            slope += change if corner >> axis & 1 else -change
        d_positions[point, axis] = slope if position[axis] == inside[axis] else 0.0


class HashGrid:
    """Where each level lies in one (entries, features) table, as in tiny-cuda-nn, and the kernels that use it."""

    def __init__(
        self,
        dimensions: int,
        *,
        levels: int,
        features: int,
        log2_entries: int,
        coarsest: int,
        finest: int,
        height: float = 1,
    ) -> None:
        """No position may exceed `height` in its last coordinate: dense levels have no rows beyond it."""
        if dimensions not in (2, 3) or not (1 <= levels <= 32 and 1 <= features <= 16 and 3 <= log2_entries <= 26):
            raise ValueError(
                "a hash grid has 2 or 3 dimensions, up to 32 levels and 16 features, and 2^3 to 2^26 entries"
            )
        if not (2 <= coarsest <= 2**20 and 2 <= finest <= 2**20):
            raise ValueError("a hash grid's levels have from 2 to 2^20 vertices a side")
        coarsest = min(coarsest, finest)
        growth = (finest / coarsest) ** (1 / max(levels - 1, 1))
        self.scales = [round(coarsest * growth**level - 1.0, 4) for level in range(levels)]
        self.sides = [math.ceil(scale) + 1 for scale in self.scales]
        vertices = [side ** (dimensions - 1) * min(math.ceil(side * height) + 2, side) for side in self.sides]
        self.entries = [min(-(-count // 8) * 8, 2**log2_entries) for count in vertices]
        self.dense = sum(count <= 2**log2_entries for count in vertices)
        self.dimensions, self.features, self.width = dimensions, features, levels * features
        self.shape = (sum(self.entries), features)
        sides = [side if level < self.dense else 0 for level, side in enumerate(self.sides)]
        firsts = itertools.accumulate(self.entries[:-1], initial=0)
        self._levels = [Level(*row) for row in zip(self.scales, sides, self.entries, firsts, strict=True)]
        self._tensors: dict[torch.device, tuple[Level, Tensor]] = {}

    def initial_table(self, generator: torch.Generator | None = None) -> Tensor:
        return torch.empty(self.shape).uniform_(-INITIAL_SPREAD, INITIAL_SPREAD, generator=generator)

    def _on(self, device: torch.device) -> tuple[Level, Tensor]:
        """The levels as one row each of four tensors, and the corners' numbers as one row."""
        if device not in self._tensors:
            kinds = (torch.float32, torch.int32, torch.int32, torch.int32)
            columns = zip(zip(*self._levels, strict=True), kinds, strict=True)
            levels = Level._make(torch.tensor([column], dtype=kind, device=device) for column, kind in columns)
            self._tensors[device] = levels, torch.arange(2**self.dimensions, dtype=torch.int32, device=device)[None]
        return self._tensors[device]

    def encode(self, over: int | Tensor, table: Tensor, positions: Tensor, features: Tensor) -> None:
        """Fills `features` (points, width) for `positions` (points, dimensions) in the unit cube."""
        interpolate(over, self._on(table.device)[0], table, positions, features)

    def add_table_gradient(
        self, batches: Sequence[tuple[int | Tensor, Tensor, Tensor | None, Tensor]], d_table: Tensor
    ) -> None:
        """Each batch is (over, positions, points, d_features), with row i of d_features at `positions[points[i]]`."""
        corners, count = self._on(d_table.device)[1], len(self._levels)

        def add_level(level: int) -> None:
            known = self._levels[level]._replace(side=self._levels[level].side or Constant(0))  # compiled as hashed
            for over, positions, points, d_features in batches:
                column = Column(d_features.view(-1, self.features), count, level)
                scatter(over, known, corners, positions, points, column, d_table)

        graphs.each(reversed(range(count)), add_level)  # the dearest first

    def write_position_gradient(self, table: Tensor, positions: Tensor, d_features: Tensor, result: Tensor) -> None:
        position_gradient(len(positions), self._on(table.device)[0], table, positions, d_features, result)
