"""A world for recovered poses, which come with no origin, no unit and no up."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rayloom.geometry import gaze
from rayloom.geometry.cameras import Camera

_CAMERA_DISTANCE = 4.0  # as in NeRF's synthetic scenes, which other programs' defaults suit


def levelled(cameras: Sequence[Camera], points: NDArray[np.float64]) -> tuple[list[Camera], NDArray[np.float64]]:
    """The same scene with up along +z and the cameras' focus at the origin, 4 units from them on average."""
    centre, up = gaze.focus(cameras), gaze.up_direction(cameras)
    first = cameras[0].pose[:3, :2].T  # its right and down axes, of which at most one is vertical
    north = max(np.cross(up, first), key=lambda side: float(side @ side))
    north /= np.linalg.norm(north)
    turn = np.stack([np.cross(north, up), north, up])
    scale = _CAMERA_DISTANCE / np.mean([np.linalg.norm(camera.position - centre) for camera in cameras])

    def moved(camera: Camera) -> Camera:
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = turn @ camera.pose[:3, :3], scale * turn @ (camera.position - centre)
        return replace(camera, pose=pose)

    return [moved(camera) for camera in cameras], scale * (points - centre) @ turn.T
