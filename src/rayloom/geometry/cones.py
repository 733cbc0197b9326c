"""A slice of a pixel's cone as a Gaussian (mip-NeRF, Barron et al. 2021, eq. 7 and 16)."""

from rayloom.compute.language import Vector, function

_RADIUS = 2 / 12**0.5  # of a disc with a square pixel's variance, in pixels


@function
def cone_slice(direction: Vector, footprint: float, middle: float, length: float) -> tuple[float, Vector]:
    """How far its mean lies beyond the middle of its interval, and its variance along each axis."""
    half, square, radius = 0.25 * length * length, middle * middle, _RADIUS * footprint
    share = half / max(3.0 * square + half, 1e-30)
    along = half / 3.0 - (4.0 / 15.0) * share * share * (12.0 * square - half)
    across = radius * radius * (square / 4.0 + half * (5.0 / 12.0 - (4.0 / 15.0) * share))
    return 2.0 * middle * share, across + (along - across) * direction * direction
