"""Pictures of shapes: coverage from a packet of rays in each pixel, and colours from patches of those rays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    dot,
    function,
    largest,
    maximum,
    normalised,
    select,
    sqrt,
    to_float,
    total,
    vector,
)
from rayloom.geometry.cameras import Camera
from rayloom.geometry.lenses import valid_pixels
from rayloom.geometry.rays import camera_rays, depth_per_distance
from rayloom.synthetic.lighting import Light, Lighting, Surface, environment, shade, to_srgb
from rayloom.synthetic.materials import MaterialTable, albedo
from rayloom.synthetic.packets import FAR, NOTHING, Packet, fan, first_hits, normal_at, to_local
from rayloom.synthetic.shapes import LANES, Shape, ShapeTable

# A lattice of 15 points that is symmetric about the pixel's centre, no two in one row or column. The first lane is
# the centre, which gives the depth; the spare last lane repeats it.
_POINTS = LANES - 1
_LATTICE = ((torch.tensor([[1], [4]]) * torch.arange(LANES) + _POINTS // 2) % _POINTS - _POINTS // 2) / _POINTS
# Rays of one patch that hit one shape are shaded once. In a small picture, whole rods and their highlights fit inside
# a pixel and would sparkle, so there each ray is a patch.
_QUADRANTS = ((_LATTICE[:1] > 0) + 2 * (_LATTICE[1:] > 0)).int()
_SINGLE_RAYS = (torch.arange(LANES)[None] % _POINTS).int()
_SMALL_PICTURE = 128 * 128
_FILTER_WIDTH = 0.75  # of the footprint's long side, which overstates the blur across it
_MIN_COSINE = 0.02  # bounds a pixel's footprint on a surface seen edge-on


class World(NamedTuple):
    """Shapes under a light, ready to be traced. Shape k is made of material k."""

    shapes: ShapeTable
    materials: MaterialTable
    light: Light

    @classmethod
    def of(cls, shapes: Sequence[Shape], lighting: Lighting) -> Self:
        return cls(ShapeTable.of(shapes), MaterialTable.of([shape.material for shape in shapes]), Light.of(lighting))


class _Pixels(NamedTuple):
    """Each pixel's central ray, and the directions one pixel to its right and one below it; how to sample it."""

    origin: Buffer
    direction: Buffer
    right: Buffer
    below: Buffer
    lattice: Buffer
    patches: Buffer
    patch_width: float  # in pixels


def trace(world: World, camera: Camera) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """(height, width, 4) sRGB with straight alpha, and (height, width) depth.

    Depth is at pixel centres, as `Camera.depth_axis` says, and NaN where nothing is hit.
    """
    shifted = (camera, replace(camera, cx=camera.cx - 1), replace(camera, cy=camera.cy - 1))
    centre, right, below = (camera_rays(each, torch.device("cpu")) for each in shifted)
    count, size = camera.width * camera.height, (camera.height, camera.width)
    rgba, depth = torch.empty(count, 4, dtype=torch.uint8), torch.empty(count)
    patches = _SINGLE_RAYS if count <= _SMALL_PICTURE else _QUADRANTS
    patch_width = len(patches.unique()) ** -0.5
    pixels = _Pixels(centre.origin, centre.direction, right.direction, below.direction, _LATTICE, patches, patch_width)
    trace_pixels(count, world, pixels, rgba, depth)
    depth[depth >= FAR] = torch.nan
    depth *= depth_per_distance(camera, centre.direction)
    picture, depths = rgba.numpy().reshape(*size, 4), depth.numpy().reshape(size)
    if (valid := valid_pixels(camera)) is not None:
        picture[~valid], depths[~valid] = 0, np.nan
    return picture, depths


@function
def _colour(world: World, row: int, rays: Packet, distance: Vector, patch_angle: float) -> Vector:
    """The colour of a shape amid the rays that hit it. The other rays' distances are zero."""
    shapes, materials, light = world
    hits = to_float(total(distance > 0.0))
    offset = vector(dot(distance, rays.x), dot(distance, rays.y), dot(distance, rays.z)) / hits
    direction, point = normalised(offset), rays.origin + offset
    local = to_local(shapes, row, point)
    normal = normal_at(shapes, row, local)
    cosine = maximum(absolute(dot(direction, normal)), _MIN_COSINE)
    footprint = _FILTER_WIDTH * patch_angle * sqrt(dot(offset, offset)) / cosine
    colour = albedo(materials, row, local, footprint)
    return shade(shapes, light, Surface(point, normal, colour, materials.gloss[row], materials.metal[row]), direction)


@kernel
def trace_pixels(pixel: int, world: World, pixels: _Pixels, rgba: Buffer, depth: Buffer) -> None:
    axis = pixels.direction[pixel]
    across, down = pixels.right[pixel] - axis, pixels.below[pixel] - axis
    rays = fan(pixels.origin[pixel], axis, across, down, pixels.lattice[0], pixels.lattice[1])
    distance, hit = first_hits(world.shapes, rays)
    depth[pixel] = select(hit[0] == NOTHING, FAR, distance[0])

    pixel_angle = sqrt(dot(across, across))
    patches, patch_angle = pixels.patches[0], pixels.patch_width * pixel_angle
    summed, covered = vector(0.0, 0.0, 0.0), 0.0
    if world.light.backdrop > 0.0 and total(hit == NOTHING) > 0:
        covered = to_float(total(hit == NOTHING))
        summed = to_srgb(environment(world.light, axis, pixel_angle)) * covered
    while largest(hit) != NOTHING:
        row = largest(hit)
        chosen = (hit == row) & (patches == largest(select(hit == row, patches, 0)))
        weight = to_float(total(chosen))
        summed += to_srgb(_colour(world, row, rays, select(chosen, distance, 0.0), patch_angle)) * weight
        covered += weight
        hit = select(chosen, NOTHING, hit)
    rgba[pixel] = vector(summed / maximum(covered, 1.0), covered / to_float(LANES)) * 255.0 + 0.5
