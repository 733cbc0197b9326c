"""What a set of cameras looks at, which way is up for them, and a path to fly among them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera

Array = NDArray[np.float64]

_MIN_CONVERGENCE = 1e-4  # mean squared sine between the optical axes and their common direction: about 0.6 degrees
_MIN_COSINE_TO_FOCUS = np.cos(np.radians(42))
_MAX_ELEVATION = np.radians(85)  # at the pole a level camera has no heading
_MAX_SURROUNDING_GAP = np.radians(125)  # three evenly spaced cameras still surround
_LOOP_SHARE = 0.8  # of the covered angles; their very edge is seen by too few cameras to look good


def focus(cameras: Sequence[Camera]) -> Array:
    """The point nearest to all optical axes: the x that minimises the sum of |(I - f f^T)(x - p)|^2.

    Where the axes meet at no point that most cameras see, it is a point ahead of the cameras at a distance in
    proportion to their spread, or one unit ahead if they all stand in one place. Wide lenses that look all around
    have no ahead, and their focus is amid them.
    """
    poses = _poses(cameras)
    origin, forwards = poses[0, :3, 3], poses[:, :3, 2]
    positions = poses[:, :3, 3] - origin  # map coordinates would leave few digits for the solution
    centre = positions.mean(axis=0)
    spread = np.linalg.norm(positions - centre, axis=1).max()
    heading = _first_clear_direction(forwards.mean(axis=0), forwards[0])
    if spread <= 16 * np.spacing(np.abs(origin).max()):
        return origin + heading

    across = np.eye(3) - forwards[:, :, None] * forwards[:, None, :]
    if np.linalg.eigvalsh(across.mean(axis=0))[0] > _MIN_CONVERGENCE:
        point = np.linalg.solve(across.sum(axis=0), np.einsum("nij,nj->i", across, positions))
        offsets = point - positions
        depths = np.einsum("ni,ni->n", offsets, forwards)
        if np.mean(depths > _MIN_COSINE_TO_FOCUS * np.linalg.norm(offsets, axis=1) + 1e-6 * spread) > 0.7:
            return origin + point
    if _see_all_around(cameras):
        return origin + centre
    return origin + centre + 3 * spread * heading


def up_direction(cameras: Sequence[Camera]) -> Array:
    """The world's unit up vector. People tilt a camera but seldom roll it, so up is square to all right axes."""
    rights, downs, forwards = np.moveaxis(_poses(cameras)[:, :3, :3], 2, 0)
    mean_up, mean_back = -downs.mean(axis=0), -forwards.mean(axis=0)
    variances, axes = np.linalg.eigh(rights.T @ rights / len(rights))
    if variances[1] > max(4 * variances[0], 0.01):  # the right axes span one clear plane
        # The small second term decides for cameras that look straight down, whose own up is horizontal.
        return axes[:, 0] * np.copysign(1, axes[:, 0] @ (mean_up + 0.05 * mean_back))
    return _first_clear_direction(mean_up, mean_back, -downs[0])


def orbit(cameras: Sequence[Camera], frames: int) -> list[Camera]:
    """A level loop of pinhole cameras that look at the focus, at the given ones' typical distance, size and lens.

    It is a circle at their median elevation if they surround the focus, and otherwise an ellipse inside the
    azimuths and elevations that they cover. The last frame leads into the first.
    """
    if frames < 1:
        raise RayloomError(f"an orbit cannot have {frames} frames; choose 1 or more")
    target, up = focus(cameras), up_direction(cameras)
    east = np.cross(up, np.eye(3)[np.abs(up).argmin()])
    east /= np.linalg.norm(east)
    basis = np.stack([east, np.cross(up, east), up])
    offsets = (_poses(cameras)[:, :3, 3] - target) @ basis.T
    x, y, z = offsets.T
    azimuth, elevation = _loop(np.arctan2(y, x), np.arctan2(z, np.hypot(x, y)), frames)
    directions = np.stack([np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)])
    eyes = target + np.median(np.linalg.norm(offsets, axis=1)) * directions.T @ basis
    width, height, focal = typical_pinhole(cameras)
    return [Camera.looking_at(eye, target, up=up, width=width, height=height, focal=focal) for eye in eyes]


def typical_pinhole(cameras: Sequence[Camera]) -> tuple[int, int, float]:
    """Width, height and focal length of the commonest kind of camera. A wide lens is cut to a quarter turn."""
    kinds = [(camera.width, camera.height, camera.lens) for camera in cameras]
    width, height, lens = commonest = Counter(kinds).most_common(1)[0][0]
    focal = float(np.median([(c.fx + c.fy) / 2 for c, kind in zip(cameras, kinds, strict=True) if kind == commonest]))
    if lens == "equirectangular":  # as sharp in its middle as the panorama is
        quarter = max(1, min(round(focal / 2), width // 4))
        width, height = 4 * quarter, 3 * quarter
    return width, height, focal if lens == "perspective" else max(focal, width / 2, height / 2)


def _see_all_around(cameras: Sequence[Camera]) -> bool:
    """Whether most are panoramas, or fisheyes with no common direction."""
    lens = Counter(camera.lens for camera in cameras).most_common(1)[0][0]
    agreement = np.linalg.norm(np.mean([camera.forward for camera in cameras], axis=0))
    return lens == "equirectangular" or (lens == "fisheye" and bool(agreement < 0.5))


def _loop(azimuths: Array, elevations: Array, frames: int) -> tuple[Array, Array]:
    """The azimuth and elevation of each frame, from those of the cameras."""
    phase = np.linspace(0, 2 * np.pi, frames, endpoint=False)
    low, middle, high = np.percentile(elevations, [5, 50, 95]).clip(-_MAX_ELEVATION, _MAX_ELEVATION)
    off_pole = np.abs(elevations) < _MAX_ELEVATION
    azimuths = azimuths[off_pole] if off_pole.any() else azimuths
    ordered = np.sort(azimuths)
    gaps = np.diff(ordered, append=ordered[0] + 2 * np.pi)
    if gaps.max() < _MAX_SURROUNDING_GAP:
        return azimuths[0] + phase, np.full(frames, middle)
    # Of gaps that differ only by rounding, take the first after the first camera, wherever azimuth zero lies.
    widest = np.where(gaps > gaps.max() - 1e-6, (ordered - azimuths[0]) % (2 * np.pi), np.inf).argmin()
    half_arc = np.pi - gaps[widest] / 2
    azimuth = ordered[widest] - half_arc + _LOOP_SHARE * half_arc * np.sin(phase)
    return azimuth, (low + high) / 2 + _LOOP_SHARE * (high - low) / 2 * np.cos(phase)


def _poses(cameras: Sequence[Camera]) -> Array:
    if not cameras:
        raise RayloomError("there are no cameras to take a direction from; give at least one")
    return np.stack([camera.pose for camera in cameras])


def _first_clear_direction(*means: Array) -> Array:
    """The first of these means of unit vectors that has not cancelled out, normalised."""
    return next(mean / length for mean in means if (length := np.linalg.norm(mean)) > 0.15)
