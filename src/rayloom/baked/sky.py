"""A sky as a small picture: the sphere of directions, unfolded from an octahedron into a square."""

from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    function,
    select,
    total,
    vector,
    xyz,
)
from rayloom.encodings.textures import bilinear, square_at


class Sky(NamedTuple):
    """Without one, `side` is compiled in as False."""

    texels: Buffer  # (side², 4) uint8, row by row, from edge to edge
    side: int

    @classmethod
    def of(cls, picture: Tensor) -> "Sky":
        """From (side, side, 3) bytes; with a side of zero there is none."""
        return cls(torch.nn.functional.pad(picture, (0, 1)).view(-1, 4), len(picture) or False)


@function
def unfolded(direction: Vector) -> Vector:
    """A direction's place in the square from 0 to 1."""
    point = direction / max(total(absolute(direction)), 1e-20)
    flat = vector(point.x, point.y)
    if point.z < 0.0:
        flat = (1.0 - absolute(vector(point.y, point.x))) * select(flat < 0.0, -1.0, 1.0)
    return 0.5 * flat + 0.5


def every_direction(side: int, device: torch.device) -> Tensor:
    """(side², 3), one for each texel of the square."""
    steps = torch.linspace(0, 1, side, device=device)
    return folded(torch.cartesian_prod(steps, steps).flip(1))


def folded(places: Tensor) -> Tensor:
    """The inverse of `unfolded`: (..., 2) → (..., 3)."""
    flat = 2 * places - 1
    height = 1 - flat.abs().sum(-1, keepdim=True)
    flat = torch.where(height < 0, (1 - flat.flip(-1).abs()).copysign(flat), flat)
    return torch.nn.functional.normalize(torch.cat([flat, height], -1), dim=-1)


@function
def sky_colour(sky: Sky, direction: Vector) -> Vector:
    return xyz(bilinear(sky.texels, 0, square_at(unfolded(direction), sky.side, sky.side))) / 255.0
