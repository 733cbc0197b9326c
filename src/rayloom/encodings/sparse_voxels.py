"""Values at the corners of a sparse set of voxels in the nested boxes, interpolated trilinearly.

Neighbours share their corners, and a dense index gives each corner's row of a table. A sky is one more box, of which
only the outermost voxels exist.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices, graphs
from rayloom.compute.arguments import Constant
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    accumulate,
    arange,
    clamp,
    corner_products,
    dot,
    exponent,
    function,
    largest,
    minimum,
    prefetch,
    select,
    to_float,
    to_int,
    vector,
    zeros_like,
)

NO_ROW = 0  # it stays zero
_SKY_FROM = 1e5
_AHEAD = 6  # samples


class Corners(NamedTuple):
    """`SparseVoxels`, as kernels see them."""

    rows: Buffer  # for each (box, x, y, z) of a corner
    solid: Buffer  # for each voxel, whether it exists
    side: int
    boxes: int  # without the sky's
    sky: bool


class Spot(NamedTuple):
    """Where a point is. Outside all voxels, its `corner` is negative."""

    corner: int  # the index of its voxel's lowest
    share: Vector  # how far it is towards the highest


@function
def strides(corners: Corners) -> Vector:
    """Between the indices of corners, along x, y and z."""
    return vector((corners.side + 1) * (corners.side + 1), corners.side + 1, 1)


@function
def _corner_index(corners: Corners, box: int, corner: Vector) -> int:
    return box * (corners.side + 1) * strides(corners).x + dot(corner, strides(corners))


@function
def corner_at(corners: Corners, index: int) -> tuple[int, Vector]:
    """The box, and the x, y and z in it."""
    column, z = divmod(index, corners.side + 1)
    sheet, y = divmod(column, corners.side + 1)
    box, x = divmod(sheet, corners.side + 1)
    return box, vector(x, y, z)


@function
def spot_of(corners: Corners, position: Vector) -> Spot:
    norm, side = largest(absolute(position)), corners.side
    box = clamp(exponent(norm) + 1, 0, corners.boxes - 1)
    radius = to_float(1 << box)
    if corners.sky and norm > _SKY_FROM:
        box, radius = corners.boxes, norm
    within = clamp((position / radius + 1.0) * (0.5 * to_float(side)), 0.0, to_float(side))
    voxel = minimum(to_int(within), side - 1)
    exists = norm <= radius and corners.solid[((box * side + voxel.x) * side + voxel.y) * side + voxel.z] != 0
    return Spot(_corner_index(corners, box, voxel) if exists else -1, within - voxel)


@function
def _around(corners: Corners, spot: Spot) -> tuple[Vector, Vector]:
    """The indices of a spot's eight corners, x fastest, and their weights."""
    corner, stride = arange(8), strides(corners)
    offsets = (corner & 1) * stride.x + (corner >> 1 & 1) * stride.y + (corner >> 2)
    return spot.corner + offsets, corner_products(1.0 - spot.share, spot.share)


@function
def interpolated(corners: Corners, table: Buffer, spot: Spot) -> Vector:
    values = zeros_like(table[NO_ROW])
    if spot.corner >= 0:
        indices, weights = _around(corners, spot)
        rows = corners.rows[indices]
        for corner in range(8):
            values += weights[corner] * table[rows[corner]]
    return values


@function
def prefetch_corners(corners: Corners, table: Buffer, spot: Spot) -> None:
    rows = corners.rows[_around(corners, Spot(max(spot.corner, 0), spot.share))[0]]
    for corner in range(8):
        prefetch(table, rows[corner])


class Spots(NamedTuple):
    """A `Spot` for each sample, kept for the backward pass."""

    corner: Buffer
    share: Buffer

    @classmethod
    def zeros(cls, count: int, device: torch.device) -> "Spots":
        return cls(torch.zeros(count, dtype=torch.int32, device=device), torch.zeros(count, 3, device=device))


