"""Which cells of the nested boxes may hold something, and how rays cross the rest."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.arguments import Constant
from rayloom.compute.language import Buffer
from rayloom.scene.model_file import expect

MAX_RESOLUTION = 512
_WINDOW = 16.0
_REACHES = (1, 1, 2, 4, 8)  # the steps by which the occupied cells are grown, to measure clearance: quickly


class Grid(NamedTuple):
    """An `Occupancy`, as kernels see it. All that changes in training is in tensors."""

    clearance: Buffer  # for each cell, a lower bound on its chessboard distance to an occupied one; 0 if it is one
    resolution: Buffer
    bounds: Buffer  # the low and the high corner around all occupied cells
    boxes: Buffer
    nested: Buffer
    window: Buffer  # one row: 0, 1, 2, ... for each point that a ray tests at once


def grown(cells: Tensor, reach: int = 1) -> Tensor:
    """Also sets `cells` (boxes, side, side, side) wherever one is `reach` away along any of the axes, in place."""
    source = torch.empty_like(cells)
    for axis in (1, 2, 3):
        if (kept := cells.shape[axis] - reach) > 0:
            source.copy_(cells)
            cells.narrow(axis, 0, kept).bitwise_or_(source.narrow(axis, reach, kept))
            cells.narrow(axis, reach, kept).bitwise_or_(source.narrow(axis, 0, kept))
    return cells


def halved(cells: Tensor) -> Tensor:
    """Each cell of the result is set if any of its eight parts is."""
    cells = cells[..., ::2, :, :] | cells[..., 1::2, :, :]
    cells = cells[..., ::2, :] | cells[..., 1::2, :]
    return cells[..., ::2] | cells[..., 1::2]


def doubled(cells: Tensor) -> Tensor:
    """Each cell gives its value to its eight parts."""
    boxes, side = cells.shape[:2]
    rows = torch.stack([cells, cells], -1).view(boxes, side, 1, side, 1, 2 * side)
    return rows.expand(-1, -1, 2, -1, 2, -1).reshape(boxes, *[2 * side] * 3)


def packed(cells: Tensor) -> Tensor:
    """(boxes, x, y·z / 8) bytes, for a model file."""
    return torch.from_numpy(np.packbits(cells.flatten(2).cpu().numpy(), -1))


def unpacked(tensors: Mapping[str, Tensor], name: str, boxes: int) -> Tensor:
    """The inverse of `packed`, on the CPU. Raises ValueError if the tensor is no grid."""
    side = tensors[name].shape[1]
    if side % 4 or not 0 < side <= MAX_RESOLUTION:
        raise ValueError(f"the size of its {name} is out of range")
    bits = np.unpackbits(expect(tensors, name, boxes, side, side * side // 8).numpy())
    return torch.from_numpy(bits).view(boxes, side, side, side).bool()


def middle(side: int) -> tuple[slice, slice, slice]:
    """The cells of a box that the next smaller box covers."""
    span = slice(side // 4, side - side // 4)
    return span, span, span


def outside_smaller_boxes(cells: Tensor) -> Tensor:
    """Clears the cells that a smaller box covers, in place: each place belongs to its smallest box."""
    cells[1:, *middle(cells.shape[1])] = 0
    return cells


def resampled(cells: Tensor, side: int) -> Tensor:
    """At another resolution: true for each cell that overlaps a true one, in its smallest box."""
    given = cells.shape[1]
    edges = torch.arange(side + 1, device=cells.device) * given
    first, last = edges[:-1] // side, (edges[1:] - 1) // side
    for axis in (1, 2, 3):
        overlaps = (torch.minimum(first + offset, last) for offset in range(math.ceil(given / side) + 1))
        cells = functools.reduce(torch.logical_or, (cells.index_select(axis, overlap) for overlap in overlaps))
    return outside_smaller_boxes(cells)


def cell_centres(indices: Tensor, side: int, offset: Tensor | float = 0.5) -> Tensor:
    """Positions of cells given as rows of (box, x, y, z), at `offset` (0 to 1) within each."""
    return ((indices[:, 1:] + offset) * (2 / side) - 1) * 2.0 ** indices[:, :1]


class Occupancy:
    """`boxes` nested grids, of which the inner one covers [-1, 1]³. All cells start occupied."""

    def __init__(self, resolution: int, boxes: int, device: torch.device) -> None:
        if resolution % 4 or not 4 <= resolution <= MAX_RESOLUTION:
            raise ValueError(f"an occupancy grid's resolution is a multiple of 4 up to {MAX_RESOLUTION}")
        self.boxes, self.resolution = boxes, resolution
        self.grid = Grid(
            clearance=torch.zeros(boxes * resolution**3, dtype=torch.uint8, device=device),
            resolution=torch.tensor([resolution], dtype=torch.int32, device=device),
            bounds=torch.tensor([[-1.0] * 3, [1.0] * 3], device=device) * 2 ** (boxes - 1),
            boxes=boxes,
            nested=Constant(boxes > 1),
            window=torch.arange(_WINDOW, device=device)[None],
        )

    @property
    def clearance(self) -> Tensor:
        side = self.resolution
        return self.grid.clearance[: self.boxes * side**3].view(self.boxes, side, side, side)

    @property
    def cells(self) -> Tensor:
        """(boxes, x, y, z), true where occupied."""
        return self.clearance == 0

    def assign(self, cells: Tensor, reaches: Sequence[int] = _REACHES) -> None:
        """Takes new `cells`, at the first resolution or a lower one. Recorded graphs follow the change."""
        self.resolution = side = cells.shape[1]
        self.grid.resolution.fill_(side)
        self._tighten(cells)
        cells = cells.clone()
        for box in range(1, self.boxes):  # so that no leap in one box passes what a smaller one holds
            cells[box][middle(side)] = halved(cells[box - 1])
        near = cells.view(torch.uint8)
        self.clearance.fill_(1 + sum(reaches)).sub_(near)
        for reach in reaches:
            self.clearance.sub_(grown(near, reach), alpha=reach)

    def _tighten(self, cells: Tensor) -> None:
        solid, side = cells.view(torch.uint8), cells.shape[1]
        columns = solid.amax(1)
        present = torch.stack([solid.flatten(2).amax(2), columns.amax(2), columns.amax(1)]).bool()
        edges = (
            torch.linspace(-1, 1, side + 1, device=cells.device)
            * 2.0 ** torch.arange(self.boxes).to(cells.device)[:, None]
        )
        low = edges[:, :-1].where(present, torch.inf).amin((1, 2))
        high = edges[:, 1:].where(present, -torch.inf).amax((1, 2))
        self.grid.bounds.copy_(torch.stack([low, high]).nan_to_num(posinf=0, neginf=0))
