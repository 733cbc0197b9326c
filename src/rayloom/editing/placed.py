"""A part as kernels see it, and the cells that it takes up."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, absolute, dot, function, largest, to_float, vector
from rayloom.editing.parts import Motion, Part
from rayloom.geometry.space import Space
from rayloom.volume.marching import cell_along, cell_at
from rayloom.volume.occupancy import Grid, Occupancy, outside_smaller_boxes
from rayloom.volume.pruning import position_in_cell
from rayloom.volume.volume_scene import VolumeScene

_ROUNDING = 1e-3  # of a cell


class Source:
    """A scene that parts are taken from."""

    def __init__(self, scene: VolumeScene[Any, Any]) -> None:
        cells = outside_smaller_boxes(scene.sampler.occupied())
        self.scene, self.occupancy = scene, Occupancy(cells.shape[1], len(cells), scene.device)
        self.occupancy.assign(cells, reaches=())
        self.cells = cells.reshape(-1).nonzero().view(-1)


class Map(NamedTuple):
    """A `Motion`: the rows of its turn, its scale and its shift."""

    x: Vector
    y: Vector
    z: Vector
    scale: float
    shift: Vector

    @classmethod
    def of(cls, motion: Motion) -> "Map":
        x, y, z = motion.turn.astype(np.float32)
        return cls(x, y, z, float(motion.scale), motion.shift.astype(np.float32))


class Shape(NamedTuple):
    """Where a part has something, in its source's normalised space.

    Attributes:
        cuts: (4 cuts, 3), for each the rows of a `Crop`.
        keeps_inside: (cuts,).
    """

    grid: Grid
    cut_count: int
    cuts: Buffer
    keeps_inside: Buffer

    @classmethod
    def of(cls, part: Part, source: Source) -> "Shape":
        crops = np.array([cut.box.in_space(source.scene.space) for cut in part.cuts], np.float32).reshape(-1, 3)
        keeps = torch.tensor([cut.keeps_inside for cut in part.cuts], dtype=torch.uint8)
        device = source.scene.device
        return cls(source.occupancy.grid, len(keeps), torch.from_numpy(crops).to(device), keeps.to(device))


@function
def turned(motion: Map, direction: Vector) -> Vector:
    return vector(dot(motion.x, direction), dot(motion.y, direction), dot(motion.z, direction))


@function
def mapped(motion: Map, point: Vector) -> Vector:
    return motion.scale * turned(motion, point) + motion.shift


@function
def _survives(shape: Shape, point: Vector, reach: float) -> bool:
    """Whether the cuts may leave something of the upright cube that reaches so far from the point."""
    for cut in range(shape.cut_count):
        offset, x, y, z = (
            point - shape.cuts[4 * cut],
            shape.cuts[4 * cut + 1],
            shape.cuts[4 * cut + 2],
            shape.cuts[4 * cut + 3],
        )
        along, one = absolute(vector(dot(x, offset), dot(y, offset), dot(z, offset))), vector(1.0, 1.0, 1.0)
        margin = reach * vector(dot(absolute(x), one), dot(absolute(y), one), dot(absolute(z), one))
        if largest(along - margin) > 1.0 if shape.keeps_inside[cut] else largest(along + margin) <= 1.0:
            return False
    return True


@function
def holds(shape: Shape, point: Vector) -> bool:
    if largest(vector(shape.grid.bounds[0] - point, point - shape.grid.bounds[1])) > 0.0:
        return False
    return shape.grid.clearance[cell_at(shape.grid, point.x, point.y, point.z)[0]] == 0 and _survives(shape, point, 0.0)


@kernel
def enclose_cells(index: int, cells: Buffer, shape: Shape, motion: Map, middles: Buffer, reaches: Buffer) -> None:
    """An upright box around each moved cell. One that is cut away gets a negative reach."""
    side = shape.grid.resolution[0]
    middle = position_in_cell(cells[index], side, vector(0.5, 0.5, 0.5))
    half, one = to_float(1 << cells[index] // (side * side * side)) / to_float(side), vector(1.0, 1.0, 1.0)
    spans = vector(dot(absolute(motion.x), one), dot(absolute(motion.y), one), dot(absolute(motion.z), one))
    middles[index] = mapped(motion, middle)
    reaches[index] = spans * (half * motion.scale if _survives(shape, middle, (1.0 - _ROUNDING) * half) else -1.0)


def extent(part: Part, source: Source, space: Space) -> tuple[Tensor, Tensor]:
    """The low and the high corners of boxes that hold all of a part, normalised for `space`. Maybe there are none."""
    motion = Motion.normalising(source.scene.space).inverse().then(part.motion).then(Motion.normalising(space))
    middles, reaches = (torch.empty(len(source.cells), 3, device=source.scene.device) for _ in range(2))
    enclose_cells(len(middles), source.cells, Shape.of(part, source), Map.of(motion), middles, reaches)
    middles, reaches = (each[reaches[:, 0] > 0] for each in (middles, reaches))
    return middles - reaches, middles + reaches


@kernel
def mark_boxes(index: int, lows: Buffer, highs: Buffer, margin: float, boxes: int, side: int, cells: Buffer) -> None:
    for box in range(boxes):
        radius = to_float(1 << box)
        low, high = lows[index] - margin * radius, highs[index] + margin * radius
        inner = box > 0 and largest(vector(-low, high)) < 0.5 * radius
        if not inner and largest(vector(low, -high)) < radius:
            first, last = cell_along(low, radius, side), cell_along(high, radius, side)
            for x in range(first.x, last.x + 1):
                for y in range(first.y, last.y + 1):
                    for z in range(first.z, last.z + 1):
                        cells[((box * side + x) * side + y) * side + z] = 1


def mark(lows: Tensor, highs: Tensor, margin: float, cells: Tensor) -> None:
    """Sets the `cells` (boxes, x, y, z) that come within `margin` of those boxes; it grows with the nested ones."""
    side = cells.shape[1]
    mark_boxes(len(lows), lows, highs, margin - _ROUNDING / side, len(cells), side, cells.view(torch.uint8).view(-1))
