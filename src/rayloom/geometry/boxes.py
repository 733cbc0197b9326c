"""Boxes that crop a scene, and where rays cross them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rayloom.compute.language import (
    Vector,
    absolute,
    dot,
    function,
    largest,
    maximum,
    minimum,
    select,
    smallest,
    vector,
)
from rayloom.errors import RayloomError
from rayloom.geometry.space import Space

ENDLESS = float("inf")


class Crop(NamedTuple):
    """A `Box` in normalised space, as kernels see it. Along each of its axes it reaches from -1 to 1."""

    centre: Vector
    x: Vector
    y: Vector
    z: Vector


@dataclass(frozen=True, eq=False)
class Box:
    """In the capture's coordinates. `size` is its whole extent along its `axes`, the columns of a rotation."""

    centre: ArrayLike
    size: ArrayLike
    axes: ArrayLike = field(default_factory=lambda: np.eye(3))

    def in_space(self, space: Space) -> Crop:
        centre, size, axes = (np.asarray(part, np.float64) for part in (self.centre, self.size, self.axes))
        shaped = (centre.shape, size.shape, axes.shape) == ((3,), (3,), (3, 3))
        if not (shaped and np.isfinite([centre, size, *axes]).all() and (size > 0).all()):
            raise RayloomError("a box needs a finite centre, three positive sizes and a 3x3 rotation")
        return Crop(*np.array([space.normalise(centre), *(axes * (2 * space.radius / size)).T], np.float32))


@function
def reciprocal(direction: Vector) -> Vector:
    return 1.0 / select(absolute(direction) > 1e-12, direction, 1e-12)


@function
def between(low: Vector, high: Vector, origin: Vector, inverse: Vector) -> tuple[float, float]:
    """Where a line enters and leaves an upright box; it misses if the first is larger. See `reciprocal`."""
    to_low, to_high = (low - origin) * inverse, (high - origin) * inverse
    return largest(minimum(to_low, to_high)), smallest(maximum(to_low, to_high))


@function
def _along_axes(crop: Crop, offset: Vector) -> Vector:
    return vector(dot(crop.x, offset), dot(crop.y, offset), dot(crop.z, offset))


@function
def span_within(crop: Crop | None, origin: Vector, direction: Vector) -> Vector:
    """The nearest and the farthest distance along a ray that may be seen."""
    if crop is None:
        return vector(0.0, ENDLESS)
    near, far = between(-1.0, 1.0, _along_axes(crop, origin - crop.centre), reciprocal(_along_axes(crop, direction)))
    return vector(maximum(near, 0.0), far)
