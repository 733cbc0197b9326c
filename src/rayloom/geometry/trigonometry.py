"""Sines and arctangents for kernels, as series: the devices' own are calls, or too coarse for a large picture."""

import math

from rayloom.compute.language import (
    Vector,
    absolute,
    function,
    maximum,
    minimum,
    select,
    sqrt,
    to_float,
    to_int,
    vector,
)

_PI, _HALF_PI = math.pi, math.pi / 2
_TINY = 1e-30


@function
def on_circle(angle: float) -> Vector:
    """(cos, sin), to within 5e-7 for angles up to a whole turn either way."""
    half_turns = to_int(angle * (1.0 / _PI) + select(angle < 0.0, -0.5, 0.5))
    rest = angle - to_float(half_turns) * _PI
    squared = rest * rest
    # Both Taylor series at once, from the inside: each term is the one before times -x² / (n (n + 1)).
    series = 1.0 - squared * vector(1 / 132, 1 / 156)
    series = 1.0 - squared * vector(1 / 90, 1 / 110) * series
    series = 1.0 - squared * vector(1 / 56, 1 / 72) * series
    series = 1.0 - squared * vector(1 / 30, 1 / 42) * series
    series = 1.0 - squared * vector(1 / 12, 1 / 20) * series
    series = 1.0 - squared * vector(1 / 2, 1 / 6) * series
    return series * vector(1.0, rest) * select(half_turns & 1 == 0, 1.0, -1.0)


@function
def sine_of_turns(turns: Vector) -> Vector:
    """sin(2 pi turns) in each lane, to within 1e-5."""
    rest = turns - to_float(to_int(turns + select(turns < 0.0, -0.5, 0.5)))
    squared = rest * rest
    tail = 81.365437 + squared * (-74.470602 + squared * 32.768152)
    return rest * (6.283054 + squared * (-41.331119 + squared * tail))


@function
def atan2(y: float, x: float) -> float:
    """The angle of (x, y) from -pi to pi, to within 5e-7; 0 at the origin."""
    across, along = absolute(y), absolute(x)
    tangent = minimum(across, along) / maximum(maximum(across, along), _TINY)
    half = tangent / (1.0 + sqrt(1.0 + tangent * tangent))  # the tangent of half the angle, whose series is short
    squared = half * half
    tail = 1 / 9 - squared * (1 / 11 - squared * (1 / 13 - squared * (1 / 15)))
    angle = 2.0 * half * (1.0 - squared * (1 / 3 - squared * (1 / 5 - squared * (1 / 7 - squared * tail))))
    angle = select(across > along, _HALF_PI - angle, angle)
    angle = select(x < 0.0, _PI - angle, angle)
    return select(y < 0.0, -angle, angle)
