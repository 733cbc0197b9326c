"""The part of space that is meshed, and lattices of points in it. All of it is in normalised space."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rayloom.errors import RayloomError
from rayloom.geometry.boxes import Crop
from rayloom.geometry.cameras import Array


class PointGrid(NamedTuple):
    """Point (i, j, k) is at origin + (i, j, k) @ steps."""

    origin: Array
    steps: Array
    shape: tuple[int, ...]

    @property
    def cell(self) -> float:
        return float(np.linalg.norm(self.steps, axis=1).max())

    def at(self, indices: NDArray) -> Array:
        return self.origin + indices @ self.steps


class Region(NamedTuple):
    """The points centre + local @ axes, for `local` from `low` to `high`. The rows of `axes` have unit length."""

    centre: Array
    axes: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, crop: Crop) -> Self:
        centre, *scaled = np.array(crop, np.float64)
        if np.linalg.matrix_rank(scaled) < 3:
            raise RayloomError("the box is flat or endless; give it ordinary sizes, and a rotation for its axes")
        edges = np.linalg.inv(scaled).T
        edges *= np.sign(np.linalg.det(edges))  # a mirrored frame would turn the faces inside out
        half = np.linalg.norm(edges, axis=1)
        return cls(centre, edges / half[:, None], -half, half)

    @property
    def side(self) -> float:
        """The longest."""
        return float((self.high - self.low).max())

    def sample(self, count: int) -> Array:
        """(count³, 3) points throughout it, with its corners."""
        local = np.stack(np.meshgrid(*np.linspace(self.low, self.high, count).T), -1)
        return self.centre + local.reshape(-1, 3) @ self.axes

    def lattice(self, resolution: int) -> PointGrid:
        """From wall to wall, with `resolution` cells along the longest side. They are as near to cubes as fits."""
        cells = np.maximum(np.rint((self.high - self.low) * resolution / self.side), 1)
        steps = self.axes * ((self.high - self.low) / cells)[:, None]
        return PointGrid(self.centre + self.low @ self.axes, steps, tuple(int(count) + 1 for count in cells))
