"""What the training cameras see of a scene. A field means nothing anywhere else, so surfaces are built from this."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    clamp,
    corner_products,
    dot,
    function,
    largest,
    minimum,
    select,
    smallest,
    sqrt,
    to_int,
    vector,
)
from rayloom.exports.region import Region
from rayloom.exports.skins import at_skins
from rayloom.geometry.boxes import Crop, span_within
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import CameraTable, Rays, camera_rays, project
from rayloom.progress import Progress, Status
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import Scene

_FAR = 1e9  # the distance of a ray that nothing stopped
_OVERSHOOT = 1.02  # rays go a little beyond the region, to find a surface that lies in its wall
_EDGE = 5.0  # neighbouring pixels whose distances differ by more of their widths show two surfaces


class Views(NamedTuple):
    """Pictures end to end, each row by row: the distance along each ray, and its colour in bytes."""

    length: int
    cameras: CameraTable
    first_pixel: Buffer
    distance: Buffer
    colour: Buffer


class Sighting(NamedTuple):
    """What one view shows in the direction of a point.

    Attributes:
        pixel: the one that shows it, or -1 if the point is out of the picture.
        gap: how far beyond the point the surface is, along the ray.
        cosine: between the ray and that surface's normal.
        towards: the unit vector from the point to the camera.
    """

    pixel: int
    gap: float
    cosine: float
    towards: Vector


@kernel
def end_rays_behind(ray: int, crop: Crop, rays: Rays) -> None:
    """They still start at the camera: what is hidden from outside the box was never learned."""
    span = span_within(crop, rays.origin[ray], rays.direction[ray])
    rays.span[ray] = vector(0.0, span.y * _OVERSHOOT if span.x < span.y and rays.footprint[ray] > 0.0 else 0.0)


@kernel
def keep_pixels(ray: int, pixels: Pixels, first: int, views: Views) -> None:
    distance, opacity = pixels.distance[ray], max(1.0 - pixels.transmittance[ray], 1e-6)
    views.distance[first + ray] = distance if distance < _FAR else _FAR
    views.colour[first + ray] = clamp(pixels.colour[ray] / opacity, 0.0, 1.0) * 255.0 + 0.5


@function
def sight(views: Views, view: int, point: Vector) -> Sighting:
    """Distances are interpolated within a surface. At an edge the nearer surface wins, which widens it by half a pixel,
    and so keeps parts that are thinner than a cell."""
    offset = point - views.cameras.position[view]
    distance = sqrt(max(dot(offset, offset), 1e-20))
    towards, size = offset * (-1.0 / distance), views.cameras.size[view]
    place, stretch, visible = project(views.cameras, view, offset)
    if not visible or smallest(minimum(place, size - place)) < 0.0:
        return Sighting(to_int(-1), 0.0, 0.0, towards)
    corner, width = to_int(clamp(place - 0.5, 0.0, size - 2.0)), to_int(size.x)
    share = clamp(place - 0.5 - corner, 0.0, 1.0)
    pixels = vector(0, 1, width, width + 1) + (views.first_pixel[view] + corner.y * width + corner.x)
    found = views.distance[pixels]
    nearest, pixel_width = smallest(found), distance / smallest(stretch)
    pixel = largest(select(found == nearest, pixels, 0))
    if largest(found) - nearest > _EDGE * pixel_width:
        return Sighting(pixel, nearest - distance, 0.5, towards)
    slope = vector(dot(found, vector(-0.5, 0.5, -0.5, 0.5)), dot(found, vector(-0.5, -0.5, 0.5, 0.5))) / pixel_width
    surface = dot(found, corner_products(1.0 - share, share))
    return Sighting(pixel, surface - distance, 1.0 / sqrt(1.0 + dot(slope, slope)), towards)


def render_views(scene: Scene, cameras: Sequence[Camera], crop: Crop, progress: Progress) -> Views:
    device, firsts = scene.device, np.cumsum([0, *(camera.width * camera.height for camera in cameras)]).tolist()
    views = Views(
        len(cameras),
        CameraTable.of(cameras, scene.space, device),
        torch.tensor(firsts, dtype=torch.int32, device=device),
        torch.empty(firsts[-1], device=device),
        torch.empty(firsts[-1], 3, dtype=torch.uint8, device=device),
    )
    for index, camera in enumerate(cameras):
        count = camera.width * camera.height
        rays = camera_rays(camera, device, scene.space)._replace(span=torch.empty(count, 2, device=device))
        end_rays_behind(count, crop, rays)
        pixels = scene.trace(rays)
        keep_pixels(count, pixels._replace(distance=at_skins(scene, rays, pixels.distance)), firsts[index], views)
        progress(Status("looking", (index + 1) / len(cameras), f"{index + 1} views"))
    return views


def hits(scene: Scene, cameras: Sequence[Camera], views: Views, region: Region) -> Iterator[Tensor]:
    """For each view, (points, 3) where its rays were stopped in the region, along the region's axes."""
    parts = region.centre, np.linalg.inv(region.axes), region.low, region.high
    centre, to_local, low, high = (torch.tensor(part, dtype=torch.float32, device=scene.device) for part in parts)
    pictures = views.distance.split([camera.width * camera.height for camera in cameras])
    for camera, distance in zip(cameras, pictures, strict=True):
        rays = camera_rays(camera, scene.device, scene.space)
        local = (rays.origin[0] - centre + distance[:, None] * rays.direction) @ to_local
        yield local[((local >= low) & (local <= high)).all(1)]
