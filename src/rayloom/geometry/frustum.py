"""Planes that face one reference camera, evenly spaced in disparity."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rayloom.compute.language import Vector, dot, function, largest, smallest, to_float, vector
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import camera_rays
from rayloom.geometry.space import Space

STORED_VALUES = 18

_WIDEST_TURN, _STEEPEST_SLOPE = 40, 3.0  # degrees between a camera and their mean; and of any ray, from that mean
_MOST_PICTURES = 5.0  # across the planes
_STRAY_PERCENT, _NEARER, _FARTHER, _LEAST_DISPARITY = 0.5, 0.9, 1.5, 0.02  # the last, as a share of the nearest's
_MARGIN, _EDGE_RAYS = 0.02, 16
_GRAZING = 1e-3


class Frustum(NamedTuple):
    """In normalised space. A plane's picture covers the slopes (x / z, y / z) from `low` to `low + extent`."""

    origin: Vector
    right: Vector
    down: Vector
    forward: Vector
    low: Vector
    extent: Vector
    nearest: float  # the disparity, 1 / z, of the first plane
    spacing: float  # by which that falls from one to the next
    planes: int
    backed: bool  # whether the last plane is opaque, and goes on beyond its edges

    @classmethod
    def of(cls, stored: Tensor, planes: int, *, backed: bool) -> "Frustum":
        """From the values that `around` gives. Raises ValueError if they are no frustum."""
        *vectors, (nearest, farthest) = np.split(stored.cpu().numpy().astype(np.float32), [3, 6, 9, 12, 14, 16])
        if not (nearest > farthest > 0 and (vectors[5] > 0).all()):
            raise ValueError("its planes have no depth or no size")
        return cls._make([*vectors, float(nearest), float(nearest - farthest) / (planes - 1), planes, backed])


class Sightline(NamedTuple):
    """A ray in the reference camera's axes: x / z and y / z change by `slope` as z grows."""

    origin: Vector
    slope: Vector
    reach: float  # the distance along it for each unit of z; negative if it never meets the planes


@function
def in_axes(frustum: Frustum, offset: Vector) -> Vector:
    return vector(dot(offset, frustum.right), dot(offset, frustum.down), dot(offset, frustum.forward))


@function
def sightline(frustum: Frustum, origin: Vector, direction: Vector) -> Sightline:
    way = in_axes(frustum, direction)
    reach = 1.0 / way.z if way.z > _GRAZING else -1.0
    return Sightline(in_axes(frustum, origin - frustum.origin), vector(way.x, way.y) * reach, reach)


@function
def crossing(frustum: Frustum, line: Sightline, plane: int, span: Vector) -> tuple[Vector, float, bool]:
    """The plane's homography: the place in its picture, from 0 to 1, is affine in the ray's slope.

    Also returns the distance along the ray, and whether the plane is there and within `span`.
    """
    disparity = frustum.nearest - to_float(plane) * frustum.spacing
    slope = vector(line.origin.x, line.origin.y) * disparity + (1.0 - line.origin.z * disparity) * line.slope
    place, distance = (slope - frustum.low) / frustum.extent, (1.0 / disparity - line.origin.z) * line.reach
    within = (smallest(place) >= 0.0 and largest(place) <= 1.0) or (frustum.backed and plane == frustum.planes - 1)
    return place, distance, within and line.reach > 0.0 and span.x < distance < span.y


def _refusal(cause: str) -> RayloomError:
    return RayloomError(f"nex needs a forward-facing capture, but {cause}; choose another method, such as ngp")


def _reference_axes(cameras: Sequence[Camera]) -> NDArray[np.float64]:
    """Rows: right, down and forward."""
    forwards = np.array([camera.forward for camera in cameras])
    forward = forwards.mean(0) / max(np.linalg.norm(forwards.mean(0)), 1e-9)
    if (turn := np.degrees(np.arccos(np.clip(forwards @ forward, -1, 1).min()))) > _WIDEST_TURN:
        raise _refusal(
            f"these cameras turn up to {turn:.0f} degrees from their mean direction, not {_WIDEST_TURN} at most"
        )
    down = np.cross(forward, cameras[0].pose[:3, 0])
    down /= np.linalg.norm(down)
    return np.array([np.cross(down, forward), down, forward])


def _disparities(depths: NDArray[np.float64], starts: NDArray[np.float64], middle: float, space: Space) -> list[float]:
    """Of the first and the last plane: from known `depths`, or else from the inner box, whose `middle` is so deep."""
    if len(depths := depths[depths > starts[:, 2].max()]):
        near, far = np.percentile(depths, [_STRAY_PERCENT, 100 - _STRAY_PERCENT]) * [_NEARER, _FARTHER]
    else:  # a box that is not ahead lies around the cameras, and reaches halfway to the nearest things
        near, far = middle - 1 if middle > 1 else 2.0, middle + 1 if space.bounded else np.inf
    near = max(near, 2 * starts[:, 2].max(), 1e-3)
    return [1 / near, max(1 / max(far, 1.1 * near), _LEAST_DISPARITY / near)]


def around(cameras: Sequence[Camera], space: Space, points: NDArray[np.float64]) -> Tensor:
    """The planes that hold all that the cameras see, with the normalised `points` between the first and the last."""
    axes, positions = _reference_axes(cameras), space.normalise(np.array([camera.position for camera in cameras]))
    origin = positions.mean(0)
    starts = (positions - origin) @ axes.T
    rays = [camera_rays(camera.resized(_EDGE_RAYS, _EDGE_RAYS)) for camera in cameras]
    ways = np.stack([each.direction.where(each.footprint[:, None] > 0, torch.nan) for each in rays]) @ axes.T
    if (np.abs(ways[..., :2]).max(2) > _STEEPEST_SLOPE * ways[..., 2]).any():
        raise _refusal("these lenses see too far to the sides")
    disparities, slopes = (
        _disparities((points - origin) @ axes[2], starts, -origin @ axes[2], space),
        ways[..., :2] / ways[..., 2:],
    )
    seen = np.stack([starts[:, None, :2] * each + (1 - starts[:, None, 2:] * each) * slopes for each in disparities])
    low, high = np.nanmin(seen, (0, 1, 2)), np.nanmax(seen, (0, 1, 2))
    picture = np.median(np.nanmax(slopes, 1) - np.nanmin(slopes, 1), 0)
    if ((high - low) > _MOST_PICTURES * picture).any():
        raise _refusal(f"these cameras move over more than {_MOST_PICTURES:g} times what one of them sees")
    margin = picture * (_MARGIN + 0.5 / (_EDGE_RAYS - 1))
    return torch.from_numpy(np.concatenate([origin, *axes, low - margin, high - low + 2 * margin, disparities]))
