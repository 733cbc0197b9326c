"""EfficientNeRF's NerfTree (Hu et al. 2022): a tree of depth two, so a query costs the same everywhere.

Dense coarse voxels index sparse fine blocks. A ray leaps through the coarse grid, and takes one exact segment in
each fine voxel.
"""

from typing import Any

from torch import Tensor

from rayloom.baked.cells import BLOCK, MISSING, bit_of, block_place, rank, row_at
from rayloom.baked.harmonic_voxels import Tree
from rayloom.baked.volume import HarmonicVolume
from rayloom.baked.walking import CUTOFF, Leg, leaving, voxel_ahead
from rayloom.compute.language import (
    Vector,
    absolute,
    function,
    minimum,
    select,
    smallest,
    to_float,
    to_int,
    total,
    vector,
)
from rayloom.geometry.boxes import reciprocal
from rayloom.scene.protocols import Pixels

_SLIVER = 1e-3


@function
def _through_block(
    form: Any,
    leg: Leg,
    inverse: Vector,
    block: int,
    voxel: Vector,
    t: float,
    end: float,
    visit: Any,
    task: Any,
    seen: Pixels,
) -> Pixels:
    """Amanatides and Woo's stepping: the next face is always the nearest of three."""
    mask, first, bit = form.lattice.masks[block], form.lattice.firsts[block], bit_of(voxel)
    faces = (to_float(select(inverse < 0.0, voxel, voxel + 1)) - leg.origin) * inverse
    strides = select(inverse < 0.0, -1, 1) * vector(16, 4, 1)
    while t < end - _SLIVER and seen.transmittance >= CUTOFF:
        nearest = smallest(faces)
        following = minimum(nearest, end)
        if mask >> bit & 1:
            seen = visit(form, task, seen, first + rank(mask, bit), leg, t, max(following - t, 0.0))
        crossed = faces <= nearest
        faces += select(crossed, absolute(inverse), 0.0)
        bit, t = (bit + total(select(crossed, strides, 0))) & 63, following
    return seen


@function
def walk(form: Any, leg: Leg, visit: Any, task: Any, seen: Pixels) -> Pixels:
    lattice, inverse, t = form.lattice, reciprocal(leg.direction), leg.first
    while t < leg.length and seen.transmittance >= CUTOFF:
        voxel = voxel_ahead(lattice, leg, t)
        block = lattice.numbers[block_place(lattice, leg.box, voxel.x, voxel.y, voxel.z)]
        margin = BLOCK * max(-1 - block, 0)
        end = leaving(leg, inverse, t, (voxel & -BLOCK) - margin, BLOCK + 2 * margin)
        if block >= 0:
            seen = _through_block(form, leg, inverse, block, voxel, t, end, visit, task, seen)
        t = end
    return seen


@function
def locate(form: Any, box: int, point: Vector) -> tuple[bool, int]:
    row = row_at(form.lattice, box, to_int(point))
    return row != MISSING, row


class NerfTree(HarmonicVolume):
    summary = "NerfTree: coarse voxels that index fine blocks of spherical harmonics"

    def form_over(self, rows: Tensor) -> Tree:
        return Tree(self.lattice, self.sky, rows, walk, locate)
