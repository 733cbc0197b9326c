"""The limits and checks that every camera file passes. `where` begins each message: a file, and a place in it."""

import math
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayloom.captures.images import MAX_PIXELS, Size
from rayloom.errors import RayloomError
from rayloom.geometry.paths import MAX_FRAMES

MAX_SIDE = 65_535
MAX_CAMERA_BYTES = 256 * 2**20
MAX_DATA_BYTES = 4 * 2**30  # of a mask, a depth map, or a file that holds points

_MAX_MAGNITUDE = 1e30  # leaves room for products, and for float32
_MAX_STRETCH = 1.02  # passes rotations printed with two decimals


@contextmanager
def reading(path: Path, max_bytes: int) -> Iterator[None]:
    """Refuses a file that is too large, and reports the system's errors inside the block."""
    try:
        if path.stat().st_size > max_bytes:
            raise RayloomError(f"{path}: is larger than {max_bytes >> 20:,} MiB; give a smaller file")
        if not path.is_file():  # opening a pipe would wait for ever
            raise RayloomError(f"{path}: is not a regular file; put the file in its place")
        yield
    except OSError as error:
        raise RayloomError(f"{path}: cannot be read ({error.strerror}); check the file") from error
    except UnicodeDecodeError as error:
        raise RayloomError(f"{path}: is not UTF-8 text; save it as UTF-8") from error


def check_count(path: Path, frames: int) -> None:
    if frames > MAX_FRAMES:
        raise RayloomError(f"{path}: has too many frames; keep at most {MAX_FRAMES:,}")


def numbers(value: Any, what: str, where: str) -> NDArray[np.float64]:
    """Finite numbers from a number, its text, or nested lists of either."""
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise RayloomError(f"{where}: {what} is {reprlib.repr(value)}; write it in plain numbers") from error
    if not (np.abs(array) < _MAX_MAGNITUDE).all():
        raise RayloomError(f"{where}: {what} holds NaN or a number that is infinite or huge; correct it")
    return array


def checked_size(width: float, height: float, where: str) -> Size:
    size = round(width), round(height)
    if not (min(size) >= 1 and max(size) <= MAX_SIDE and math.prod(size) <= MAX_PIXELS):
        limits = f"1 to {MAX_SIDE} pixels a side and {MAX_PIXELS // 10**6} megapixels"
        raise RayloomError(f"{where}: the size {width:g}x{height:g} is outside the limits of {limits}; correct it")
    return size


def rigid_pose(matrix: NDArray[np.float64], where: str) -> NDArray[np.float64]:
    """A 3x4 or 4x4 pose as a 4x4 one whose rotation is orthonormal; a uniform scale is removed."""
    matrix = numbers(matrix, "the pose", where)
    if np.abs(matrix[3:, :3]).max(initial=0) > 1e-4:
        raise RayloomError(f"{where}: the last row of the pose is not 0 0 0 1; list its rows, not its columns")
    left, stretch, right = np.linalg.svd(matrix[:3, :3])
    if stretch[2] <= 1e-6 * stretch[0]:
        raise RayloomError(f"{where}: the pose is singular; correct it or remove the frame")
    if stretch[0] > _MAX_STRETCH * stretch[2]:
        raise RayloomError(f"{where}: the pose is sheared or unevenly scaled; export a rotation and a position only")
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = left @ right, matrix[:3, 3]
    if np.linalg.det(pose[:3, :3]) < 0:
        raise RayloomError(f"{where}: the pose is mirrored; export right-handed axes")
    return pose


def inverted_pose(world_to_camera: NDArray[np.float64], where: str) -> NDArray[np.float64]:
    """The camera-to-world pose of a 3x4 or 4x4 world-to-camera matrix."""
    pose = rigid_pose(world_to_camera, where)
    pose[:3, :3] = pose[:3, :3].T.copy()
    # At map coordinates, transposing a rounded rotation instead would move the camera by metres.
    pose[:3, 3] = -np.linalg.solve(world_to_camera[:3, :3], world_to_camera[:3, 3])
    return pose


def same_aspect(one: Size, other: Size) -> bool:
    """Whether one scale takes either size to within a pixel of the other, as resizing tools round either way."""
    return abs(one[0] * other[1] - one[1] * other[0]) < max(sum(one), sum(other))
