"""Rays, and the kernels' view of cameras."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, dot, function, maximum, sqrt, to_float, to_int, vector
from rayloom.geometry.cameras import LENSES, Camera
from rayloom.geometry.lenses import (
    coefficients,
    equirectangular_point,
    equirectangular_ray,
    fisheye_point,
    fisheye_ray,
    perspective_point,
    perspective_ray,
    rim,
)
from rayloom.geometry.space import Space

_FISHEYE, _EQUIRECTANGULAR = float(LENSES.index("fisheye")), float(LENSES.index("equirectangular"))
_TINY, _NOWHERE = 1e-30, float("nan")


class Rays(NamedTuple):
    """A batch of rays.

    Attributes:
        origin, direction: (rays, 3); directions have unit length.
        footprint: (rays,) the width of the ray's pixel at unit distance: the root of its solid angle. It is zero for
            a pixel beyond its lens's rim, whose ray is finite but means nothing.
        condition: (rays,) what else the ray depends on; in training, the index of its photograph.
        span: (rays, 2) the nearest and the farthest distance to look at; without it, all of the ray and the sky.
    """

    origin: Buffer
    direction: Buffer
    footprint: Buffer = None
    condition: Buffer = None
    span: Buffer = None

    @classmethod
    def empty(cls, count: int, device: torch.device) -> "Rays":
        return cls(*(torch.empty(count, *shape, device=device) for shape in ((3,), (3,), (), ())))


class CameraTable(NamedTuple):
    """Cameras in normalised space, one to a row."""

    size: Buffer
    focal: Buffer
    principal: Buffer
    radial: Buffer
    tangential: Buffer
    lens: Buffer  # its place in LENSES
    rim: Buffer
    right: Buffer
    down: Buffer
    forward: Buffer
    position: Buffer
    wide: bool  # whether any lens is not perspective; otherwise the other lenses' code is left out of kernels

    @classmethod
    def of(cls, cameras: Sequence[Camera], space: Space, device: torch.device) -> "CameraTable":
        columns = [np.stack(column).ravel() for column in zip(*(_row(each, space) for each in cameras), strict=True)]
        together = torch.from_numpy(np.concatenate(columns)).to(device)  # one transfer
        parts = [part.view(len(cameras), -1) for part in together.split([len(column) for column in columns])]
        return cls._make([*parts, any(camera.lens != "perspective" for camera in cameras)])

    @classmethod
    def of_one(cls, camera: Camera, space: Space) -> "CameraTable":
        """It travels with a kernel's launch, so a frame waits for no transfer."""
        return cls._make([*((part,) for part in _row(camera, space)), camera.lens != "perspective"])


def _row(camera: Camera, space: Space) -> list[NDArray[np.float32]]:
    parts = (
        (camera.width, camera.height),
        (camera.fx, camera.fy),
        (camera.cx, camera.cy),
        *coefficients(camera.distortion, camera.lens),
        (LENSES.index(camera.lens),),
        rim(camera.distortion, camera.lens),
        *camera.pose[:3, :3].T,
        space.normalise(camera.position),
    )
    return [np.array(part, np.float32) for part in parts]


@function
def pixel_ray(cameras: CameraTable, view: int, pixel: Vector) -> tuple[Vector, float]:
    """The direction and the footprint of the ray through the centre of the integer `pixel` (column, row)."""
    focal = cameras.focal[view]
    seen = (pixel + 0.5 - cameras.principal[view]) / focal
    if cameras.wide and cameras.lens[view].x == _FISHEYE:
        way, solid_angle = fisheye_ray(cameras.radial[view], cameras.rim[view], seen)
    elif cameras.wide and cameras.lens[view].x == _EQUIRECTANGULAR:
        way, solid_angle = equirectangular_ray(seen)
    else:
        way, solid_angle = perspective_ray(cameras.radial[view], cameras.tangential[view], cameras.rim[view], seen)
    direction = way.x * cameras.right[view] + way.y * cameras.down[view] + way.z * cameras.forward[view]
    return direction, sqrt(solid_angle / (focal.x * focal.y))


@function
def aim(rays: Rays, ray: int, cameras: CameraTable, view: int, pixel: Vector) -> None:
    rays.direction[ray], rays.footprint[ray] = pixel_ray(cameras, view, pixel)
    rays.origin[ray], rays.condition[ray] = cameras.position[view], to_float(view)


@function
def project(cameras: CameraTable, view: int, offset: Vector) -> tuple[Vector, Vector, bool]:
    """Where the camera shows what lies at `offset` from it, in the world's axes: the inverse of `aim`.

    Returns:
        The place (x, y) in pixels, whose centres are at +0.5. It may lie outside the picture.
        How many pixels the place moves along x and along y at most, for each radian that the offset turns.
        Whether the lens can show that direction. If not, the place is the finite one on its rim that is nearest.
    """
    way = vector(dot(offset, cameras.right[view]), dot(offset, cameras.down[view]), dot(offset, cameras.forward[view]))
    way *= 1.0 / sqrt(maximum(dot(way, way), _TINY))
    radial, edge, focal = cameras.radial[view], cameras.rim[view].x, cameras.focal[view]
    if cameras.wide and cameras.lens[view].x == _FISHEYE:
        point, stretch, visible = fisheye_point(radial, edge, way)
    elif cameras.wide and cameras.lens[view].x == _EQUIRECTANGULAR:
        point, stretch, visible = equirectangular_point(way)
    else:
        point, stretch, visible = perspective_point(radial, cameras.tangential[view], edge, way)
    return point * focal + cameras.principal[view], stretch * focal, visible


@kernel
def aim_at_every_pixel(ray: int, cameras: CameraTable, rays: Rays) -> None:
    width = to_int(cameras.size[0].x)
    row = ray // width
    aim(rays, ray, cameras, 0, vector(ray - row * width, row))


def camera_rays(camera: Camera, device: torch.device | str = "cpu", space: Space = Space()) -> Rays:  # noqa: B008
    """One ray for each pixel, row by row, in the camera's own coordinates unless a `space` normalises them."""
    rays = Rays.empty(camera.width * camera.height, torch.device(device))
    aim_at_every_pixel(len(rays.origin), CameraTable.of_one(camera, space), rays)
    return rays


@kernel
def project_offsets(point: int, cameras: CameraTable, offsets: Buffer, pixels: Buffer) -> None:
    pixel, _, visible = project(cameras, 0, offsets[point])
    pixels[point] = pixel if visible else vector(_NOWHERE, _NOWHERE)


def pixels_of(camera: Camera, offsets: NDArray[np.float64]) -> NDArray[np.float32]:
    """(points, 2) where the camera shows what lies at `offsets` from it; NaN where its lens cannot."""
    pixels, table = torch.empty(len(offsets), 2), CameraTable.of([camera], Space(), torch.device("cpu"))
    project_offsets(len(offsets), table, torch.from_numpy(offsets).float().contiguous(), pixels)
    return pixels.numpy()


def depth_per_distance(camera: Camera, directions: torch.Tensor) -> torch.Tensor | float:
    """What takes distances along the camera's rays to its depths."""
    return 1.0 if camera.depth_axis is None else directions @ directions.new_tensor(camera.depth_axis)
