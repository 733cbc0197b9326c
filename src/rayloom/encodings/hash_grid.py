"""Instant-NGP's multiresolution hash encoding (section 3), in two or three dimensions."""

import math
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
    corner_products,
    corner_sums,
    corner_xors,
    dot,
    function,
    select,
    to_int,
    zeros_like,
)

PRIMES = (1, 2654435761, 805459861)
INITIAL_SPREAD = 1e-4


class Levels(NamedTuple):
    """One row for each level. The first `dense` levels have a table entry for every vertex; the rest are hashed."""

    scale: Buffer
    strides: Buffer
    first: Buffer
    entries: Buffer
    axes: Buffer  # the identity matrix
    dense: Buffer
    number: Buffer


@function
def locate(levels: Levels, level: int, position: Vector) -> tuple[Vector, Vector]:
    """The table rows of the corners around a position in the unit cube, and its place between them."""
    scaled = clamp(position, 0.0, 1.0) * levels.scale[level] + 0.5
    cell, strides, entries = to_int(scaled), levels.strides[level], levels.entries[level]
    low = cell * strides
    if level < levels.dense:
        rows = corner_sums(low, low + strides)
        rows = select(rows < entries, rows, rows - entries)
    else:
        rows = corner_xors(low, low + strides) & (entries - 1)
    return rows + levels.first[level], scaled - cell


@kernel
def interpolate(point: int, levels: Levels, table: Buffer, positions: Buffer, features: Buffer) -> None:
    position = positions[point]
    for level in range(levels.number):
        rows, fraction = locate(levels, level, position)
        weights = corner_products(1.0 - fraction, fraction)
        feature = zeros_like(table[0])
        for corner in range(len(rows)):
            feature += weights[corner] * table[rows[corner]]
        features[point * levels.number + level] = feature


@kernel
def scatter(
    index: int, levels: Levels, level: int, positions: Buffer, points: Buffer, d_features: Buffer, d_table: Buffer
) -> None:
    point = index if points is None else points[index]
    rows, fraction = locate(levels, level, positions[point])
    weights, gradient = corner_products(1.0 - fraction, fraction), d_features[index * levels.number + level]
    for corner in range(len(rows)):
        accumulate(d_table, rows[corner], weights[corner] * gradient)


@kernel
def position_gradient(
    point: int, levels: Levels, table: Buffer, positions: Buffer, d_features: Buffer, d_positions: Buffer
) -> None:
    position = positions[point]
    gradient = zeros_like(position)
    for level in range(levels.number):
        rows, fraction = locate(levels, level, position)
        for axis in range(len(position)):
            along = levels.axes[axis] > 0.0
            slopes = corner_products(select(along, -1.0, 1.0 - fraction), select(along, 1.0, fraction))
            slope = zeros_like(table[0])
            for corner in range(len(rows)):
                slope += slopes[corner] * table[rows[corner]]
            gradient += levels.axes[axis] * levels.scale[level] * dot(slope, d_features[point * levels.number + level])
    d_positions[point] = select((position >= 0.0) & (position <= 1.0), gradient, 0.0)


class HashGrid:
    """Where each level lies in one (entries, features) table, as in tiny-cuda-nn, and the kernels that use it."""

    def __init__(
        self, dimensions: int, *, levels: int, features: int, log2_entries: int, coarsest: int, finest: int
    ) -> None:
        if dimensions not in (2, 3) or not (1 <= levels <= 32 and 1 <= features <= 16 and 3 <= log2_entries <= 26):
            raise ValueError(
                "a hash grid has 2 or 3 dimensions, up to 32 levels and 16 features, and 2^3 to 2^26 entries"
            )
        if not (2 <= coarsest <= 2**20 and 2 <= finest <= 2**20):
            raise ValueError("a hash grid's levels have from 2 to 2^20 vertices a side")
        coarsest = min(coarsest, finest)
        growth = (finest / coarsest) ** (1 / max(levels - 1, 1))
        self.scales = [round(coarsest * growth**level - 1, 4) for level in range(levels)]
        self.sides = [math.ceil(scale) + 1 for scale in self.scales]
        self.entries = [min(-(-(side**dimensions) // 8) * 8, 2**log2_entries) for side in self.sides]
        self.dense = sum(side**dimensions <= 2**log2_entries for side in self.sides)
        self.dimensions, self.features, self.width = dimensions, features, levels * features
        self.shape = (sum(self.entries), features)
        self._levels: dict[torch.device, Levels] = {}

    def initial_table(self, generator: torch.Generator | None = None) -> Tensor:
        return torch.empty(self.shape).uniform_(-INITIAL_SPREAD, INITIAL_SPREAD, generator=generator)

    def levels(self, device: torch.device) -> Levels:
        if device not in self._levels:
            strides = [[side**axis for axis in range(self.dimensions)] for side in self.sides[: self.dense]]
            strides += [list(PRIMES[: self.dimensions])] * (len(self.sides) - self.dense)
            entries = torch.tensor(self.entries)
            integers = (torch.tensor(strides), entries.cumsum(0) - entries, entries)
            wrapped_strides, first, entries = (column.to(torch.int32).to(device) for column in integers)
            self._levels[device] = Levels(
                scale=torch.tensor(self.scales, dtype=torch.float32, device=device),
                strides=wrapped_strides,
                first=first,
                entries=entries,
                axes=torch.eye(self.dimensions, dtype=torch.float32, device=device),
                dense=self.dense,
                number=Constant(len(self.sides)),
            )
        return self._levels[device]

    def encode(self, over: int | Tensor, table: Tensor, positions: Tensor, features: Tensor) -> None:
        """Fills `features` (points, width) for `positions` (points, dimensions) in the unit cube."""
        interpolate(over, self.levels(table.device), table, positions, features.view(-1, self.features))

    def add_table_gradient(
        self, batches: list[tuple[int | Tensor, Tensor, Tensor | None, Tensor]], d_table: Tensor
    ) -> None:
        """Each batch is (over, positions, points, d_features), with row i of d_features at `positions[points[i]]`."""

        def add_level(level: int) -> None:
            for over, positions, points, d_features in batches:
                levels = self.levels(d_table.device)
                scatter(over, levels, level, positions, points, d_features.view(-1, self.features), d_table)

        graphs.each(reversed(range(len(self.sides))), add_level)  # the dearest first

    def write_position_gradient(self, table: Tensor, positions: Tensor, d_features: Tensor, result: Tensor) -> None:
        levels = self.levels(table.device)
        position_gradient(len(positions), levels, table, positions, d_features.view(-1, self.features), result)
