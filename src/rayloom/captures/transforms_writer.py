"""Writing cameras as a transforms file that nerfstudio and instant-ngp read too."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayloom.captures.points import write_ply
from rayloom.captures.transforms_file import FLIP_Y_AND_Z
from rayloom.files import replacing
from rayloom.geometry.cameras import Camera

POINTS_FILE = "sparse_pc.ply"


def write_transforms(
    path: Path,
    cameras: Sequence[Camera],
    names: Sequence[str],
    *,
    points: NDArray[np.floating] | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Writes nerfstudio's form of the file.

    Args:
        names: the images' paths from the file's folder.
        points: (points, 3) in the cameras' world, written beside the file as `sparse_pc.ply`.
        extra: further top-level keys.
    """
    lenses = [_lens_keys(camera) for camera in cameras]
    shared = lenses[0] if lenses and all(lens == lenses[0] for lens in lenses) else {}
    frames = [
        {"file_path": name, **({} if shared else lens), "transform_matrix": (camera.pose * FLIP_Y_AND_Z).tolist()}
        | ({} if camera.time is None else {"time": camera.time})
        for camera, name, lens in zip(cameras, names, lenses, strict=True)
    ]
    top = {"camera_model": lenses[0]["camera_model"] if lenses else "OPENCV", **shared, **(extra or {})}
    if points is not None:
        write_ply(path.with_name(POINTS_FILE), points)
        top["ply_file_path"] = POINTS_FILE
    text = json.dumps({**top, "frames": frames}, indent=1, default=float)
    with replacing(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def _lens_keys(camera: Camera) -> dict[str, Any]:
    keys = {"w": int(camera.width), "h": int(camera.height), "fl_x": camera.fx, "fl_y": camera.fy}
    keys |= {"cx": camera.cx, "cy": camera.cy}
    if camera.lens == "equirectangular":  # nerfstudio's focal length spans half a turn
        half_turn = {"fl_x": camera.fx * math.pi, "fl_y": camera.fy * math.pi}
        return {"camera_model": "EQUIRECTANGULAR", "latlong": True, **keys, **half_turn}
    if camera.lens == "fisheye":
        coefficients = zip(("k1", "k2", "k3", "k4"), camera.distortion[:4], strict=True)
        return {"camera_model": "OPENCV_FISHEYE", "is_fisheye": True, **keys, **dict(coefficients)}
    return {
        "camera_model": "OPENCV",
        **keys,
        **dict(zip(("k1", "k2", "k3", "p1", "p2"), camera.distortion, strict=True)),
    }
