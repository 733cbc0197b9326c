"""A scene maps rays to pixels. Here those become pictures, in the user's coordinates and units."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, dot, vector, zeros_like
from rayloom.errors import DivergedError, RayloomError
from rayloom.geometry.cameras import LENSES, Camera
from rayloom.geometry.rays import Rays, camera_rays
from rayloom.geometry.space import Space
from rayloom.scene import model_file
from rayloom.scene.protocols import Pixels

MAX_PICTURE_PIXELS = 2**27
WHITE = (1.0, 1.0, 1.0)

_NOWHERE = math.nan

Colour = tuple[float, float, float]


class Picture(NamedTuple):
    """float32 tensors on the scene's device.

    Attributes:
        rgb: (height, width, 3) sRGB from 0 to 1, over the background; with none, the colour that `opacity` covers.
        opacity: (height, width).
        depth: (height, width) in the capture's units; NaN where nothing is hit. It is along the optical axis of a
            perspective lens, and along the ray for other lenses.
        normal: (height, width, 3) unit vectors in the capture's axes, zero where nothing is hit; None unless asked for.
    """

    rgb: Tensor
    opacity: Tensor
    depth: Tensor
    normal: Tensor | None = None


@dataclass
class History:
    """How a scene came to be. `cameras` are those that it was trained on."""

    method: str
    settings: dict[str, Any]
    cameras: Sequence[Camera]
    steps: int = 0
    seconds: float = 0.0
    finished: bool = False  # whether training spent its budget


@kernel
def develop(
    ray: int, rays: Rays, pixels: Pixels, unit: float, axis: Colour | None, background: Colour | None, picture: Buffer
) -> None:
    colour, light, distance = pixels.colour[ray], pixels.transmittance[ray], pixels.distance[ray]
    if rays.footprint[ray] == 0.0:  # beyond a fisheye's rim
        colour, light, distance = zeros_like(colour), 1.0, _NOWHERE
    if background is None:
        picture.rgb[ray] = colour / max(1.0 - light, 1e-6)
    else:
        picture.rgb[ray] = colour + light * vector(*background)
    picture.opacity[ray] = 1.0 - light
    if axis is not None:
        distance *= dot(rays.direction[ray], vector(*axis))
    picture.depth[ray] = distance * unit


class Scene(ABC):
    def __init__(self, space: Space, history: History, device: torch.device) -> None:
        self.space, self.history, self.device = space, history, device

    @abstractmethod
    def trace(self, rays: Rays) -> Pixels:
        """The rays, and the distances that come back, are in normalised space."""

    @abstractmethod
    def normals(self, points: Tensor, directions: Tensor) -> Tensor:
        """(points, 3) unit normals at the normalised points where rays with these directions were stopped."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """All that its method needs to build it again, beside the settings and the space."""

    def render(self, camera: Camera, *, background: Colour | None = WHITE, normals: bool = False) -> Picture:
        """One ray through the centre of each pixel. A `background` of None leaves the picture transparent."""
        if not 0 < min(camera.width, camera.height) <= camera.width * camera.height <= MAX_PICTURE_PIXELS:
            limit = MAX_PICTURE_PIXELS / 1e6
            raise RayloomError(f"a {camera.width}x{camera.height} picture is empty or over {limit:.0f} megapixels")
        rays = camera_rays(camera, self.device, self.space)
        pixels = self.trace(rays)
        flat = Picture(*(torch.empty_like(column) for column in pixels))
        axis = None if camera.depth_axis is None else tuple(camera.depth_axis.tolist())
        develop(
            len(flat.rgb),
            rays,
            pixels,
            float(self.space.radius),
            axis,
            None if background is None else (float(background[0]), float(background[1]), float(background[2])),
            flat,
        )
        if normals:
            hit = flat.depth.isfinite()
            points = rays.origin[hit] + pixels.distance[hit, None] * rays.direction[hit]
            found = self.normals(points, rays.direction[hit])
            flat = flat._replace(normal=torch.zeros_like(flat.rgb).index_put_((hit,), found))
        return Picture._make(
            None if part is None else part.unflatten(0, (camera.height, camera.width)) for part in flat
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a model file. One that is already there is replaced, but only by a whole file."""
        model_file.write(Path(path), self.contents())

    def contents(self) -> model_file.Contents:
        tensors, history = self.tensors(), self.history
        if not all(tensor.isfinite().all() for tensor in tensors.values() if tensor.is_floating_point()):
            raise DivergedError("the scene holds values that are not finite, and is not saved; train at a lower rate")
        description = {name: value for name, value in vars(history).items() if name != "cameras"}
        cameras = torch.tensor([_row(camera) for camera in history.cameras], dtype=torch.float64)
        return model_file.Contents(
            description | {"space": dataclasses.asdict(self.space)}, tensors | {"cameras": cameras}
        )


def stored_origin(contents: model_file.Contents) -> tuple[Space, History]:
    """The part of a model file that is the same for every method."""
    described = dict(contents.description)
    space = described.pop("space")
    described.pop("checkpoint", None)
    cameras = [_camera(row) for row in contents.tensors["cameras"].tolist()]
    return Space(**space | {"centre": tuple(space["centre"])}), History(**described, cameras=cameras)


def _row(camera: Camera) -> list[float]:
    intrinsics = camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy
    return [*camera.pose.flat, *intrinsics, *camera.distortion, LENSES.index(camera.lens)]


def _camera(row: list[float]) -> Camera:
    width, height, fx, fy, cx, cy, k1, k2, k3, p1, p2, lens = row[16:]
    if lens not in range(len(LENSES)):
        raise ValueError(f"a camera has the unknown lens {lens:g}")
    if not np.isfinite(row).all() or min(width, height) < 1 or min(fx, fy) <= 0:
        raise ValueError("a camera has an impossible pose, size or focal length")
    pose = np.array(row[:16]).reshape(4, 4)
    return Camera(pose, int(width), int(height), fx, fy, cx, cy, (k1, k2, k3, p1, p2), LENSES[int(lens)])
