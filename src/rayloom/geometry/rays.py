"""Rays, and the kernels' view of cameras."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, dot, function, normalised, to_float, to_int, vector
from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import Space

_UNDISTORT_STEPS = 12
_UNDISTORTED = 1e-13  # squared residual: far below a pixel of any real sensor


class Rays(NamedTuple):
    """A batch of rays.

    Attributes:
        origin, direction: (rays, 3); directions have unit length.
        footprint: (rays,) the width of the ray's pixel at unit distance.
        condition: (rays,) what else the ray depends on; in training, the index of its photograph.
    """

    origin: Buffer
    direction: Buffer
    footprint: Buffer = None
    condition: Buffer = None

    @classmethod
    def empty(cls, count: int, device: torch.device) -> "Rays":
        return cls(*(torch.empty(count, *shape, device=device) for shape in ((3,), (3,), (), ())))


class CameraTable(NamedTuple):
    """Cameras in normalised space, one to a row."""

    size: Buffer
    focal: Buffer
    principal: Buffer
    tangential: Buffer
    radial: Buffer
    right: Buffer
    down: Buffer
    forward: Buffer
    position: Buffer

    @classmethod
    def of(cls, cameras: Sequence[Camera], space: Space, device: torch.device) -> "CameraTable":
        rows = [
            (
                (camera.width, camera.height),
                (camera.fx, camera.fy),
                (camera.cx, camera.cy),
                camera.distortion[3:],
                camera.distortion[:3],
                *camera.pose[:3, :3].T,
                space.normalise(camera.position),
            )
            for camera in cameras
        ]
        columns = [np.array(column, np.float32).ravel() for column in zip(*rows, strict=True)]
        together = torch.from_numpy(np.concatenate(columns)).to(device)  # one transfer
        return cls(*(part.view(len(cameras), -1) for part in together.split([len(column) for column in columns])))


@function
def distort(cameras: CameraTable, view: int, point: Vector) -> Vector:
    """OpenCV's radial and tangential distortion, on the plane z = 1."""
    k, p, r2 = cameras.radial[view], cameras.tangential[view], dot(point, point)
    swapped = vector(p.y, p.x)
    return point * (1.0 + r2 * (k.x + r2 * (k.y + r2 * k.z)) + 2.0 * dot(swapped, point)) + swapped * r2


@function
def undistort(cameras: CameraTable, view: int, seen: Vector) -> Vector:
    """Newton's method, with the slope of the radial part alone."""
    point, k = seen, cameras.radial[view]
    for _ in range(_UNDISTORT_STEPS):
        residual, r2 = seen - distort(cameras, view, point), dot(point, point)
        if dot(residual, residual) < _UNDISTORTED:
            break
        point += residual / max(1.0 + r2 * (3.0 * k.x + r2 * (5.0 * k.y + r2 * 7.0 * k.z)), 0.1)
    return point


@function
def aim(rays: Rays, ray: int, cameras: CameraTable, view: int, pixel: Vector) -> None:
    """Sends a ray through the centre of the integer `pixel` (column, row)."""
    focal = cameras.focal[view]
    point = undistort(cameras, view, (pixel + 0.5 - cameras.principal[view]) / focal)
    rays.origin[ray] = cameras.position[view]
    rays.direction[ray] = normalised(
        point.x * cameras.right[view] + point.y * cameras.down[view] + cameras.forward[view]
    )
    rays.footprint[ray] = 2.0 / (focal.x + focal.y)
    rays.condition[ray] = to_float(view)


@kernel
def aim_at_every_pixel(ray: int, cameras: CameraTable, rays: Rays) -> None:
    width = to_int(cameras.size[0].x)
    row = ray // width
    aim(rays, ray, cameras, 0, vector(ray - row * width, row))


def camera_rays(camera: Camera, device: torch.device | str = "cpu", space: Space = Space()) -> Rays:  # noqa: B008
    """One ray for each pixel, row by row, in the camera's own coordinates unless a `space` normalises them."""
    rays = Rays.empty(camera.width * camera.height, torch.device(device))
    aim_at_every_pixel(len(rays.origin), CameraTable.of([camera], space, torch.device(device)), rays)
    return rays
