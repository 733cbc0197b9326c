"""A smooth, level path through key frames."""

from collections.abc import Sequence

import numpy as np

from rayloom.geometry.level import direction
from rayloom.geometry.stage import STEEPEST, Viewpoint

_SHORTEST_LEG = 0.05  # in about radians of change in the picture, so that a repeated key frame is a short halt


class Route:
    """Passes through two or more key frames, in their order and at a roughly even speed.

    What is blended is the pivot and the camera's bearing from it, so a path between views of one subject goes round it.
    """

    def __init__(self, keys: Sequence[Viewpoint]) -> None:
        pivots = np.array([key.pivot for key in keys])
        x, y, z = ahead = (pivots - [key.eye for key in keys]).T
        ranges = np.linalg.norm(ahead, axis=0)
        headings, pitches = np.unwrap(np.arctan2(y, x)), np.arctan2(z, np.hypot(x, y))
        self._unit = float(np.median(ranges))
        self._rows = np.column_stack([pivots / self._unit, headings, pitches, np.log(ranges), [k.fov for k in keys]])
        legs = np.linalg.norm(np.diff(self._rows, axis=0), axis=1).clip(min=_SHORTEST_LEG)
        self._times = np.concatenate([[0], legs.cumsum()])
        self._slopes = np.gradient(self._rows, self._times, axis=0)

    def at(self, share: float) -> Viewpoint:
        """On a cubic Hermite spline; `share` goes from 0 to 1."""
        place = float(np.interp(share * self._times[-1], self._times, np.arange(len(self._times))))
        leg = min(int(place), len(self._times) - 2)
        t, span = place - leg, self._times[leg + 1] - self._times[leg]
        (start, end), (leaving, arriving) = self._rows[leg : leg + 2], span * self._slopes[leg : leg + 2]
        row = start + t * t * (3 - 2 * t) * (end - start) + t * (1 - t) * ((1 - t) * leaving - t * arriving)
        pivot, (heading, pitch, log_range, fov) = row[:3] * self._unit, row[3:]
        (forward,) = direction(np.array([heading]), np.clip([pitch], -STEEPEST, STEEPEST))
        fov = np.clip(fov, self._rows[:, -1].min(), self._rows[:, -1].max())
        return Viewpoint.of(pivot - np.exp(log_range) * forward, pivot, fov)
