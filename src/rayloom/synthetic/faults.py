"""What goes wrong in real captures, added to a clean one."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from rayloom.captures.capture import Capture
from rayloom.geometry.gaze import centred

Pixels = NDArray[np.uint8]


def repainted(capture: Capture, folder: Path, paint: Callable[[int, Pixels], Pixels]) -> Capture:
    """`paint` takes the number of a training view and its RGBA pixels. The results are written into `folder`."""
    views = []
    folder.mkdir(parents=True, exist_ok=True)
    for index, view in enumerate(capture.training):
        views.append(replace(view, image=folder / f"{index:05d}.png", orientation=1))
        Image.fromarray(paint(index, view.read().copy())).save(views[-1].image, compress_level=1)
    return replace(capture, views=(*views, *capture.held_out))


def with_drifting_exposure(capture: Capture, folder: Path) -> Capture:
    """Brightness swings slowly by 12% and jumps by 6%, and each channel by another 3%. On average it is unchanged."""
    count, random = len(capture.training), np.random.default_rng(0)
    swing = 0.12 * np.sin(np.arange(count) / 5) + 0.06 * random.normal(size=count)
    logs = swing[:, None] + 0.03 * random.normal(size=(count, 3))
    gains = np.column_stack([np.exp(logs - logs.mean(0)), np.ones(count)])
    return repainted(capture, folder, lambda index, rgba: (rgba * gains[index]).round().clip(0, 255).astype(np.uint8))


def with_passer_by(capture: Capture, folder: Path) -> Capture:
    """A figure crosses three neighbouring photographs, and stands in two more.

    The clean forms of those five become the held-out views, since a ghost shows best from where it was seen.
    """
    count = len(capture.training)
    shown = [count // 5, count // 5 + 1, count // 5 + 2, 3 * count // 5, 4 * count // 5]

    def paint(index: int, rgba: Pixels) -> Pixels:
        picture = Image.fromarray(rgba)
        if index in shown:
            pen, (width, height), x = ImageDraw.Draw(picture), picture.size, 0.3 + 0.1 * shown.index(index)
            parts = ((0.05, 0.15, 0.3, "#dcaa8c"), (0.1, 0.3, 0.6, "#c81e28"), (0.07, 0.6, 0.95, "#1e285a"))
            for half_width, top, bottom, colour in parts:
                pen.rectangle(
                    ((x - half_width) * width, top * height, (x + half_width) * width, bottom * height), colour
                )
        return np.asarray(picture)

    clean = (replace(capture.training[index], held_out=True) for index in shown)
    return replace(capture, views=(*repainted(capture, folder, paint).training, *clean))


def with_shaken_poses(capture: Capture, degrees: float) -> Capture:
    """Each camera turns by about so much around each axis, and shifts by half as much of the cameras' spread."""
    errors = np.radians(degrees) * np.random.default_rng(0).normal(size=(len(capture.training), 2, 3))
    spread, views = centred(capture.cameras)[2], []
    for view, (turn, shift) in zip(capture.training, errors - errors.mean(0), strict=True):
        pose = view.camera.pose.copy()
        left, _, right = np.linalg.svd(pose[:3, :3] + np.cross(turn, pose[:3, :3], axis=0))
        pose[:3, :3], pose[:3, 3] = left @ right, pose[:3, 3] + shift * spread / 2
        views.append(replace(view, camera=replace(view.camera, pose=pose)))
    return replace(capture, views=(*views, *capture.held_out))