@kernel
def find_spots(sample: int, corners: Corners, positions: Buffer, spots: Spots) -> None:
    spots.corner[sample], spots.share[sample] = spot = spot_of(corners, positions[sample])
    prefetch(corners.rows, max(spot.corner, 0))
    prefetch(corners.rows, max(spot.corner, 0) + strides(corners).x)


@function
def values_at(corners: Corners, table: Buffer, spots: Spots, sample: int, room: int) -> Vector:
    """While memory fetches the rows of a later sample."""
    later = min(sample + _AHEAD, room - 1)
    prefetch_corners(corners, table, Spot(spots.corner[later] + 0, spots.share[later]))
    return interpolated(corners, table, Spot(spots.corner[sample] + 0, spots.share[sample]))


class Gradients(NamedTuple):
    """Row i of `values` is the gradient of what was interpolated for sample `sample[i]`, for the rows in `span`."""

    span: Buffer
    sample: Buffer
    spots: Spots
    values: Buffer


@kernel
def add_to_corners(
    row: int, corners: Corners, found: Gradients, sheets: int, parity: int, gradient: Buffer, touched: Buffer
) -> None:
    """With two `sheets`, it adds only to the corners whose x has this `parity`, which no other thread writes."""
    sample = found.sample[row]
    spot = Spot(found.spots.corner[sample] + 0, found.spots.share[sample])
    if spot.corner < 0:
        return
    indices, weights = _around(corners, spot)
    rows, values = corners.rows[indices], found.values[row]
    first = (to_int(spot.corner) // strides(corners).x + parity) & 1 if sheets == 2 else 0
    for corner in range(first, 8, sheets):
        accumulate(gradient, rows[corner], weights[corner] * values)
        touched[rows[corner]] = 1


@kernel
def inherit_values(row: int, finer: Corners, places: Buffer, corners: Corners, table: Buffer, values: Buffer) -> None:
    box, corner = corner_at(finer, places[row])
    lowest = minimum(corner >> 1, corners.side - 1)
    spot = Spot(select(row == NO_ROW, -1, _corner_index(corners, box, lowest)), 0.5 * corner - lowest)
    values[row] = interpolated(corners, table, spot)


class SparseVoxels:
    """The voxels that are true in `cells` (boxes, x, y, z).

    Attributes:
        places: (rows,) int32, the index of each row's corner.
    """

    def __init__(self, cells: Tensor, *, sky: bool) -> None:
        self.cells, self.side, side = cells, cells.shape[1], cells.shape[1]
        solid = torch.cat([cells, cells.new_ones(int(sky), side, side, side)])
        solid[len(cells) :, 1:-1, 1:-1, 1:-1] = False
        used = solid.new_zeros(len(solid), *[side + 1] * 3)
        for x, y, z in itertools.product((0, 1), repeat=3):
            used[:, x : x + side, y : y + side, z : z + side] |= solid
        places = used.view(-1).nonzero().view(-1)
        rows = devices.large_zeros(used.numel(), dtype=torch.int32, device=cells.device)
        rows[places] = torch.arange(1, len(places) + 1, dtype=torch.int32, device=cells.device)
        self.places = torch.nn.functional.pad(places.int(), (1, 0))
        self.corners = Corners(rows, solid.view(torch.uint8).view(-1), side, len(cells), sky)

    def inherit(self, coarser: "SparseVoxels", table: Tensor) -> Tensor:
        """The table that gives the same values as that of voxels which are twice as wide, and contain these."""
        values = devices.large_zeros(len(self.places), table.shape[1], dtype=table.dtype, device=table.device)
        inherit_values(len(values), self.corners, self.places, coarser.corners, table, values)
        return values

    def add_gradient(self, parts: Sequence[Gradients], gradient: Tensor, touched: Tensor) -> None:
        sheets = min(devices.workers(gradient.device), 2)

        def add(parity: int) -> None:
            for part in parts:
                add_to_corners(part.span, self.corners, part, Constant(sheets), parity, gradient, touched)

        graphs.each(range(sheets), add)
