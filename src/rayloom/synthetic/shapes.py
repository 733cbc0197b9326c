"""Analytic solids, given as data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from rayloom.compute.language import Buffer
from rayloom.synthetic.materials import Material

SPHERE, TUBE, BOX = range(3)
LANES = 16  # rays in a packet, and bounds in a group
UP = (0.0, 0.0, 1.0)


@dataclass(frozen=True, eq=False)
class Shape:
    """A solid about the origin of its own frame.

    Attributes:
        axes: (3, 3) the frame's x, y and z, as rows.
        size: a box's half sides; a tube's outer radius, inner radius and half height; a sphere's radius, thrice.
    """

    form: int
    centre: NDArray[np.float64]
    axes: NDArray[np.float64]
    size: tuple[float, float, float]
    material: Material

    def capsule(self) -> NDArray[np.float64]:
        """The start (3), span (3) and radius (1) of a capsule around the shape."""
        x, y, z = self.size
        half = self.axes[2] * (0 if self.form == SPHERE else z)
        return np.array([*(self.centre - half), *(2 * half), np.hypot(x, y) if self.form == BOX else x])


def sphere(centre: ArrayLike, radius: float, material: Material, axis: ArrayLike = UP) -> Shape:
    """`axis` turns the pattern."""
    return Shape(SPHERE, np.asarray(centre, float), _frame(axis), (radius, radius, radius), material)


def ring(
    centre: ArrayLike, outer: float, inner: float, height: float, material: Material, axis: ArrayLike = UP
) -> Shape:
    return Shape(TUBE, np.asarray(centre, float), _frame(axis), (outer, inner, height / 2), material)


def rod(start: ArrayLike, end: ArrayLike, radius: float, material: Material) -> Shape:
    """A cylinder of any proportions, from a disc to a wire."""
    span = np.subtract(end, start)
    return ring(np.add(start, end) / 2, radius, 0.0, float(np.linalg.norm(span)), material, span)


def box(centre: ArrayLike, sides: tuple[float, float, float], material: Material, axis: ArrayLike = UP) -> Shape:
    x, y, z = sides
    return Shape(BOX, np.asarray(centre, float), _frame(axis), (x / 2, y / 2, z / 2), material)


def around(degrees: Any, radius: Any, height: Any) -> NDArray[np.float64]:
    """A point from its cylindrical coordinates; from arrays of them, (3, points)."""
    return np.array([radius * np.cos(np.radians(degrees)), radius * np.sin(np.radians(degrees)), height])


def _frame(axis: ArrayLike) -> NDArray[np.float64]:
    z = np.asarray(axis, float) / np.linalg.norm(np.asarray(axis, float))
    x = np.cross((0, 1, 0) if abs(z[1]) < 0.9 else (1, 0, 0), z)
    x /= np.linalg.norm(x)
    return np.stack([x, np.cross(z, x), z])


class Bounds(NamedTuple):
    """The shapes' capsules, `LANES` to a row, so that one vector operation tests a whole group."""

    x: Buffer
    y: Buffer
    z: Buffer
    span_x: Buffer
    span_y: Buffer
    span_z: Buffer
    radius: Buffer  # negative where the last group has no shape
    groups: int

    @classmethod
    def of(cls, shapes: Sequence[Shape]) -> Self:
        capsules = [shape.capsule() for shape in shapes] + [np.full(7, -1.0)] * (-len(shapes) % LANES)
        x, y, z, span_x, span_y, span_z, radius = (_floats(part.reshape(-1, LANES)) for part in np.transpose(capsules))
        return cls(x, y, z, span_x, span_y, span_z, radius, len(radius))


class ShapeTable(NamedTuple):
    """Shapes as kernels read them, one to a row."""

    form: Buffer
    centre: Buffer
    x_axis: Buffer
    y_axis: Buffer
    z_axis: Buffer
    size: Buffer
    bounds: Bounds

    @classmethod
    def of(cls, shapes: Sequence[Shape]) -> Self:
        form = torch.tensor([shape.form for shape in shapes], dtype=torch.int32)
        rows = [(shape.centre, *shape.axes, shape.size) for shape in shapes]
        centre, x_axis, y_axis, z_axis, size = map(_floats, zip(*rows, strict=True))
        return cls(form, centre, x_axis, y_axis, z_axis, size, Bounds.of(shapes))


def _floats(values: ArrayLike) -> torch.Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32)
