"""Dense grids of scalars, as kernels see them."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from rayloom.compute.language import (
    Buffer,
    Vector,
    arange,
    clamp,
    corner_products,
    dot,
    function,
    minimum,
    select,
    smallest,
    to_float,
    to_int,
)

_ONWARDS = 1e-3  # of a cell


class ScalarGrid(NamedTuple):
    """Values at the middles of cubic cells, from the corner `low` on."""

    values: Buffer
    last: Vector  # the highest cell
    strides: Vector
    low: Vector
    cell: float

    @classmethod
    def of(cls, values: Tensor, cell: float | None = None, low: np.ndarray | None = None) -> "ScalarGrid":
        """By default it lies in the middle of [-1, 1]³, and its longest side fills that."""
        shape, cell = np.array(values.shape), cell or 2 / max(values.shape)
        low = -shape * cell / 2 if low is None else low
        strides = np.array([shape[1] * shape[2], shape[2], 1])
        return cls(values.contiguous().view(-1), shape - 1, strides, low.astype(np.float32), cell)


@function
def cell_of(grid: ScalarGrid, position: Vector) -> Vector:
    return to_int(clamp((position - grid.low) / grid.cell, 0.0, to_float(grid.last)))


@function
def value_in(grid: ScalarGrid, cell: Vector) -> float:
    return grid.values[dot(cell, grid.strides)]


@function
def trilinear(grid: ScalarGrid, position: Vector) -> float:
    place = clamp((position - grid.low) / grid.cell - 0.5, 0.0, to_float(grid.last))
    lowest, corner = to_int(place), arange(8)
    onwards, share = (minimum(lowest + 1, grid.last) - lowest) * grid.strides, place - lowest
    offsets = (corner & 1) * onwards.x + (corner >> 1 & 1) * onwards.y + (corner >> 2) * onwards.z
    return dot(grid.values[dot(lowest, grid.strides) + offsets], corner_products(1.0 - share, share))


@function
def to_next_cell(grid: ScalarGrid, cell: Vector, position: Vector, inverse: Vector) -> float:
    """The distance to a little beyond the cell, for the `reciprocal` of a direction."""
    walls = grid.low + grid.cell * select(inverse > 0.0, cell + 1, cell)
    return max(smallest((walls - position) * inverse), 0.0) + _ONWARDS * grid.cell
