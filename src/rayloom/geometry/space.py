"""The normalised space that scenes live in."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, absolute, function, largest

MAX_BOXES = 8

Kind = Literal["object", "surround", "room", "forward-facing", "aerial"]


@dataclass(frozen=True)
class Space:
    """Nested cubes about `centre`: the inner one is [-1, 1]³ once normalised, and each next one is twice as wide.

    Attributes:
        centre, radius: the inner box's middle and half-width, in the user's coordinates.
        sky: whether rays that leave the last box meet a sky, or nothing.
        kind: the sort of capture that it was chosen for.
    """

    centre: tuple[float, float, float] = (0.0, 0.0, 0.0)
    radius: float = 1.0
    boxes: int = 1
    sky: bool = False
    kind: Kind = "object"

    def __post_init__(self) -> None:
        if not (len(self.centre) == 3 and np.isfinite([*self.centre, self.radius]).all() and self.radius > 0):
            raise ValueError("a space needs a finite centre and a positive radius")
        if self.boxes not in range(1, MAX_BOXES + 1):
            raise ValueError(f"a space has 1 to {MAX_BOXES} boxes")
        if not isinstance(self.sky, bool):
            raise ValueError("a space has a sky or has none")

    @property
    def bounded(self) -> bool:
        return self.boxes == 1 and not self.sky

    def normalise(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        return (points - np.array(self.centre)) / self.radius

    def denormalise(self, points: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(points, np.float64) * self.radius + self.centre

    @property
    def decimals(self) -> int:
        """To print its coordinates with."""
        return max(3 - int(np.floor(np.log10(self.radius))), 0)


@function
def to_unit_cube(position: Vector, bounded: bool) -> Vector:
    """An encoding's input. Unless `bounded`, all of space is first contracted into [-2, 2]³ (mip-NeRF 360, eq. 10)."""
    if bounded:
        return position * 0.5 + 0.5
    norm = largest(absolute(position))
    if norm > 1.0:
        position *= (2.0 - 1.0 / norm) / norm
    return position * 0.25 + 0.5


@kernel
def place_in_grid(point: int, positions: Buffer, bounded: bool, unit: Buffer) -> None:
    unit[point] = to_unit_cube(positions[point], bounded)
