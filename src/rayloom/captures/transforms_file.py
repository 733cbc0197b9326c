"""The contents of a transforms file, as Blender scripts, instant-ngp and nerfstudio write it: frames and cameras."""

import json
import math
import re
import reprlib
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayloom.captures import checks
from rayloom.captures.calibration import Calibration, calibrated, parameter_names
from rayloom.captures.images import Size
from rayloom.errors import RayloomError

FLIP_Y_AND_Z = np.array([1.0, -1.0, -1.0, 1.0])  # of a pose's columns: OpenGL's axes to OpenCV's, and back

_DISTORTION_LIST = ("k1", "k2", "k3", "k4", "p1", "p2")
_PERSPECTIVE_MODELS = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL", "PERSPECTIVE")
_FISHEYE_MODELS = ("OPENCV_FISHEYE", "FISHEYE", "SIMPLE_FISHEYE", "RADIAL_FISHEYE", "SIMPLE_RADIAL_FISHEYE")
_STRING_OR_COMMENT = re.compile(rb'("(?:[^"\\]|\\.)*+"?)|//[^\r\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


@dataclass(frozen=True)
class Entry:
    """One of a file's `frames`, which inherits the keys that it lacks from the top level."""

    file: Path
    index: int
    keys: ChainMap[str, Any]

    @cached_property
    def where(self) -> str:
        listed = self.keys.get("file_path")
        return f"{self.file}: frame {self.index}" + (f" ({listed[-100:]!r})" if isinstance(listed, str) else "")

    def error(self, problem: str) -> RayloomError:
        return RayloomError(f"{self.where}: {problem}")

    def path(self, key: str) -> str | None:
        listed = self.keys.get(key)
        if not isinstance(listed, str | None):
            raise self.error(f'"{key}" is {reprlib.repr(listed)}; write a file\'s name in quotes')
        return listed

    def number(self, key: str, default: float = 0.0) -> float:
        if key not in self.keys:
            return default
        if isinstance(value := self.keys[key], bool | list):
            raise self.error(f'"{key}" is {reprlib.repr(value)}; write it as one number')
        return float(checks.numbers(value, f'"{key}"', self.where))

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.keys.get(key, default)) not in (True, False):
            raise self.error(f'"{key}" is {reprlib.repr(value)}; write true or false, without quotes')
        return bool(value)

    @cached_property
    def time(self) -> float | None:
        try:
            return self.number("time") if "time" in self.keys else None
        except RayloomError:  # a date, which some capture apps record under the same key
            return None

    @property
    def is_fisheye(self) -> bool:
        return self._model().endswith("FISHEYE")

    def calibrate(self, image_size: Size | None) -> Calibration:
        """The camera at the size that the file states, or else at `image_size`."""
        if self.flag("from_mitsuba"):
            raise self.error("Mitsuba's axes are not supported; export the poses with OpenGL's")
        model, (width, height) = self._model(), self._size(image_size)
        cx, cy = self.number("cx", width / 2), self.number("cy", height / 2)
        if "w" not in self.keys and "h" not in self.keys and not (0 < cx < width and 0 < cy < height):
            raise self.error('"cx" and "cy" lie outside the image; add the "w" and "h" that they were measured at')
        if model == "EQUIRECTANGULAR":
            parameters = self._sphere(width, height, cx, cy)
        else:
            fx, fy = self._focal_lengths(width, height)
            model, coefficients = self._distortion(model)
            parameters = {**coefficients, "f": fx, "fx": fx, "fy": fy, "cx": cx, "cy": cy}
        return calibrated(self._pose(), (width, height), model, parameters, self.where)

    def _model(self) -> str:
        """COLMAP's name for the lens. A frame's own choice outranks the top level's."""
        if self.flag("orthographic") or any(self.number(f"ftheta_p{power}") for power in range(5)):
            raise self.error("orthographic and f-theta lenses are not supported; undistort the images")
        for level in self.keys.maps:
            if any(key in level and self.flag(key) for key in ("latlong", "equirectangular")):
                return "EQUIRECTANGULAR"
            model = str(level.get("camera_model", "")).upper()
            if "is_fisheye" in level and self.flag("is_fisheye") and not model.endswith("FISHEYE"):
                return "OPENCV_FISHEYE"
            if model:
                return model
        return "OPENCV"

    def _size(self, image_size: Size | None) -> Size:
        if "w" in self.keys and "h" in self.keys:
            width, height = self.number("w"), self.number("h")
        elif image_size is None:
            raise self.error('has neither an image nor a size; add "w" and "h" to the file')
        else:
            aspect = image_size[0] / image_size[1]
            width = self.number("w", self.number("h", image_size[1]) * aspect)
            height = self.number("h", width / aspect)
        return checks.checked_size(width, height, self.where)

    def _sphere(self, width: int, height: int, cx: float, cy: float) -> dict[str, float]:
        """nerfstudio's focal lengths span half a turn. instant-ngp's panoramas are whole, whatever else they state."""
        if str(self.keys.get("camera_model")).upper() != "EQUIRECTANGULAR":
            return {"w": width, "h": height}
        across = 2 * self.number("fl_x", width / 2)
        return {"w": across, "h": self.number("fl_y", height * across / width), "cx": cx, "cy": cy}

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
            value = self.number(key)
            if key.startswith("fl_"):
                if value < 1:  # a fraction of the image's size, or metres
                    raise self.error(f'"{key}" is {value:g}; give a positive focal length in pixels')
                return value
            angle, unit = (math.radians(value), "degrees") if key.endswith("_fov") else (value, "radians")
            if not 1e-9 < angle < math.pi:
                raise self.error(f'"{key}" is {value:g}; give a field of view in {unit}, less than half a turn')
            return pixels / (2 * math.tan(angle / 2))
        return 0.0

    def _distortion(self, named: str) -> tuple[str, dict[str, float]]:
        """The widest model of the named one's family, since files give whichever coefficients they have."""
        model = {"SIMPLE_DIVISION": "DIVISION"}.get(named, named)
        if named in _PERSPECTIVE_MODELS or named in _FISHEYE_MODELS:
            model = "FULL_OPENCV" if named in _PERSPECTIVE_MODELS else "THIN_PRISM_FISHEYE"
        names = [name for name in parameter_names(model, self.where) if name not in ("fx", "fy", "cx", "cy")]
        if model in ("FOV", "DIVISION", "EUCM") and not all(name in self.keys for name in names):
            raise self.error(f"the lens model {named} lacks a coefficient; give {' and '.join(map(json.dumps, names))}")
        coefficients = {name: self.number(name) for name in names}
        if "distortion_params" in self.keys:
            listed = checks.numbers(self.keys["distortion_params"], '"distortion_params"', self.where)
            if listed.shape != (len(_DISTORTION_LIST),):
                raise self.error(f'"distortion_params" is not six numbers; list {", ".join(_DISTORTION_LIST)}')
            coefficients.update(zip(_DISTORTION_LIST, listed.tolist(), strict=True))
        if model == "FULL_OPENCV" != named and not (coefficients["k5"] or coefficients["k6"]):
            coefficients["r8"] = coefficients.pop("k4")  # nerfstudio's k4 continues the polynomial; OpenCV's divides
        return model, coefficients

    def _pose(self) -> NDArray[np.float64]:
        matrix = checks.numbers(self.keys.get("transform_matrix", []), '"transform_matrix"', self.where)
        if matrix.shape not in ((4, 4), (3, 4)):
            raise self.error('has no 4x4 "transform_matrix"; give its camera-to-world pose as a list of rows')
        return checks.rigid_pose(matrix, self.where) * FLIP_Y_AND_Z


