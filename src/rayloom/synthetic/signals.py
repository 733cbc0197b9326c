"""Signals to fit, made without a download: a picture of any size, and a cloud."""

import numpy as np
import torch
from numpy.typing import NDArray

from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    arange,
    clamp,
    corner_products,
    corner_xors,
    dot,
    function,
    random_bits,
    select,
    sqrt,
    to_float,
    to_int,
    vector,
)

_ROWS_AT_ONCE = 1024


@function
def _noise(point: Vector, seed: int) -> float:
    """Smooth, from -1 to 1, with one random value in each unit of a positive point."""
    cell = to_int(point)
    share, primes = point - cell, select(arange(3) == 0, 1, vector(0, 0x1E3779B1, 0x30025795))
    share = share * share * (3.0 - 2.0 * share)
    bits = random_bits(corner_xors(cell * primes, (cell + 1) * primes) + seed * 0x632BE5AB)
    return dot(to_float(bits >> 8) * 2.0**-23 - 1.0, corner_products(1.0 - share, share))


@function
def _fractal(point: Vector, octaves: int, seed: int) -> float:
    total, height = 0.0, 1.0
    for octave in range(octaves):
        total, point, height = total + height * _noise(point, seed + octave), 2.0 * point + 0.37, 0.55 * height
    return total


@kernel
def paint_map(index: int, width: int, top: int, pixels: Buffer) -> None:
    row, column = divmod(index, width)
    point = vector(to_float(column), to_float(top + row), 0.0)
    height = _fractal(point / 512.0, 6, 0)
    colour = vector(0.42, 0.50, 0.30) + height * vector(0.30, 0.16, 0.22)
    if height < 0.0:
        colour = vector(0.22, 0.42, 0.58) + height * vector(0.15, 0.22, 0.20)
    elif _noise(point / 160.0, 10) > 0.45:  # a town: roofs of 7 by 5 pixels, between streets of one
        house = vector(column // 8, (top + row) // 6, 0)
        roof = 0.55 + 0.3 * _noise(to_float(house), 11) + vector(0.12, 0.0, -0.05) * _noise(to_float(house), 12)
        colour = select(column % 8 == 0 or (top + row) % 6 == 0, 0.2, roof)
    else:
        colour *= 1.0 + 0.12 * _noise(point / 5.0, 13)
    road = clamp(1.5 - 250.0 * absolute(_fractal(point / 700.0, 3, 20)), 0.0, 1.0)
    pixels[index] = clamp(colour + road * (0.95 - colour), 0.0, 1.0) * 255.0 + 0.5


def land_map(width: int, height: int) -> NDArray[np.uint8]:
    """(height, width, 3): seas, woods, towns and roads. A larger one has more of them, at the same size in pixels."""
    pixels = torch.empty(height, width, 3, dtype=torch.uint8)
    for number, rows in enumerate(pixels.split(_ROWS_AT_ONCE)):
        paint_map(len(rows) * width, width, number * _ROWS_AT_ONCE, rows.view(-1, 3))
    return pixels.numpy()


@kernel
def fill_cloud(index: int, side: int, density: Buffer) -> None:
    column, z = divmod(index, side)
    x, y = divmod(column, side)
    point = (to_float(vector(x, y, z)) + 0.5) / to_float(side)
    offset = (point - vector(0.5, 0.5, 0.45)) * vector(2.7, 3.1, 3.6)
    density[index] = clamp(5.0 * (0.95 - sqrt(dot(offset, offset)) + 0.3 * _fractal(5.0 * point, 5, 30)), 0.0, 1.0)


def cloud(side: int) -> NDArray[np.float32]:
    """(side, side, side) densities from 0 to 1."""
    density = torch.empty(side**3)
    fill_cloud(side**3, side, density)
    return density.view(side, side, side).numpy()
