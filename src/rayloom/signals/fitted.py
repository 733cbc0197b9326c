"""What the scenes of all signals share."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import Space
from rayloom.scene import model_file
from rayloom.scene.scene import History, Scene
from rayloom.signals.regression import Domain, Regressor

_ELEVATIONS, _AZIMUTHS = (20, -15, 50), 16
_DISTANCE, _SIZE, _FOCAL = 3.25, 800, 1200.0

Restorer = Callable[[Domain], Regressor]


class Fitted(Scene):
    """A scene that stands for an image, a mesh or a volume.

    Attributes:
        score: how well it does that, by name: `psnr` or `iou`.
    """

    kind: ClassVar[str]
    regressor: Regressor
    score: Mapping[str, float] = {}

    @classmethod
    @abstractmethod
    def restore(cls, contents: model_file.Contents, space: Space, history: History, regressor: Restorer) -> Self:
        """Raises ValueError if the contents do not fit."""

    def facts(self) -> dict[str, Any]:
        """What a model file says of the signal."""
        return {"kind": self.kind, **self.score}

    def at_detail(self, level: float) -> "Fitted":
        """The same signal at a level of detail, from 1 up; it need not be whole."""
        coarser = copy.copy(self)
        coarser.regressor = self.regressor.at_detail(level)
        return coarser

    def tensors(self) -> dict[str, Tensor]:
        return self.regressor.tensors()

    def contents(self) -> model_file.Contents:
        description, tensors = super().contents()
        return model_file.Contents(description | {"signal": self.facts()}, tensors)


def named(scene: Scene) -> str:
    """For messages."""
    return f"a fitted {scene.kind}" if isinstance(scene, Fitted) else f"a scene of the method {scene.history.method}"


def level_axes(up: int) -> np.ndarray:
    """Rows: right, backwards and up. Seen from the front, a model with y up faces +z, and one with z up faces -y."""
    upwards, right = np.eye(3)[up], np.eye(3)[int(up == 0)]
    return np.array([right, np.cross(upwards, right), upwards])


def cameras_around(space: Space, up: int, reach: float) -> list[Camera]:
    """They stand in for a capture's, for orbits, the viewer and baking. Each sees all within `reach` of the middle."""
    axes, cameras = level_axes(up), []
    for elevation in map(math.radians, _ELEVATIONS):
        for azimuth in np.linspace(0, 2 * math.pi, _AZIMUTHS, endpoint=False):
            way = np.array([math.sin(azimuth), -math.cos(azimuth), math.tan(elevation)]) * math.cos(elevation)
            eye = space.centre + _DISTANCE * reach * space.radius * way @ axes
            cameras.append(Camera.looking_at(eye, space.centre, up=axes[2], width=_SIZE, height=_SIZE, focal=_FOCAL))
    return cameras
