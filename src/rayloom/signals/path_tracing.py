"""A path tracer for a volume that scatters evenly in all directions, under a sun and a sky. It is delta tracking."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Vector,
    arange,
    clamp,
    function,
    log,
    select,
    sqrt,
    to_float,
    uniform,
    vector,
    zeros_like,
)
from rayloom.geometry.boxes import between, reciprocal
from rayloom.geometry.rays import Rays
from rayloom.geometry.trigonometry import on_circle
from rayloom.scene.protocols import Pixels
from rayloom.signals.grids import ScalarGrid, cell_of, to_next_cell, trilinear, value_in
from rayloom.training.settings import setting

VERTICES = 4  # of a path, that learn its radiance

_ESCAPED, _NOWHERE = -1.0, math.nan
_BLOCKS_ACROSS, _MOST_BOUNCES, _FAINT = 16, 1024, 0.5
_TURN = 2 * math.pi


@dataclass(frozen=True)
class Lighting:
    thickness: float = setting(60.0, 0.01, 1000, "the optical depth along the longest side, at the highest density")
    albedo: float = setting(0.95, 0, 1, "the share of light that a collision scatters")
    sun_azimuth: float = setting(-140.0, -360, 360, "in degrees, from x towards y")
    sun_elevation: float = setting(40.0, -90, 90, "in degrees, towards z")


class Medium(NamedTuple):
    """Densities are from 0 to 1, and `extinction` takes them to collisions for each unit of length."""

    density: ScalarGrid
    ceiling: ScalarGrid  # no density in a block is higher
    extinction: float
    albedo: float
    sun: Vector

    @classmethod
    def of(cls, density: Tensor, lighting: Lighting) -> "Medium":
        grid, block = ScalarGrid.of(density), math.ceil(max(density.shape) / _BLOCKS_ACROSS)
        ceiling = ScalarGrid.of(block_maxima(density, block), block * grid.cell, grid.low)
        azimuth, elevation = math.radians(lighting.sun_azimuth), math.radians(lighting.sun_elevation)
        sun = np.array([math.cos(azimuth), math.sin(azimuth), 0]) * math.cos(elevation) + [0, 0, math.sin(elevation)]
        return cls(grid, ceiling, lighting.thickness / 2, float(lighting.albedo), sun.astype(np.float32))


def block_maxima(density: Tensor, block: int) -> Tensor:
    """Of what interpolation can give in each cube of `block` voxels a side."""
    for axis, length in enumerate(density.shape):
        parts = (
            density.narrow(axis, low := max(at - 1, 0), min(at + block + 1, length) - low)
            for at in range(0, length, block)
        )
        density = torch.stack([part.amax(axis) for part in parts], axis)
    return density


class Dice(NamedTuple):
    """A path's random numbers. Functions that roll them return the new `rolls`."""

    seed: int
    path: int


@function
def _roll(dice: Dice, rolls: int) -> Vector:
    return uniform(dice.seed, dice.path, arange(4) + 4 * rolls)


@function
def _free_flight(medium: Medium, origin: Vector, direction: Vector, dice: Dice, rolls: int) -> tuple[float, int]:
    """The distance to the next collision, or a negative one if there is none."""
    inverse, blocks = reciprocal(direction), medium.ceiling
    reached, end = between(medium.density.low, -medium.density.low, origin, inverse)
    reached, random, rolls = max(reached, 0.0), _roll(dice, rolls), rolls + 1
    depth = -log(1.0 - random.x)
    while reached < end:
        position = origin + reached * direction
        block = cell_of(blocks, position)
        ceiling = value_in(blocks, block)
        across = min(max(to_next_cell(blocks, block, position, inverse), 1e-6 * reached), end - reached + 1e-5)
        if depth >= ceiling * medium.extinction * across:
            depth, reached = depth - ceiling * medium.extinction * across, reached + across
            continue
        reached += depth / (ceiling * medium.extinction)
        if random.y * ceiling < trilinear(medium.density, origin + reached * direction):
            return reached, rolls
        random, rolls = _roll(dice, rolls), rolls + 1
        depth = -log(1.0 - random.x)
    return _ESCAPED, rolls


@function
def _sky(direction: Vector) -> Vector:
    """Blue above, pale at the horizon, and a dim ground below."""
    above = vector(0.30, 0.34, 0.42) + direction.z * vector(-0.18, -0.12, 0.03)
    return select(direction.z > 0.0, above, vector(0.10, 0.09, 0.08))


class Path(NamedTuple):
    """A lane for each of its first vertices: where it is, and the light that the rest of the path scatters there."""

    x: Vector
    y: Vector
    z: Vector
    red: Vector
    green: Vector
    blue: Vector
    vertices: int
    rolls: int


@function
def scatter_from(medium: Medium, position: Vector, dice: Dice, rolls: int) -> Path:
    lanes = arange(4)
    x = y = z = red = green = blue = carried = zeros_like(to_float(lanes))
    vertices, weight = 0, 1.0
    for bounce in range(_MOST_BOUNCES):
        here, vertices = lanes == bounce, min(bounce + 1, VERTICES)
        x, y, z = select(here, position.x, x), select(here, position.y, y), select(here, position.z, z)
        carried, weight = (
            select(here, 1.0, carried) * medium.albedo,
            select(bounce < VERTICES, 1.0, weight) * medium.albedo,
        )
        blocked, rolls = _free_flight(medium, position, medium.sun, dice, rolls)
        light = vector(0.30, 0.26, 0.20) * select(blocked < 0.0, 1.0, 0.0)  # the sun's irradiance, over 4 pi
        random, rolls = _roll(dice, rolls), rolls + 1
        height = 2.0 * random.x - 1.0
        direction = vector(sqrt(clamp(1.0 - height * height, 0.0, 1.0)) * on_circle(_TURN * random.y), height)
        flight, rolls = _free_flight(medium, position, direction, dice, rolls)
        if flight < 0.0:
            light += _sky(direction)
        red, green, blue = red + carried * light.x, green + carried * light.y, blue + carried * light.z
        if flight < 0.0 or (weight < _FAINT and random.z >= weight):  # Russian roulette
            break
        if weight < _FAINT:
            carried, weight = carried / weight, 1.0
        position += flight * direction
    return Path(x, y, z, red, green, blue, vertices, rolls)


@kernel
def trace_paths(ray: int, medium: Medium, rays: Rays, seed: int, paths: int, pixels: Pixels) -> None:
    origin, direction, dice = rays.origin[ray], rays.direction[ray], Dice(seed, ray)
    colour, escaped, rolls = vector(0.0, 0.0, 0.0), 0, 0
    for _ in range(paths):
        flight, rolls = _free_flight(medium, origin, direction, dice, rolls)
        if flight < 0.0:
            escaped += 1
        else:
            path = scatter_from(medium, origin + flight * direction, dice, rolls)
            colour, rolls = colour + vector(path.red.x, path.green.x, path.blue.x), path.rolls
    pixels.colour[ray], pixels.transmittance[ray] = colour / to_float(paths), to_float(escaped) / to_float(paths)
    pixels.distance[ray] = _NOWHERE


def path_traced(medium: Medium, rays: Rays, paths: int, seed: int) -> Pixels:
    """In linear light, as the mean of so many paths for each ray."""
    pixels = Pixels.empty(len(rays.origin), 3, rays.origin.device)
    trace_paths(len(rays.origin), medium, rays, seed, paths, pixels)
    return pixels
