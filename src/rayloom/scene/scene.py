"""A scene maps rays to pixels. Here those become pictures, in the user's coordinates and units."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Vector, clamp, dot, function, zeros_like
from rayloom.errors import DivergedError, RayloomError
from rayloom.files import FilePath
from rayloom.geometry.boxes import Box, Crop, span_within
from rayloom.geometry.cameras import LENSES, Camera
from rayloom.geometry.rays import CameraTable, Rays, aim_at_every_pixel, camera_rays, depth_per_distance
from rayloom.geometry.space import Space
from rayloom.scene import model_file
from rayloom.scene.normals import normals_of_picture
from rayloom.scene.protocols import Pixels

MAX_PICTURE_PIXELS = 2**27
WHITE = (1.0, 1.0, 1.0)

_NOWHERE = math.nan
_STORED_AS_TENSORS = ("cameras", "other_cameras", "corrections")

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


class Framing(NamedTuple):
    """How a picture is taken, as kernels see it. `unit` is the inner box's radius in the capture's units."""

    camera: CameraTable
    crop: Crop | None
    background: Vector | None
    unit: float


class Adjustments(NamedTuple):
    """What training found to be wrong with each photograph.

    Attributes:
        log_gains: (cameras, 3) how much brighter it is than the scene.
        moves: (cameras, 6) the turn and the shift that correct its pose, in normalised space.
    """

    log_gains: Tensor
    moves: Tensor


@dataclass
class History:
    """How a scene came to be. `cameras` are those that it was trained on.

    Where those are too few to walk among, or repeat themselves, `other_cameras` take their place as `viewpoints`.
    """

    method: str
    settings: dict[str, Any]
    cameras: Sequence[Camera]
    steps: int = 0
    seconds: float = 0.0
    finished: bool = False  # whether training spent its budget
    corrections: Adjustments | None = None
    altered: bool = False  # by an edit or by keeping one moment, or fitted: no photographs show this scene
    other_cameras: Sequence[Camera] = ()

    @property
    def viewpoints(self) -> Sequence[Camera]:
        return self.other_cameras or self.cameras


@function
def _over(colour: Vector, light: float, background: Vector | None) -> Vector:
    if background is None:
        return colour / max(1.0 - light, 1e-6)
    return colour + light * background


@function
def develop(framing: Framing, picture: Picture, index: int, direction: Vector, footprint: float, seen: Pixels) -> None:
    """Writes what one ray saw into its pixel."""
    colour, light, distance = seen
    if footprint == 0.0:  # beyond the lens's rim
        colour, light, distance = zeros_like(colour), 1.0, _NOWHERE
    if not framing.camera.wide:
        distance *= dot(direction, framing.camera.forward[0])
    picture.rgb[index] = clamp(_over(colour, light, framing.background), 0.0, 1.0)
    picture.opacity[index], picture.depth[index] = 1.0 - light, distance * framing.unit


@kernel
def develop_rays(ray: int, framing: Framing, picture: Picture, rays: Rays, pixels: Pixels) -> None:
    seen = Pixels(pixels.colour[ray], pixels.transmittance[ray], pixels.distance[ray])
    develop(framing, picture, ray, rays.direction[ray], rays.footprint[ray], seen)


@kernel
def crop_rays(ray: int, crop: Crop, rays: Rays) -> None:
    rays.span[ray] = span_within(crop, rays.origin[ray], rays.direction[ray])


class Scene(ABC):
    moves = blends = costly_depth = False

    def __init__(self, space: Space, history: History, device: torch.device) -> None:
        self.space, self.history, self.device = space, history, device

    @abstractmethod
    def trace(self, rays: Rays) -> Pixels:
        """The rays, and the distances that come back, are in normalised space."""

    def normals(self, points: Tensor, directions: Tensor) -> Tensor | None:
        """(points, 3) unit normals at the normalised points where rays with these directions were stopped.

        None, if the scene knows no better than its pictures' depth does.
        """
        return None

    def distances(self, rays: Rays) -> Tensor:
        """A scene with `costly_depth` leaves them out of `trace`."""
        return self.trace(rays).distance

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """All that its method needs to build it again, beside the settings and the space."""

    def at(self, time: float) -> "Scene":
        """The still scene at a moment from 0 to 1. One that does not move is the same at all of them."""
        return self

    def blend(self, first: float, second: float) -> "Scene":
        """If it `blends`: the scene that goes straight from the code at one time to that at another."""
        raise RayloomError("this scene has no codes to blend; train a video with mvp")

    def render(
        self,
        camera: Camera,
        *,
        background: Colour | None = WHITE,
        depth: bool = False,
        normals: bool = False,
        crop: Box | None = None,
    ) -> Picture:
        """One ray through the centre of each pixel.

        A `background` of None leaves the picture transparent. With `crop`, only what lies in that box is shown.
        A light field gives its depth only with `depth` or `normals`; other scenes always do.
        A scene that moves is shown at the camera's time, or else at 0.
        """
        if self.moves:
            return self.at(camera.time or 0).render(
                camera, background=background, depth=depth, normals=normals, crop=crop
            )
        if not 0 < min(camera.width, camera.height) <= camera.width * camera.height <= MAX_PICTURE_PIXELS:
            limit = MAX_PICTURE_PIXELS / 1e6
            raise RayloomError(f"a {camera.width}x{camera.height} picture is empty or over {limit:.0f} megapixels")
        if not camera.is_rigid:
            raise RayloomError("a camera's pose is no rotation and shift; if it looks along `up`, give another `up`")
        framing = Framing(
            CameraTable.of_one(camera, self.space),
            None if crop is None else crop.in_space(self.space),
            None if background is None else np.array(background, np.float32).reshape(3),
            float(self.space.radius),
        )
        flat = Picture(*Pixels.empty(camera.width * camera.height, 3, self.device))
        self.draw(framing, flat)
        if self.costly_depth and (depth or normals):
            self._add_costly_depth(camera, flat)
        if normals:
            flat = flat._replace(normal=self._normals_in(camera, flat.depth))
        shape = camera.height, camera.width
        return Picture._make(None if part is None else part.view(*shape, *part.shape[1:]) for part in flat)

    def draw(self, framing: Framing, picture: Picture) -> None:
        """Fills a picture whose pixels go row by row. A scene with a fused renderer does all of this in one kernel."""
        count = len(picture.rgb)
        rays = Rays.empty(count, self.device)
        aim_at_every_pixel(count, framing.camera, rays)
        if framing.crop is not None:
            rays = rays._replace(span=torch.empty(count, 2, device=self.device))
            crop_rays(count, framing.crop, rays)
        develop_rays(count, framing, picture, rays, self.trace(rays))

    def _add_costly_depth(self, camera: Camera, picture: Picture) -> None:
        rays = camera_rays(camera, self.device, self.space)
        along = depth_per_distance(camera, rays.direction)
        picture.depth.copy_((self.distances(rays) * along * self.space.radius).where(picture.opacity > 0.5, _NOWHERE))

    def _normals_in(self, camera: Camera, depth: Tensor) -> Tensor:
        rays, hit = camera_rays(camera, self.device, self.space), depth.isfinite()
        directions, distances = rays.direction, depth / self.space.radius
        distances /= depth_per_distance(camera, directions)
        points, shape = rays.origin + distances[:, None] * directions, (camera.height, camera.width, 3)
        if (found := self.normals(points[hit], directions[hit])) is None:
            found = normals_of_picture(points.view(shape), directions.view(shape)).view(-1, 3)[hit]
        return torch.zeros_like(rays.origin).index_put_((hit,), found)

    def save(self, path: FilePath) -> None:
        """Writes a model file. One that is already there is replaced, but only by a whole file."""
        model_file.write(Path(path), self.contents())

    def contents(self) -> model_file.Contents:
        tensors, history = self.tensors(), self.history
        if not all(tensor.isfinite().all() for tensor in tensors.values() if tensor.is_floating_point()):
            raise DivergedError("the scene holds values that are not finite, and is not saved; train at a lower rate")
        description = {name: value for name, value in vars(history).items() if name not in _STORED_AS_TENSORS}
        if history.other_cameras:
            tensors |= {"other_cameras": _rows(history.other_cameras)}
        if any(camera.time is not None for camera in history.cameras):
            tensors |= {"times": torch.tensor([camera.time or 0 for camera in history.cameras], dtype=torch.float64)}
        if history.corrections is not None:
            tensors |= {"corrections": torch.cat(history.corrections, 1)}
        return model_file.Contents(
            description | {"space": dataclasses.asdict(self.space)}, tensors | {"cameras": _rows(history.cameras)}
        )


def stored_origin(contents: model_file.Contents) -> tuple[Space, History]:
    """The part of a model file that is the same for every method."""
    described = dict(contents.description)
    space = described.pop("space")
    described.pop("checkpoint", None)
    described.pop("signal", None)
    cameras = [_camera(row) for row in contents.tensors["cameras"].tolist()]
    if "times" in contents.tensors:
        times = model_file.expect(contents.tensors, "times", len(cameras)).tolist()
        cameras = [dataclasses.replace(camera, time=time) for camera, time in zip(cameras, times, strict=True)]
    history = History(**described, cameras=cameras)
    if "other_cameras" in contents.tensors:
        history.other_cameras = [_camera(row) for row in contents.tensors["other_cameras"].tolist()]
    if "corrections" in contents.tensors:
        history.corrections = Adjustments(
            *model_file.expect(contents.tensors, "corrections", len(cameras), 9).split([3, 6], 1)
        )
    return Space(**space | {"centre": tuple(space["centre"])}), history


def _rows(cameras: Sequence[Camera]) -> Tensor:
    return torch.from_numpy(np.array([_row(camera) for camera in cameras], np.float64))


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
