"""Voxels of one density and one view-dependent colour each: the sigmoid of nine spherical harmonics.

A row is 32 bytes: red, green and blue for harmonics 1 to 8 and then for the constant one, a spare, the density, and
three more spares. Tuning holds the same values as floats.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.baked.cells import Lattice
from rayloom.baked.sky import Sky
from rayloom.baked.walking import Form, Table, density_of, density_slope
from rayloom.compute.language import Buffer, Vector, accumulate, exp, function, section, to_float, vector
from rayloom.geometry.harmonics import CONSTANT_HARMONIC, colour_basis, eightfold, sum_by_channel

FUNCTIONS, WIDTH = 9, 32
RATES = np.array([8.0] * 24 + [8.0] * 4 + [16.0] * 4)

ZERO, _HARMONIC_STEP, _CONSTANT_STEP = 128.0, 0.05, 0.05
_CONSTANT, DENSITY = slice(24, 27), 28


def encoded(density: Tensor, coefficients: Tensor) -> Tensor:
    """Rows, as floats, from the density (voxels,) in bytes and the `coefficients` (voxels, 9, 3)."""
    rows = density.new_full((len(density), WIDTH), ZERO)
    rows[:, :24].add_(coefficients[:, 1:].flatten(1), alpha=1 / _HARMONIC_STEP)
    rows[:, _CONSTANT].add_(coefficients[:, 0], alpha=CONSTANT_HARMONIC / _CONSTANT_STEP)
    rows[:, DENSITY] = density
    return rows.clamp_(0, 255)


def decoded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The density for each voxel's length, and the coefficients."""
    constant = (rows[:, None, _CONSTANT] - ZERO) * (_CONSTANT_STEP / CONSTANT_HARMONIC)
    others = (rows[:, :24].view(-1, 8, 3) - ZERO) * _HARMONIC_STEP
    return density_of.source(rows[:, DENSITY].float()), torch.cat([constant, others], 1)


@function
def basis(form: Form, direction: Vector) -> Vector:
    return colour_basis(direction) * _HARMONIC_STEP


@function
def fetch(form: Form, row: int, basis: Vector) -> tuple[float, Vector]:
    values = to_float(form.rows[row])
    logits = sum_by_channel((section(values, 0, 24) - ZERO) * basis) + (section(values, 24, 3) - ZERO) * _CONSTANT_STEP
    return density_of(values[DENSITY]), 1.0 / (1.0 + exp(-logits))


@function
def push(
    form: Form,
    row: int,
    basis: Vector,
    density: float,
    colour: Vector,
    d_density: float,
    d_colour: Vector,
    table: Table,
) -> None:
    d_logits = d_colour * colour * (1.0 - colour)
    d_byte = d_density * density_slope(density)
    d_row = vector(eightfold(d_logits) * basis, d_logits * _CONSTANT_STEP, 0.0, d_byte, 0.0, 0.0, 0.0)
    accumulate(table.gradient, row, d_row)
    table.touched[row] = 1


@function
def finish(form: Form, colour: Vector, direction: Vector) -> Vector:
    return colour


@function
def widen(colour: Vector) -> Vector:
    return colour


class Tree(NamedTuple):
    """The form of any tree over such voxels. Only an octree has `nodes`, and only a learned basis `directions`."""

    lattice: Lattice
    sky: Sky
    rows: Buffer
    walk: Any
    locate: Any
    nodes: Any = None
    directions: Any = None
    basis: Any = basis
    fetch: Any = fetch
    push: Any = push
    finish: Any = finish
    widen: Any = widen
