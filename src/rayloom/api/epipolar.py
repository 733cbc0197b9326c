"""Epipolar images of any scene."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.scene.scene import WHITE, Colour, Scene

MAX_POSITIONS = 2**14

_USUAL_BASELINE = 0.5  # of the inner box's radius


def epipolar_image(
    scene: Scene,
    camera: Camera,
    *,
    row: int | None = None,
    baseline: float | None = None,
    positions: int | None = None,
    background: Colour | None = WHITE,
) -> Tensor:
    """(positions, width, 3): one row of the camera's picture, as the camera slides from its left to its right.

    A diffuse point draws a straight line, which leans the more the nearer it is.

    Args:
        row: the middle one by default.
        baseline: the length of the slide in the capture's units; by default, a quarter of the inner box.
        positions: by default, as many as the picture has rows.
    """
    row, positions = camera.height // 2 if row is None else row, camera.height if positions is None else positions
    baseline = _USUAL_BASELINE * scene.space.radius if baseline is None else baseline
    if not (0 <= row < camera.height and 0 < positions <= MAX_POSITIONS and 0 < baseline < np.inf):
        raise RayloomError(
            f"an epipolar image needs a row of the picture, a positive baseline, and 1 to {MAX_POSITIONS} positions"
        )
    line, rows = dataclasses.replace(camera, height=1, cy=camera.cy - row), []
    for share in (np.arange(positions) + 0.5) / positions - 0.5:
        pose = camera.pose.copy()
        pose[:3, 3] += share * baseline * pose[:3, 0]
        rows.append(scene.render(dataclasses.replace(line, pose=pose), background=background).rgb)
    return torch.cat(rows)