def read_entries(path: Path) -> list[Entry]:
    """The frames of a transforms file in its own order; there is at least one."""
    document = read_json(path)
    frames = document.get("frames") if isinstance(document, dict) else None
    if not isinstance(frames, list) or not frames or not all(isinstance(frame, dict) for frame in frames):
        raise RayloomError(f'{path}: has no list of "frames"; give a transforms file with one object for each camera')
    checks.check_count(path, len(frames))
    return [Entry(path, index, ChainMap(frame, document)) for index, frame in enumerate(frames)]


def read_json(path: Path) -> Any:
    def without_nulls(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for key, value in pairs:
            if value is not None and keys.setdefault(key, value) is not value and keys[key] != value:
                raise RayloomError(f"{path}: gives {reprlib.repr(key)} twice, with different values; keep one")
        return keys

    def without_comment(match: re.Match[bytes]) -> bytes:
        return match[1] or b" " + b"\n" * match[0].count(b"\n")  # errors keep their line numbers

    try:
        with checks.reading(path, checks.MAX_CAMERA_BYTES):
            uncommented = _STRING_OR_COMMENT.sub(without_comment, path.read_bytes())
            return json.loads(uncommented, object_pairs_hook=without_nulls)
    except (ValueError, RecursionError) as error:
        remedy = "check that it is complete, with no trailing commas"
        raise RayloomError(f"{path}: is not valid JSON ({error}); {remedy}") from error
