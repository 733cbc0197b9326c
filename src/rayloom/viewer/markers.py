"""Cameras drawn as small pyramids of lines, and finding the one under the pointer."""

from collections.abc import Sequence

import numpy as np

from rayloom.geometry.cameras import Array, Camera
from rayloom.geometry.gaze import poses_of
from rayloom.geometry.stage import Stage, Triple

MOST_MARKERS = 500  # more would hide the scene

_SIZE = 0.04  # of the distance from a camera to what it looks at
_WIDEST = 1.2  # the tangent of half the field of view, for wide lenses
_CORNERS = np.array([[0, 0, 0], [-1, -1, 1], [1, -1, 1], [1, 1, 1], [-1, 1, 1]])
_EDGES = [[0, 1], [0, 2], [0, 3], [0, 4], [1, 2], [2, 3], [3, 4], [4, 1]]
_CLICK_ANGLE = 0.015  # radians by which a click may miss a distant marker


def pyramids(stage: Stage, cameras: Sequence[Camera], size: float) -> Array:
    """(lines, 2, 3) on the stage."""
    poses = poses_of(cameras)
    shapes = np.array([[c.width / (2 * c.fx), c.height / (2 * c.fy), 1] for c in cameras]).clip(max=_WIDEST)
    offsets = np.einsum("nij,nkj->nki", stage.axes @ poses[:, :3, :3], size * _CORNERS * shapes[:, None])
    return (stage.from_capture(poses[:, :3, 3])[:, None] + offsets)[:, _EDGES].reshape(-1, 2, 3)


class Markers:
    """The capture's cameras, or an even choice of them, as one object: a browser slows down with thousands."""

    def __init__(self, stage: Stage) -> None:
        count, start = len(stage.cameras), stage.viewpoint(stage.best_camera())
        self._indices = np.linspace(0, count - 1, min(count, MOST_MARKERS)).round().astype(int)
        self.size = _SIZE * float(np.linalg.norm(np.subtract(start.pivot, start.eye)))
        self.lines = pyramids(stage, [stage.cameras[index] for index in self._indices], self.size)
        self._middles = self.lines.reshape(len(self._indices), -1, 3).mean(axis=1)

    def hit_by(self, origin: Triple, direction: Triple) -> int | None:
        """The index of the camera that a ray points at most squarely, leaving out one that it starts from."""
        offsets = self._middles - origin
        along = offsets @ direction
        aside = np.linalg.norm(offsets - along[:, None] * np.array(direction), axis=1)
        hit = np.flatnonzero((along > self.size) & (aside < 0.7 * self.size + _CLICK_ANGLE * along))
        return int(self._indices[hit[np.argmin(aside[hit] / along[hit])]]) if len(hit) else None
