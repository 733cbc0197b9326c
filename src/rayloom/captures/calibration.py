"""Lens models, named as COLMAP names them, as cameras."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayloom.captures.checks import checked_size, numbers
from rayloom.captures.resampling import SourceLens
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera, Lens

PARAMETERS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "FOV": "fx fy cx cy omega",
    "SIMPLE_DIVISION": "f cx cy k",
    "DIVISION": "fx fy cx cy k",
    "EUCM": "fx fy cx cy alpha beta",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 p1 p2 k3 k4 sx1 sy1",
    "RAD_TAN_THIN_PRISM_FISHEYE": "fx fy cx cy k0 k1 k2 k3 k4 k5 p0 p1 s0 s1 s2 s3",
    "EQUIRECTANGULAR": "w h",
}
_PINHOLE = ("f", "fx", "fy", "cx", "cy")


class Calibration(NamedTuple):
    """A camera; and if that only approximates the real lens, the lens from which its pictures must be resampled."""

    camera: Camera
    source_lens: SourceLens | None = None


def parameter_names(model: str, where: str) -> list[str]:
    if model not in PARAMETERS:
        raise RayloomError(
            f"{where}: the lens model {reprlib.repr(model)} is not supported; undistort the images to perspective ones"
        )
    return PARAMETERS[model].split()


def calibrated(
    pose: NDArray[np.float64], size: tuple[float, float], model: str, parameters: Mapping[str, float], where: str
) -> Calibration:
    """Checks a lens and gives it a pose.

    Args:
        parameters: by the model's names, zero where absent; also "skew" and "r8", as `SourceLens` has them.
    """
    names = parameter_names(model, where)
    width, height = checked_size(*size, where)
    values = defaultdict(
        float, zip(parameters, numbers([*parameters.values()], "the lens", where).tolist(), strict=True)
    )
    if model == "EQUIRECTANGULAR":
        across, down = values["w"], values["h"]  # the pixels of a whole sphere
        if width > across + 1 or height > down + 1 or min(across, down) < 1:
            raise RayloomError(f"{where}: the panorama spans more than a sphere; correct its focal lengths")
        centre = values.get("cx", across / 2), values.get("cy", down / 2)
        return Calibration(
            Camera(pose, width, height, across / math.tau, down / math.pi, *centre, lens="equirectangular")
        )

    fx, fy = (values["f"], values["f"]) if "f" in names else (values["fx"], values["fy"])
    if min(fx, fy) < 1:  # a fraction of the image's size, or metres
        raise RayloomError(f"{where}: the focal length is {min(fx, fy):g}; give a positive focal length in pixels")
    lens: Lens = "fisheye" if model.endswith("FISHEYE") else "perspective"
    camera = Camera(pose, width, height, fx, fy, values["cx"], values["cy"], lens=lens)
    slots = ["k1", "k2", "k3", "k4", None] if lens == "fisheye" else ["k1", "k2", "k3", "p1", "p2"]
    if model == "RAD_TAN_THIN_PRISM_FISHEYE":  # counts its coefficients from zero
        slots = ["k0", "k1", "k2", "k3", None]
    beyond = {*names, "skew", "r8"} - {*_PINHOLE, *slots} - {"beta"}  # EUCM's beta acts only through its alpha
    if not any(values[name] for name in beyond):
        a, b, c, d, e = (values[name] if name and name in names else 0.0 for name in slots)
        return Calibration(replace(camera, distortion=(a, b, c, d, e)))
    source = SourceLens(model, width, height, tuple(values[name] for name in names), values["skew"], values["r8"])
    nearest = source.nearest_camera()
    if nearest is None:
        raise RayloomError(f"{where}: the {model} lens maps no rays to its pixels; correct its coefficients")
    return Calibration(replace(nearest, pose=pose), source)
