"""One walk through empty space for a whole tile of rays from one point (Laine and Karras 2010)."""

from rayloom.baked.cells import BLOCK, Lattice, block_place
from rayloom.baked.walking import in_voxels, voxel_width
from rayloom.compute.language import (
    Vector,
    absolute,
    arange,
    clamp,
    function,
    largest,
    select,
    to_float,
    to_int,
)
from rayloom.geometry.boxes import ENDLESS, between, reciprocal

_STRIDE = 0.5  # voxels, where the beam is close to blocks


@function
def _touches(lattice: Lattice, point: Vector, reach: float) -> bool:
    """Whether a cube that is no wider than a block overlaps one."""
    edge, corner = to_float(lattice.side - 1), arange(8)
    x = to_int(clamp(point.x + select(corner & 1 == 0, -reach, reach), 0.0, edge))
    y = to_int(clamp(point.y + select(corner & 2 == 0, -reach, reach), 0.0, edge))
    z = to_int(clamp(point.z + select(corner & 4 == 0, -reach, reach), 0.0, edge))
    return largest(lattice.numbers[block_place(lattice, 0, x, y, z)]) >= 0


@function
def clear_distance(lattice: Lattice, origin: Vector, direction: Vector, spread: float) -> float:
    """How far all rays surely meet nothing whose directions differ from this by at most `spread`, along any axis.

    In nested boxes it is zero, since a box knows nothing of the one around it.
    """
    if lattice.nested:
        return 0.0
    margin = spread * (2.0 * largest(absolute(origin)) + 2.0)  # no point of the box is farther
    near, far = between(lattice.low - margin, lattice.high + margin, origin, reciprocal(direction))
    voxel, near = voxel_width(lattice, 0), max(near, 0.0)
    start, t, pace = in_voxels(lattice, 0, origin + near * direction), 0.0, largest(absolute(direction)) + spread
    while t < (far - near) / voxel:
        point, radius = clamp(start + t * direction, 0.0, to_float(lattice.side - 1)), spread * (near / voxel + t)
        cell = to_int(point)
        blocks = -1 - lattice.numbers[block_place(lattice, 0, cell.x, cell.y, cell.z)]
        free = to_float(blocks * BLOCK + 2) - largest(absolute(point - (cell & -BLOCK) - 2.0)) - radius
        if free < _STRIDE:
            if radius + _STRIDE > 0.5 * to_float(BLOCK) or _touches(lattice, point, radius + _STRIDE):
                return near + t * voxel
            free = _STRIDE
        t += free / pace
    return ENDLESS
