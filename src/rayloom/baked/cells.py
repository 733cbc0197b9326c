"""A sparse set of voxels in the nested boxes: a dense coarse grid indexes blocks of 4³, each with a mask of its own.

Voxels are numbered by box, then by block and within it, x slowest. A table with a row for each gives them values.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, bit_mask, count_bits, dot, function, lowest_bit, vector
from rayloom.scene.model_file import expect
from rayloom.volume.occupancy import MAX_RESOLUTION, Occupancy

BLOCK, BLOCK_VOXELS = 4, 64
SIDE_MULTIPLE, MAX_SIDE = 4 * BLOCK, MAX_RESOLUTION * BLOCK
MAX_BLOCK_PLACES = 2**27
MISSING = -1

_REACHES = (1, 1, 1, 1, 1, 1, 2, 2, 2, 4, 4, 8)  # distances are measured more finely than training has time for


class Lattice(NamedTuple):
    """`Cells`, as kernels see them."""

    numbers: Buffer  # for each place of a block, its number; or minus the chessboard distance to one, at least
    masks: Buffer
    firsts: Buffer  # the number of each block's first voxel
    side: int  # voxels across each box
    boxes: int
    nested: bool
    low: Vector  # corners around all blocks, in normalised space
    high: Vector


@function
def block_place(lattice: Lattice, box: int, x: Vector, y: Vector, z: Vector) -> Vector:
    """Where in `numbers` one voxel's block is, or each of several's."""
    across = lattice.side >> 2
    return ((box * across + (x >> 2)) * across + (y >> 2)) * across + (z >> 2)


@function
def bit_of(voxel: Vector) -> int:
    return dot(voxel & 3, vector(16, 4, 1))


@function
def voxel_of(bit: int) -> Vector:
    return (bit >> vector(4, 2, 0)) & 3


@function
def voxel_in(place: Vector, bit: int) -> Vector:
    """The (box, x, y, z) of one of a block's voxels."""
    return place * vector(1, BLOCK, BLOCK, BLOCK) + vector(0, voxel_of(bit))


@function
def rank(mask: int, bit: int) -> int:
    return count_bits(mask & ((1 << bit) - 1))


@function
def row_at(lattice: Lattice, box: int, voxel: Vector) -> int:
    """The voxel's number, or MISSING."""
    block, bit = lattice.numbers[block_place(lattice, box, voxel.x, voxel.y, voxel.z)], bit_of(voxel)
    if block < 0 or lattice.masks[block] >> bit & 1 == 0:
        return MISSING
    return lattice.firsts[block] + rank(lattice.masks[block], bit)


@kernel
def pack_masks(block: int, flags: Buffer, masks: Buffer) -> None:
    mask = 0
    for part in range(4):
        mask |= bit_mask(flags[4 * block + part] != 0) << 16 * part
    masks[block] = mask


@kernel
def count_voxels(block: int, masks: Buffer, counts: Buffer) -> None:
    counts[block] = count_bits(masks[block])


@kernel
def list_voxels(block: int, masks: Buffer, firsts: Buffer, places: Buffer, voxels: Buffer) -> None:
    left, row = masks[block], firsts[block]
    while left != 0:
        voxels[row] = voxel_in(places[block], lowest_bit(left))
        left &= left - 1
        row += 1


@kernel
def sift_masks(block: int, masks: Buffer, firsts: Buffer, kept: Buffer, sifted: Buffer) -> None:
    left, row, mask = masks[block], firsts[block], 0
    while left != 0:
        mask |= left & -left if kept[row] else 0
        left &= left - 1
        row += 1
    sifted[block] = mask


def masks_of(flags: Tensor) -> Tensor:
    """From (blocks, 64) bytes or booleans."""
    masks = torch.empty(len(flags), dtype=torch.int64, device=flags.device)
    pack_masks(len(flags), flags.view(torch.uint8).view(-1, 16), masks)
    return masks


