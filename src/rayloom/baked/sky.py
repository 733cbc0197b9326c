"""A sky as a small picture: the sphere of directions, unfolded from an octahedron into a square."""

from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    clamp,
    function,
    select,
    to_float,
    to_int,
    total,
    vector,
    xyz,
)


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


def folded(places: Tensor) -> Tensor:
    """The inverse of `unfolded`: (..., 2) → (..., 3)."""
    flat = 2 * places - 1
    height = 1 - flat.abs().sum(-1, keepdim=True)
    flat = torch.where(height < 0, (1 - flat.flip(-1).abs()).copysign(flat), flat)
    return torch.nn.functional.normalize(torch.cat([flat, height], -1), dim=-1)


@function
def sky_colour(sky: Sky, direction: Vector) -> Vector:
    place = clamp(unfolded(direction), 0.0, 0.99999) * to_float(sky.side - 1)
    texel = to_int(place)
    share, first = place - texel, texel.y * sky.side + texel.x
    near = sky.texels[first] * (1.0 - share.x) + sky.texels[first + 1] * share.x
    far = sky.texels[first + sky.side] * (1.0 - share.x) + sky.texels[first + sky.side + 1] * share.x
    return xyz(near + share.y * (far - near)) / 255.0
