"""Bilinear reads of pictures that are stored row by row, with texels from edge to edge."""

from typing import NamedTuple

from rayloom.compute.language import Buffer, Vector, accumulate, clamp, function, to_float, to_int, vector

_SHARPNESS = 10.0  # of the sign in the total variation, which would otherwise chatter around zero


class Square(NamedTuple):
    """Four neighbouring texels, and how far across them a point is."""

    first: int
    width: int  # of their picture
    share: Vector


@function
def square_at(place: Vector, width: int, height: int) -> Square:
    """For a place from 0 to 1 in a picture of at least 2×2. Beyond that, the edge goes on."""
    place = clamp(place, 0.0, 0.99999) * to_float(vector(width - 1, height - 1))
    texel = to_int(place)
    return Square(texel.y * width + texel.x, width, place - texel)


@function
def bilinear(texels: Buffer, start: int, square: Square) -> Vector:
    """From the picture that begins at the row `start`."""
    first, width, share = start + square.first, square.width, square.share
    upper = to_float(texels[first]) * (1.0 - share.x) + to_float(texels[first + 1]) * share.x
    lower = to_float(texels[first + width]) * (1.0 - share.x) + to_float(texels[first + width + 1]) * share.x
    return upper + share.y * (lower - upper)


@function
def add_bilinear(gradient: Buffer, start: int, square: Square, slope: Vector, smoothing: float, texels: Buffer) -> None:
    """The gradient of `bilinear`, with that of the total variation of the four `texels`, if any, times `smoothing`."""
    for corner in range(4):
        right, down = corner & 1, corner >> 1
        row = start + square.first + right + down * square.width
        weight = (square.share.x if right else 1.0 - square.share.x) * (
            square.share.y if down else 1.0 - square.share.y
        )
        added = weight * slope
        if texels is not None:
            across = texels[row] - texels[row + 1 - 2 * right]
            along = texels[row] - texels[row + (1 - 2 * down) * square.width]
            added += smoothing * (clamp(_SHARPNESS * across, -1.0, 1.0) + clamp(_SHARPNESS * along, -1.0, 1.0))
        accumulate(gradient, row, added)
