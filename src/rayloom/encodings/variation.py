"""Plenoxels' total variation: the mean of sqrt(dx² + dy² + dz²) over corners, for each column of their values."""

from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, accumulate, function, random_bits, sqrt, vector
from rayloom.encodings.sparse_voxels import NO_ROW, Corners, SparseVoxels, corner_at, strides

_FLAT = 1e-8


@function
def _neighbour(corners: Corners, row: int, index: int, corner: Vector, axis: int) -> int:
    """The next corner's row; where there is none, the corner's own."""
    found = corners.rows[index + strides(corners)[axis]] if corner[axis] < corners.side else NO_ROW
    return row if found == NO_ROW else found


@kernel
def vary_corners(
    index: int,
    corners: Corners,
    places: Buffer,
    rows: int,
    seed: Buffer,
    weights: Buffer,
    table: Buffer,
    gradient: Buffer,
    touched: Buffer,
) -> None:
    row = 1 + ((random_bits(vector(seed[0])) >> 1).x + index) % (rows - 1)
    place, own = places[row], table[row]
    corner = corner_at(corners, place)[1]
    x, y = _neighbour(corners, row, place, corner, 0), _neighbour(corners, row, place, corner, 1)
    z = _neighbour(corners, row, place, corner, 2)
    dx, dy, dz = table[x] - own, table[y] - own, table[z] - own
    scale = weights[0] / sqrt(dx * dx + dy * dy + dz * dz + _FLAT)
    for each, difference in ((x, dx), (y, dy), (z, dz), (row, -dx - dy - dz)):
        accumulate(gradient, each, scale * difference)
        touched[each] = 1


def add_variation_gradient(
    count: int, voxels: SparseVoxels, seed: Tensor, weights: Tensor, table: Tensor, gradient: Tensor, touched: Tensor
) -> None:
    """Of the weighted sum over `count` consecutive rows, from a random one on. On a CPU, call it on one thread."""
    vary_corners(count, voxels.corners, voxels.places, len(table), seed, weights, table, gradient, touched)
