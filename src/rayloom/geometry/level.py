"""Cameras as a place, a heading and a pitch: what is left of them in a level picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rayloom.geometry.cameras import Array, Camera
from rayloom.geometry.gaze import centred, poses_of, subject, typical_pinhole, up_direction


@dataclass(frozen=True)
class Stations:
    """Cameras in axes whose z is up, about their subject if they have one and otherwise about their middle.

    Attributes:
        axes: (3, 3) those axes as rows, in the world.
        places: (cameras, 3).
        headings, pitches: (cameras,) in radians, anticlockwise from x and upwards from the horizon.
        pinhole: the width, height and focal length of the pictures to take.
    """

    origin: Array
    axes: Array
    has_subject: bool
    places: Array
    headings: Array
    pitches: Array
    pinhole: tuple[int, int, float]

    @classmethod
    def of(cls, cameras: Sequence[Camera]) -> Self:
        up, target, (centre, offsets, _) = up_direction(cameras), subject(cameras), centred(cameras)
        east = np.cross(up, np.eye(3)[np.abs(up).argmin()])
        east /= np.linalg.norm(east)
        axes, origin = np.stack([east, np.cross(up, east), up]), centre if target is None else target
        _, downs, forwards = np.moveaxis(axes @ poses_of(cameras)[:, :3, :3], 2, 0)
        # Only a camera that looks steeply up or down takes its heading from its picture's top, which roll would turn.
        ahead = forwards + downs * forwards[:, 2:] ** 15
        headings = np.arctan2(ahead[:, 1], ahead[:, 0])
        pitches = np.arctan2(forwards[:, 2], np.einsum("ni,ni->n", forwards, direction(headings, 0 * headings)))
        places = (offsets + (centre - origin)) @ axes.T
        return cls(origin, axes, target is not None, places, headings, pitches, typical_pinhole(cameras))

    def cameras(self, places: Array, headings: Array, pitches: Array) -> list[Camera]:
        """Level pinhole cameras in the world."""
        forwards, rights = direction(headings, pitches), direction(headings - np.pi / 2, 0 * headings)
        poses = np.tile(np.eye(4), (len(places), 1, 1))
        poses[:, :3, :3] = self.axes.T @ np.stack([rights, np.cross(forwards, rights), forwards], axis=2)
        poses[:, :3, 3] = self.origin + places @ self.axes
        width, height, focal = self.pinhole
        return [Camera(pose, width, height, focal, focal, width / 2, height / 2) for pose in poses]


def direction(azimuths: Array, elevations: Array) -> Array:
    """(count, 3) unit vectors."""
    level = np.cos(elevations)
    return np.stack([np.cos(azimuths) * level, np.sin(azimuths) * level, np.sin(elevations)], axis=1)


def distances(points: Array, others: Array) -> Array:
    """(points, others)."""
    return np.sqrt(sum(np.subtract.outer(a, b) ** 2 for a, b in zip(points.T, others.T, strict=True)))
