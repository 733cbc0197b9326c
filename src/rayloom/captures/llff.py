"""LLFF's `poses_bounds.npy`: one row for each photograph, in the order of their names."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rayloom.captures import checks
from rayloom.captures.calibration import calibrated
from rayloom.captures.finding import ImageFinder, image_folders, list_images
from rayloom.captures.frames import Frame, Listing
from rayloom.captures.layers import map_array
from rayloom.errors import RayloomError

_ROW = 17  # a 3x5 matrix, then the nearest and the farthest depth


def read_llff(file: Path) -> Listing:
    with checks.reading(file, checks.MAX_CAMERA_BYTES):
        rows = map_array(file)
    if rows.shape[1:] != (_ROW,) or not len(rows):
        raise RayloomError(f"{file}: has the shape {rows.shape}; give LLFF's {_ROW} numbers for each image")
    checks.check_count(file, len(rows))
    sets = [images for folder in image_folders(file.parent) if (images := list_images(file.parent / folder))]
    images = next((each for each in sets if len(each) == len(rows)), [])
    names = [f"{image.parent.name}/{image.name}" for image in images] if images else [None] * len(rows)
    frames = [_frame(row, name, f"{file}: row {i}") for i, (row, name) in enumerate(zip(rows, names, strict=True))]
    refusal = None
    if sets and not images:
        refusal = (
            f"{sets[0][0].parent}: has {len(sets[0])} images for the {len(rows)} poses in {file.name}, which names "
            "none; keep exactly the images that it was made from"
        )
    return Listing("llff", file, ImageFinder(file.parent, home="images"), frames, refusal=refusal)


def _frame(row: NDArray[np.number], name: str | None, where: str) -> Frame:
    values = checks.numbers(row, "the row", where)
    down, right, backwards, position, (height, width, focal) = values[:15].reshape(3, 5).T
    pose = checks.rigid_pose(np.stack([right, down, -backwards, position], 1), where)
    calibration = calibrated(
        pose, (width, height), "SIMPLE_PINHOLE", {"f": focal, "cx": width / 2, "cy": height / 2}, where
    )
    near, far = values[15:].tolist()
    return Frame.fixed(name, calibration, (near, far) if 0 < near < far else None)
