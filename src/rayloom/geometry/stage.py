"""The level, normalised world that the browser moves in. Its z is up, and its unit is the inner box's radius."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from rayloom.geometry.boxes import Box
from rayloom.geometry.cameras import Array, Camera
from rayloom.geometry.level import Stations, direction
from rayloom.geometry.space import Space

STEEPEST = math.radians(87)  # at the pole a level camera has no heading

_NICEST_PITCH = math.radians(25)
_NEAREST_PIVOT = 0.25
_FIELDS_OF_VIEW = math.radians(5), math.radians(100)

Triple = tuple[float, float, float]


def triple(values: ArrayLike) -> Triple:
    x, y, z = np.asarray(values, np.float64).tolist()
    return x, y, z


class Viewpoint(NamedTuple):
    """A camera on the stage. It orbits about `pivot`, which is straight ahead; `fov` is vertical, in radians."""

    eye: Triple
    pivot: Triple
    fov: float
    up: Triple = (0.0, 0.0, 1.0)

    @classmethod
    def of(cls, eye: Array, pivot: Array, fov: float) -> Self:
        return cls(triple(eye), triple(pivot), float(fov))


class Stage:
    """A browser draws in float32, which cannot hold map coordinates, and its controls expect sizes of about one.

    Attributes:
        cameras: the capture's; or, for a scene with none, one that faces it.
        places: (cameras, 3) where they stand on the stage.
    """

    def __init__(self, space: Space, cameras: Sequence[Camera]) -> None:
        self.space = space
        eye = space.denormalise((0, -3.5, 1.5))
        self.cameras = cameras or [Camera.looking_at(eye, space.centre, width=800, height=800, focal=1000)]
        stations = Stations.of(self.cameras)
        self.axes = stations.axes
        self.places = self.from_capture(np.array([camera.position for camera in self.cameras]))
        self._pitches = stations.pitches.clip(-STEEPEST, STEEPEST)
        self._forwards = direction(stations.headings, self._pitches)
        self._subject = self.from_capture(stations.origin) if stations.has_subject else None

    def from_capture(self, points: Array) -> Array:
        return self.space.normalise(points) @ self.axes.T

    def to_capture(self, points: ArrayLike) -> Array:
        return self.space.denormalise(np.asarray(points) @ self.axes)

    def camera(self, viewpoint: Viewpoint, width: int, height: int) -> Camera:
        """In the capture's coordinates."""
        focal = height / (2 * math.tan(viewpoint.fov / 2))
        ahead, up = np.subtract(viewpoint.pivot, viewpoint.eye) @ self.axes, np.array(viewpoint.up) @ self.axes
        camera = Camera.looking_at((0, 0, 0), ahead, up=up, width=width, height=height, focal=focal)
        camera.pose[:3, 3] = self.to_capture(viewpoint.eye)  # afterwards, so that it costs the direction no digits
        return camera

    def box(self, centre: ArrayLike, size: ArrayLike, axes: ArrayLike) -> Box:
        """In the capture's coordinates."""
        return Box(self.to_capture(centre), self.space.radius * np.asarray(size), self.axes.T @ np.asarray(axes))

    def viewpoint(self, index: int) -> Viewpoint:
        """A capture camera without its roll. The pivot is as far ahead as the subject, or else the scene's middle."""
        eye, forward, camera = self.places[index], self._forwards[index], self.cameras[index]
        middle = np.zeros(3) if self._subject is None else self._subject
        distance = max((middle - eye) @ forward, _NEAREST_PIVOT)
        fov = np.clip(2 * math.atan(camera.height / (2 * camera.fy)), *_FIELDS_OF_VIEW)
        return Viewpoint.of(eye, eye + distance * forward, fov)

    def best_camera(self) -> int:
        """One that is not steep and faces the way most do: squarely at the subject, or else from amid the others."""
        usual_pitch = np.clip(np.median(self._pitches), -_NICEST_PITCH, _NICEST_PITCH)
        flaws = np.abs(self._pitches - usual_pitch) - self._forwards[:, :2] @ self._forwards[:, :2].mean(axis=0)
        if self._subject is None:
            ranges = np.linalg.norm(self.places - self.places.mean(axis=0), axis=1)
            return int(np.argmin(flaws + ranges / (ranges.max() or 1)))
        offsets = self._subject - self.places
        ranges = np.linalg.norm(offsets, axis=1).clip(min=1e-9)
        askance = np.linalg.norm(offsets / ranges[:, None] - self._forwards, axis=1)
        return int(np.argmin(flaws + 3 * askance + np.abs(np.log(ranges / np.median(ranges)))))
