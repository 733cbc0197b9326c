"""What a set of cameras looks at, and which way is up for them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Array, Camera

_MIN_CONVERGENCE = 1e-4  # mean squared sine between the optical axes and their common direction: about 0.6 degrees
_MIN_COSINE_TO_FOCUS = np.cos(np.radians(42))


def subject(cameras: Sequence[Camera]) -> Array | None:
    """The point nearest to all optical axes: the x that minimises the sum of |(I - f f^T)(x - p)|^2.

    None if the axes meet at no point that most cameras see.
    """
    forwards, (centre, positions, spread) = poses_of(cameras)[:, :3, 2], centred(cameras)
    across = np.eye(3) - forwards[:, :, None] * forwards[:, None, :]
    if not spread or np.linalg.eigvalsh(across.mean(axis=0))[0] <= _MIN_CONVERGENCE:
        return None
    point = np.linalg.solve(across.sum(axis=0), np.einsum("nij,nj->i", across, positions))
    offsets = point - positions
    depths = np.einsum("ni,ni->n", offsets, forwards)
    seen = depths > _MIN_COSINE_TO_FOCUS * np.linalg.norm(offsets, axis=1) + 1e-6 * spread
    return centre + point if seen.mean() > 0.7 else None


def focus(cameras: Sequence[Camera]) -> Array:
    """The cameras' subject, if they have one.

    Otherwise it is a point ahead of them at a distance in proportion to their spread, or one unit ahead if they all
    stand in one place. Wide lenses that look all around have no ahead, and their focus is amid them.
    """
    if (point := subject(cameras)) is not None:
        return point
    forwards, (centre, _, spread) = poses_of(cameras)[:, :3, 2], centred(cameras)
    if spread and see_all_around(cameras):
        return centre
    return centre + (3 * spread or 1) * _first_clear_direction(forwards.mean(axis=0), forwards[0])


def up_direction(cameras: Sequence[Camera]) -> Array:
    """The world's unit up vector. People tilt a camera but seldom roll it, so up is square to all right axes."""
    rights, downs, forwards = np.moveaxis(poses_of(cameras)[:, :3, :3], 2, 0)
    mean_up, mean_back = -downs.mean(axis=0), -forwards.mean(axis=0)
    variances, axes = np.linalg.eigh(rights.T @ rights / len(rights))
    if variances[1] > max(4 * variances[0], 0.01):  # the right axes span one clear plane
        # The small second term decides for cameras that look straight down, whose own up is horizontal.
        return axes[:, 0] * np.copysign(1, axes[:, 0] @ (mean_up + 0.05 * mean_back))
    return _first_clear_direction(mean_up, mean_back, -downs[0])


def typical_pinhole(cameras: Sequence[Camera]) -> tuple[int, int, float]:
    """Width, height and focal length of the commonest kind of camera. A wide lens is cut to a quarter turn."""
    kinds = [(camera.width, camera.height, camera.lens) for camera in cameras]
    width, height, lens = commonest = Counter(kinds).most_common(1)[0][0]
    focal = float(np.median([(c.fx + c.fy) / 2 for c, kind in zip(cameras, kinds, strict=True) if kind == commonest]))
    if lens == "equirectangular":  # as sharp in its middle as the panorama is
        quarter = max(1, min(round(focal / 2), width // 4))
        width, height = 4 * quarter, 3 * quarter
    return width, height, focal if lens == "perspective" else max(focal, width / 2, height / 2)


def see_all_around(cameras: Sequence[Camera]) -> bool:
    """Whether most are panoramas, or fisheyes with no common direction."""
    lens = Counter(camera.lens for camera in cameras).most_common(1)[0][0]
    agreement = np.linalg.norm(np.mean([camera.forward for camera in cameras], axis=0))
    return lens == "equirectangular" or (lens == "fisheye" and bool(agreement < 0.5))


def centred(cameras: Sequence[Camera]) -> tuple[Array, Array, float]:
    """The mean position, each camera's offset from it, and the longest of those. Mere rounding counts as no offset."""
    positions = poses_of(cameras)[:, :3, 3]
    offsets = positions - positions[0]  # map coordinates would leave few digits for the mean
    mean = offsets.mean(axis=0)
    spread = float(np.linalg.norm(offsets - mean, axis=1).max())
    if spread <= 16 * np.spacing(np.abs(positions[0]).max()):
        return positions[0], np.zeros_like(offsets), 0.0
    return positions[0] + mean, offsets - mean, spread


def poses_of(cameras: Sequence[Camera]) -> Array:
    if not cameras:
        raise RayloomError("there are no cameras to take a direction from; give at least one")
    return np.stack([camera.pose for camera in cameras])


def _first_clear_direction(*means: Array) -> Array:
    """The first of these means of unit vectors that has not cancelled out, normalised."""
    return next(mean / length for mean in means if (length := np.linalg.norm(mean)) > 0.15)
