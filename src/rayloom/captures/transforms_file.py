"""The contents of a transforms file, as Blender scripts, instant-ngp and nerfstudio write it: frames and cameras."""

import json
import math
import reprlib
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayloom.captures.images import MAX_PIXELS, Size
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera

MAX_BYTES = 256 * 2**20
MAX_FRAMES = 100_000
MAX_SIDE = 65_535

_MAX_MAGNITUDE = 1e30  # leaves room for products, and for float32
_MAX_STRETCH = 1.02  # passes rotations printed with two decimals
FLIP_Y_AND_Z = np.array([1.0, -1.0, -1.0, 1.0])  # of a pose's columns: OpenGL's axes to OpenCV's, and back
_DISTORTION_KEYS = ("k1", "k2", "k3", "p1", "p2")
_DISTORTION_LIST = ("k1", "k2", "k3", "k4", "p1", "p2")
_PERSPECTIVE_MODELS = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL", "PERSPECTIVE")
_OTHER_LENS_KEYS = ("is_fisheye", "latlong", "equirectangular", "orthographic", "ftheta_p0", "ftheta_p1")


@dataclass(frozen=True)
class Entry:
    """One of a file's `frames`, which inherits the keys that it lacks from the top level."""

    file: Path
    index: int
    keys: ChainMap[str, Any]

    def error(self, problem: str) -> RayloomError:
        listed = self.keys.get("file_path")
        label = f" ({listed[-100:]!r})" if isinstance(listed, str) else ""
        return RayloomError(f"{self.file}: frame {self.index}{label}: {problem}")

    @property
    def file_path(self) -> str:
        listed = self.keys.get("file_path")
        if not isinstance(listed, str):
            raise self.error('has no "file_path"; give the name of its image')
        return listed

    @property
    def states_size(self) -> bool:
        return "w" in self.keys or "h" in self.keys

    def camera(self, image_size: Size | None = None) -> Camera:
        """The camera at the size that the file states, or else at `image_size`."""
        distortion = self._distortion()
        width, height = self._size(image_size)
        fx, fy = self._focal_lengths(width, height)
        cx, cy = self._number("cx", width / 2), self._number("cy", height / 2)
        if not self.states_size and not (0 < cx < width and 0 < cy < height):
            raise self.error('"cx" and "cy" lie outside the image; add the "w" and "h" that they were measured at')
        return Camera(self._pose(), width, height, fx, fy, cx, cy, distortion)

    def _numbers(self, key: str, value: Any) -> NDArray[np.float64]:
        try:
            numbers = np.array(value, dtype=np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise self.error(f'"{key}" is {reprlib.repr(value)}; write it in plain numbers') from error
        if not (np.abs(numbers) < _MAX_MAGNITUDE).all():
            raise self.error(f'"{key}" holds NaN or a number that is infinite or huge; correct it or remove the frame')
        return numbers

    def _number(self, key: str, default: float = 0.0) -> float:
        value = self.keys.get(key, default)
        if isinstance(value, bool | list):
            raise self.error(f'"{key}" is {reprlib.repr(value)}; write it as one number')
        return float(self._numbers(key, value))

    def _size(self, image_size: Size | None) -> Size:
        if "w" in self.keys and "h" in self.keys:
            width, height = self._number("w"), self._number("h")
        elif image_size is None:
            raise self.error('has neither an image nor a size; add "w" and "h" to the file')
        else:
            aspect = image_size[0] / image_size[1]
            width = self._number("w", self._number("h", image_size[1]) * aspect)
            height = self._number("h", width / aspect)
        size = round(width), round(height)
        if not (min(size) >= 1 and max(size) <= MAX_SIDE and math.prod(size) <= MAX_PIXELS):
            limits = f"1 to {MAX_SIDE} pixels a side and {MAX_PIXELS // 10**6} megapixels"
            raise self.error(f'the size {width:g}x{height:g} is outside the limits of {limits}; correct "w" and "h"')
        return size

    def _focal_lengths(self, width: int, height: int) -> tuple[float, float]:
        for level in self.keys.maps:  # a frame's field of view outranks the top level's focal length
            fx, fy = self._focal_length(level, "x", width), self._focal_length(level, "y", height)
            if fx or fy:
                return fx or fy, fy or fx
        raise self.error('has no focal length; add "fl_x" in pixels or "camera_angle_x" in radians')

    def _focal_length(self, level: Mapping[str, Any], axis: str, pixels: int) -> float:
        """The focal length along one axis, or 0 if this level does not give it."""
        for key in (f"{axis}_fov", f"fl_{axis}", f"camera_angle_{axis}"):
            if key not in level:
                continue
            value = self._number(key)
            if key.startswith("fl_"):
                if value < 1:  # a fraction of the image's size, or metres
                    raise self.error(f'"{key}" is {value:g}; give a positive focal length in pixels')
                return value
            angle, unit = (math.radians(value), "degrees") if key.endswith("_fov") else (value, "radians")
            if not 1e-9 < angle < math.pi:
                raise self.error(f'"{key}" is {value:g}; give a field of view in {unit}, less than half a turn')
            return pixels / (2 * math.tan(angle / 2))
        return 0.0

    def _distortion(self) -> tuple[float, float, float, float, float]:
        coefficients = {key: self._number(key) for key in (*_DISTORTION_LIST, "k5", "k6")}
        if "distortion_params" in self.keys:
            listed = self._numbers("distortion_params", self.keys["distortion_params"])
            if listed.shape != (len(_DISTORTION_LIST),):
                raise self.error(f'"distortion_params" is not six numbers; list {", ".join(_DISTORTION_LIST)}')
            coefficients.update(zip(_DISTORTION_LIST, listed.tolist(), strict=True))
        model = self.keys.get("camera_model", "OPENCV")
        lenses = [] if str(model).upper() in _PERSPECTIVE_MODELS else [reprlib.repr(model)]
        lenses += [f'with "{key}"' for key in _OTHER_LENS_KEYS if self.keys.get(key)]
        lenses += [f'with "{key}"' for key in ("k4", "k5", "k6") if coefficients[key]]
        if lenses:
            raise self.error(f"the lens model {lenses[0]} is not supported; undistort the images to perspective ones")
        k1, k2, k3, p1, p2 = (coefficients[key] for key in _DISTORTION_KEYS)
        return k1, k2, k3, p1, p2

    def _pose(self) -> NDArray[np.float64]:
        matrix = self._numbers("transform_matrix", self.keys.get("transform_matrix", []))
        if matrix.shape not in ((4, 4), (3, 4)):
            raise self.error('has no 4x4 "transform_matrix"; give its camera-to-world pose as a list of rows')
        if np.abs(matrix[3:, :3]).max(initial=0) > 1e-4:
            raise self.error('the last row of "transform_matrix" is not 0 0 0 1; list its rows, not its columns')
        left, stretch, right = np.linalg.svd(matrix[:3, :3])
        if stretch[2] <= 1e-6 * stretch[0]:
            raise self.error("the pose is singular; correct it or remove the frame")
        if stretch[0] > _MAX_STRETCH * stretch[2]:
            raise self.error("the pose is sheared or unevenly scaled; export a rotation and a position only")
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = left @ right, matrix[:3, 3]
        if np.linalg.det(pose) < 0:
            raise self.error("the pose is mirrored; export right-handed axes: x right, y up, z backwards")
        return pose * FLIP_Y_AND_Z


def read_entries(path: Path) -> list[Entry]:
    """The frames of a transforms file in its own order; there is at least one."""
    document = _read_json(path)
    frames = document.get("frames") if isinstance(document, dict) else None
    if not isinstance(frames, list) or not frames or not all(isinstance(frame, dict) for frame in frames):
        raise RayloomError(f'{path}: has no list of "frames"; give a transforms file with one object for each camera')
    if len(frames) > MAX_FRAMES:
        raise RayloomError(f"{path}: lists {len(frames):,} frames; keep at most {MAX_FRAMES:,}")
    return [Entry(path, index, ChainMap(frame, document)) for index, frame in enumerate(frames)]


def _read_json(path: Path) -> Any:
    def without_nulls(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for key, value in pairs:
            if value is not None and keys.setdefault(key, value) is not value and keys[key] != value:
                raise RayloomError(f"{path}: gives {reprlib.repr(key)} twice, with different values; keep one")
        return keys

    try:
        if path.stat().st_size > MAX_BYTES:
            raise RayloomError(f"{path}: is larger than {MAX_BYTES >> 20} MiB; give a camera file with fewer frames")
        return json.loads(path.read_bytes(), object_pairs_hook=without_nulls)
    except OSError as error:
        raise RayloomError(f"{path}: cannot be read ({error.strerror}); check the file") from error
    except UnicodeDecodeError as error:
        raise RayloomError(f"{path}: is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        remedy = "check that it is complete, with no comments or trailing commas"
        raise RayloomError(f"{path}: is not valid JSON ({error}); {remedy}") from error
