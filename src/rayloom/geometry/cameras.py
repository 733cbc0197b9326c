"""Cameras in the user's own coordinates."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rayloom.errors import RayloomError

Array = NDArray[np.float64]
Lens = Literal["perspective", "fisheye", "equirectangular"]
LENSES: tuple[Lens, ...] = get_args(Lens)  # model files and kernels know a lens by its place here
Distortion = tuple[float, float, float, float, float]

_IDENTITY, _RIGID_ENOUGH = np.eye(3), 0.01


@dataclass(frozen=True, eq=False)
class Camera:
    """A camera with OpenCV axes (x right, y down, z forward) and pixel centres at +0.5.

    Attributes:
        pose: (4, 4) float64 camera-to-world matrix, whose rotation is orthonormal.
        fx, fy, cx, cy: focal lengths and principal point, in pixels. An equirectangular lens has fx pixels to a radian
            of longitude, and fy to one of latitude.
        distortion: OpenCV's k1, k2, k3, p1, p2; of a fisheye, OpenCV's k1, k2, k3, k4 and a zero.
        time: in a scene that moves, the moment that it shows, from 0 to 1.
    """

    pose: NDArray[np.float64]
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: Distortion = (0.0, 0.0, 0.0, 0.0, 0.0)
    lens: Lens = "perspective"
    time: float | None = None

    @classmethod
    def looking_at(
        cls, eye: ArrayLike, target: ArrayLike, *, up: ArrayLike = (0, 0, 1), width: int, height: int, focal: float
    ) -> Self:
        """A pinhole camera at `eye` with `target` in the middle of its picture."""
        forward = np.subtract(target, eye, dtype=np.float64)
        right = np.cross(forward, np.asarray(up, dtype=np.float64))
        axes = np.stack([right, np.cross(forward, right), forward], axis=1)
        pose = np.eye(4)
        pose[:3, :3], pose[:3, 3] = axes / np.linalg.norm(axes, axis=0), eye
        return cls(pose, width, height, focal, focal, width / 2, height / 2)

    @property
    def position(self) -> NDArray[np.float64]:
        return self.pose[:3, 3]

    @property
    def forward(self) -> NDArray[np.float64]:
        return self.pose[:3, 2]

    @property
    def depth_axis(self) -> NDArray[np.float64] | None:
        """What depth is measured along. None means each pixel's own ray, for lenses that can see behind them."""
        return self.forward if self.lens == "perspective" else None

    @property
    def is_rigid(self) -> bool:
        """Whether the pose is a finite rotation and shift, to the digits that files have."""
        turn = self.pose[:3, :3]
        return bool(np.abs(turn.T @ turn - _IDENTITY).max() < _RIGID_ENOUGH and math.isfinite(self.position.sum()))

    def panoramic(self) -> Self:
        """An equirectangular camera in the same pose and of the same size, which sees the whole sphere."""
        width, height = self.width, self.height
        focal = width / (2 * np.pi), height / np.pi
        return type(self)(
            self.pose, width, height, *focal, width / 2, height / 2, lens="equirectangular", time=self.time
        )

    def resized(self, width: int, height: int) -> Self:
        """The same view at another size."""
        x, y = width / self.width, height / self.height
        return replace(self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y)

    def downscaled(self, factor: float) -> Self:
        if not 1 <= factor < float("inf"):
            raise RayloomError(f"cannot downscale by {factor}; choose a factor of 1 or more")
        return self.resized(max(1, round(self.width / factor)), max(1, round(self.height / factor)))