class Cells:
    """Blocks whose mask is empty are left out.

    Args:
        places: (blocks, 4) int32, each block's box and its x, y and z among that box's blocks, in that order.
        masks: (blocks,) int64, with bit 16 x + 4 y + z for each voxel.
    """

    def __init__(self, side: int, boxes: int, places: Tensor, masks: Tensor) -> None:
        self.side, self.boxes, self.device = side, boxes, masks.device
        filled = masks != 0
        self.places, self.masks = places[filled].contiguous(), masks[filled]
        counts = torch.empty(len(self.masks), dtype=torch.int32, device=self.device)
        count_voxels(len(counts), self.masks, counts)
        self.firsts, self.count = counts.cumsum(0, dtype=torch.int32) - counts, int(counts.sum())

    @classmethod
    def filling(cls, blocks: Tensor) -> Self:
        """Every voxel of the blocks that are true in (boxes, x, y, z)."""
        places = blocks.nonzero().int()
        return cls(blocks.shape[1] * BLOCK, len(blocks), places, places.new_full((len(places),), -1, dtype=torch.int64))

    @property
    def blocks(self) -> Tensor:
        """(boxes, x, y, z), true where there is one."""
        blocks = torch.zeros(self.boxes, *[self.side // BLOCK] * 3, dtype=torch.bool, device=self.device)
        return blocks.index_put_(tuple(self.places.T), blocks.new_ones(1))

    def lattice(self, *, leaps: bool = True) -> Lattice:
        """Only rays need `leaps`, the distances between blocks."""
        across = self.side // BLOCK
        if leaps:
            occupancy = Occupancy(across, self.boxes, self.device)
            occupancy.assign(self.blocks, _REACHES)
            index, bounds = occupancy.clearance.clamp_(min=1).int().neg_(), occupancy.grid.bounds.cpu().numpy()
        else:
            index = torch.full((self.boxes, *[across] * 3), MISSING, dtype=torch.int32, device=self.device)
            bounds = np.zeros((2, 3))
        index.index_put_(tuple(self.places.T), torch.arange(len(self.places), dtype=torch.int32, device=self.device))
        return Lattice(index.view(-1), self.masks, self.firsts, self.side, self.boxes, self.boxes > 1, *bounds)

    def voxels(self, blocks: slice = slice(None)) -> Tensor:
        """(voxels, 4) int32, the box, x, y and z of each; or of those in some blocks."""
        first, end, _ = blocks.indices(len(self.masks))
        start, stop = (int(self.firsts[at]) if at < len(self.masks) else self.count for at in (first, end))
        voxels = self.places.new_empty(stop - start, 4)
        list_voxels(end - first, self.masks[blocks].clone(), self.firsts[blocks] - start, self.places[blocks], voxels)
        return voxels

    def sifted(self, kept: Tensor) -> Self:
        """Only the voxels that are true in `kept` (voxels,)."""
        masks = torch.empty_like(self.masks)
        sift_masks(len(masks), self.masks, self.firsts, kept.view(torch.uint8), masks)
        return type(self)(self.side, self.boxes, self.places, masks)

    def tensors(self) -> dict[str, Tensor]:
        return {"blocks": torch.from_numpy(np.packbits(self.blocks.cpu().numpy())), "masks": self.masks}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], side: int, boxes: int, device: torch.device) -> Self:
        """Raises ValueError if the tensors do not fit."""
        shape = (boxes, *[side // BLOCK] * 3)
        if math.prod(shape) > MAX_BLOCK_PLACES:
            raise ValueError("its resolution is out of range")
        bits = np.unpackbits(expect(tensors, "blocks", math.prod(shape) // 8).numpy())
        masks = expect(tensors, "masks", int(np.count_nonzero(bits)))
        places = torch.from_numpy(bits).view(shape).to(device).nonzero().int()
        return cls(side, boxes, places, masks.to(device, torch.int64))
