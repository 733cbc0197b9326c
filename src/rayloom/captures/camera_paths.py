"""The camera paths that nerfstudio's and instant-ngp's viewers save."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval

from rayloom.captures import checks
from rayloom.captures.images import Size
from rayloom.captures.load import load_cameras
from rayloom.captures.path_worlds import Keys, instant_ngp_world, nerfstudio_world
from rayloom.captures.transforms_file import FLIP_Y_AND_Z
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import LENSES, Array, Camera, Lens
from rayloom.geometry.paths import check_frames
from rayloom.progress import log

_NGP_SIZE, _NGP_SECONDS = (1920, 1080), 5.0  # its paths have no size, and its older ones no length
_NARROWEST_VIEW = 1e-3  # degrees

# Uniform B-splines by order. Each row weighs one keyframe, from the one before the segment's start on, as a
# polynomial in the share of the segment, lowest power first. Order 0 rounds that share.
_LINEAR = [[0, 0], [1, -1], [0, 1]]
_SPLINES = (
    np.array(_LINEAR),
    np.array(_LINEAR),
    np.array([[1, -2, 1], [1, 2, -2], [0, 0, 1]]) / 2,
    np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]) / 6,
)


class CameraPath(NamedTuple):
    """One camera for each frame, and how many frames make a second."""

    cameras: list[Camera]
    fps: int


def read_path(
    path: Path, trained_on: Sequence[Camera], *, frames: int | None = None, fps: int = 30, world: Path | None = None
) -> CameraPath:
    """A camera path in the world of the cameras `trained_on`, or the cameras of any other camera file."""
    if frames is not None:
        check_frames(frames)
    if not 1 <= fps <= checks.MAX_FRAMES:
        raise RayloomError(f"{path}: cannot play at {fps} frames a second; choose a rate such as 30")
    keys = Keys.read(path) if path.suffix.lower() == ".json" and not path.is_dir() else Keys({}, str(path))
    if "camera_path" in keys.values:
        cameras = _picked(_nerfstudio_cameras(path, keys, trained_on, world), frames)
        seconds = keys.scale("seconds", len(cameras) / fps)
        return CameraPath(cameras, max(1, round(len(cameras) / seconds)))
    if "path" in keys.values and "frames" not in keys.values:
        return CameraPath(_instant_ngp_cameras(path, keys, frames, fps, world), fps)
    return CameraPath(_picked(load_cameras(path), frames), fps)


def _picked(cameras: list[Camera], frames: int | None) -> list[Camera]:
    return [cameras[round(place)] for place in np.linspace(0, len(cameras) - 1, frames or len(cameras))]


def _listed(path: Path, keys: Keys, key: str, noun: str) -> list[Keys]:
    entries = keys.values[key]
    if not isinstance(entries, list) or not entries:
        raise RayloomError(f'{path}: "{key}" lists no {noun}s; add keyframes in the viewer, and save the path again')
    checks.check_count(path, len(entries))
    return [Keys.of(entry, f"{path}: {noun} {index}") for index, entry in enumerate(entries)]


def _field_of_view(entry: Keys) -> float:
    if not _NARROWEST_VIEW <= (degrees := entry.number("fov")) < 180:
        raise RayloomError(f'{entry.where}: "fov" is {degrees:g}; give a vertical field of view below 180 degrees')
    return degrees


def _camera(pose: Array, size: Size, degrees: float, lens: Lens = "perspective") -> Camera:
    """nerfstudio gives a fisheye the focal length that a pinhole with this field of view would have."""
    (width, height), focal = size, size[1] / (2 * math.tan(math.radians(degrees) / 2))
    return Camera(pose, width, height, focal, focal, width / 2, height / 2, lens=lens)


def _nerfstudio_cameras(path: Path, keys: Keys, trained_on: Sequence[Camera], world: Path | None) -> list[Camera]:
    entries = _listed(path, keys, "camera_path", "frame")
    size = checks.checked_size(keys.number("render_width"), keys.number("render_height"), str(path))
    named = keys.values.get("camera_type", "perspective")
    lens = next((lens for lens in LENSES if lens == str(named).lower()), None)
    if lens is None:
        raise RayloomError(f"{path}: the camera type {reprlib.repr(named)} is not supported; use {', '.join(LENSES)}")
    poses = np.stack([entry.pose("camera_to_world") for entry in entries]) * FLIP_Y_AND_Z
    fields = [90.0 if lens == "equirectangular" else _field_of_view(entry) for entry in entries]
    poses = nerfstudio_world(path, trained_on, world).to_capture(poses)
    if "crop" in keys.values:
        log.warning("%s has a crop, which is not applied", path)
    cameras = [_camera(pose, size, degrees, lens) for pose, degrees in zip(poses, fields, strict=True)]
    if all("render_time" in entry.values for entry in entries):
        times = (min(max(entry.number("render_time"), 0.0), 1.0) for entry in entries)
        cameras = [replace(camera, time=time) for camera, time in zip(cameras, times, strict=True)]
    return [camera.panoramic() for camera in cameras] if lens == "equirectangular" else cameras


def _instant_ngp_cameras(path: Path, keys: Keys, frames: int | None, fps: int, world: Path | None) -> list[Camera]:
    entries, order = _listed(path, keys, "path", "keyframe"), keys.number("spline_order", 3)
    if order not in range(len(_SPLINES)):
        raise RayloomError(f'{path}: "spline_order" is {order:g}; choose 0, 1, 2 or 3')
    if (loop := keys.values.get("loop", False)) not in (True, False):
        raise RayloomError(f'{path}: "loop" is {reprlib.repr(loop)}; write true or false, without quotes')
    keyframes = np.array([[*_quaternion(each), *each.array("T", (3,)), _field_of_view(each)] for each in entries])
    ends = np.array([entry.number("timestamp", 0) for entry in entries])
    if frames is None:
        seconds = keys.scale("duration_seconds") if keys.number("duration_seconds", 0) else _NGP_SECONDS
        checks.check_count(path, frames := max(1, round(seconds * fps)))
    blended = _spline(keyframes, ends, frames, int(order), loop)
    poses = np.tile(np.eye(4), (frames, 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = _rotations(blended[:, :4]), blended[:, 4:7]
    poses = instant_ngp_world(path, world).to_capture(poses)
    return [_camera(pose, _NGP_SIZE, degrees) for pose, degrees in zip(poses, blended[:, 7].tolist(), strict=True)]


def _quaternion(entry: Keys) -> Array:
    quaternion = entry.array("R", (4,))
    if not 0.9 < (length := np.linalg.norm(quaternion)) < 1.1:
        raise RayloomError(f'{entry.where}: "R" has the length {length:g}; give a unit quaternion as x, y, z, w')
    return quaternion / length


def _spline(keyframes: Array, ends: Array, frames: int, order: int, loop: bool) -> Array:
    """Rows that begin with a quaternion, at even times. `ends` has the time at which each one's segment ends."""
    count, times = len(keyframes), np.concatenate([[0], ends])
    if not (np.diff(times) > 0).all():
        times = np.arange(count + 1.0)
    segments = count if loop else count - 1
    places = np.interp(np.linspace(0, times[segments], frames, endpoint=not loop), times, np.arange(count + 1))
    starts = places.astype(int).clip(max=max(segments - 1, 0))
    shares = places - starts if order else np.floor(places - starts + 0.5)
    blended = np.zeros((frames, keyframes.shape[1]))
    for offset, weight in enumerate(_SPLINES[order], -1):
        rows = keyframes.take(starts + offset, axis=0, mode="wrap" if loop else "clip")
        rows[np.einsum("ni,ni->n", rows[:, :4], blended[:, :4]) < 0, :4] *= -1  # the same rotation, the short way
        blended += polyval(shares, weight)[:, None] * rows
    return blended


def _rotations(quaternions: Array) -> Array:
    """(count, 3, 3) from (count, 4) as x, y, z, w, of any length."""
    unit = quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)
    cross = np.cross(np.eye(3), unit[:, None, :3])  # as a matrix, the cross product with the vector part
    return np.eye(3) + 2 * unit[:, 3, None, None] * cross + 2 * cross @ cross
