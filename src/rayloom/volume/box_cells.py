"""A grid around oriented boxes, whose cells list the boxes that reach into them. It is built anew for each pose."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, absolute, function, largest, lowest_bit, section, to_float, vector

_CELLS_PER_BOX = 3  # along each axis
_WORD = 64
_FARTHEST = 4.0  # a box that strays beyond this is cut off, and does not coarsen the grid


@function
def in_box(frame: Vector, point: Vector) -> Vector:
    """A frame holds the three columns of a matrix and a shift, which take a box to [-1, 1]³."""
    turned = section(frame, 0, 3) * point.x + section(frame, 3, 3) * point.y + section(frame, 6, 3) * point.z
    return turned + section(frame, 9, 3)


def frames_of(centres: Tensor, axes: Tensor, sizes: Tensor) -> Tensor:
    """From centres (boxes, 3), unit axes as rows (boxes, 3, 3), and half of the length along each (boxes, 3)."""
    matrices = axes / sizes[..., None]
    return torch.cat([matrices.mT.flatten(1), -(matrices * centres[:, None]).sum(2)], 1)


class BoxCells(NamedTuple):
    """The cell in row r, with z fastest, has `boxes[ends[r] : ends[r + 1]]`."""

    bounds: Buffer
    side: int
    ends: Buffer
    boxes: Buffer

    @classmethod
    def of(cls, frames: Tensor) -> Self:
        """The boxes' axes must be square to each other."""
        side, columns = round(_CELLS_PER_BOX * len(frames) ** (1 / 3)), frames[:, :9].view(-1, 3, 3)
        edges = columns / columns.square().sum(1, keepdim=True)
        centres, reach = -(edges * frames[:, None, 9:]).sum(2), edges.abs().sum(2)
        low, high = ((centres + sign * reach).clamp(-_FARTHEST, _FARTHEST) for sign in (-1, 1))
        bounds = torch.stack([low.amin(0) - 1e-4, high.amax(0) + 1e-4])
        spans = ((torch.stack([low, high], 1) - bounds[0]) * (side / (bounds[1] - bounds[0]))).flatten(1)
        words = -(-len(frames) // _WORD)
        slabs = _Slabs(frames.new_empty(3 * side * words, dtype=torch.int64), words)
        mark_slabs(len(slabs.bits), spans, len(frames), side, slabs)
        cells = cls(bounds, side, frames.new_zeros(side**3 + 1, dtype=torch.int32), None)
        list_boxes(side**3, frames, slabs, cells, None)
        ends = cells.ends.cumsum(0, dtype=torch.int32)
        cells = cells._replace(ends=ends, boxes=ends.new_empty(int(ends[-1]) + 1))
        list_boxes(side**3, frames, slabs, cells._replace(boxes=None), cells.boxes)
        return cells


class _Slabs(NamedTuple):
    """For each axis and each layer of cells across it, a bit for each box that reaches into that layer."""

    bits: Buffer
    words: int


@kernel
def mark_slabs(index: int, spans: Buffer, boxes: int, side: int, slabs: _Slabs) -> None:
    slab, first, bits = index // slabs.words, index % slabs.words * _WORD, 0
    axis, layer = slab // side, to_float(slab % side)
    for box in range(first, min(first + _WORD, boxes)):
        if spans[box, axis] <= layer + 1.0 and spans[box, axis + 3] >= layer:
            bits |= 1 << (box - first)
    slabs.bits[index] = bits


@kernel
def list_boxes(row: int, frames: Buffer, slabs: _Slabs, cells: BoxCells, boxes: Buffer) -> None:
    """Without `boxes`, it only counts them."""
    side, words, count = cells.side, slabs.words, 0
    x, y, z = row // (side * side), row // side % side, row % side
    half = (cells.bounds[1] - cells.bounds[0]) * (0.5 / to_float(side))
    middle = cells.bounds[0] + (2.0 * to_float(vector(x, y, z)) + 1.0) * half
    for word in range(words):
        bits = slabs.bits[x * words + word] & slabs.bits[(side + y) * words + word]
        bits &= slabs.bits[(2 * side + z) * words + word]
        while bits != 0:
            box = word * _WORD + lowest_bit(bits)
            bits &= bits - 1
            frame = frames[box]
            blur = in_box(absolute(frame), half) - absolute(section(frame, 9, 3))
            if largest(absolute(in_box(frame, middle)) - blur) < 1.001:
                if boxes is not None:
                    boxes[cells.ends[row] + count] = box
                count += 1
    if boxes is None:
        cells.ends[row + 1] = count
