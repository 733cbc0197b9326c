"""How each lens maps directions in the camera's axes to points of its picture, and back.

A point is a pixel's offset from the principal point, over the focal length. `*_ray` gives the point's unit direction
and the solid angle of a unit of area there. `*_point` gives a direction's point, how far that moves along x and along
y for a radian at most, and whether the lens can show the direction at all.
"""

import functools
import math

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from rayloom.compute.language import Vector, absolute, dot, function, maximum, minimum, sqrt, vector
from rayloom.geometry.cameras import Camera, Distortion, Lens
from rayloom.geometry.trigonometry import atan2, on_circle

_UNDISTORT_STEPS = 12
_UNDISTORTED = 1e-13  # squared residual: far below a pixel of any real sensor
_LEAST_SLOPE = 0.1  # a distortion polynomial that has flattened to this is about to fold back
_WIDEST_TANGENT = 1e3
_WIDEST_ANGLE = math.radians(179)  # straight behind a fisheye, one direction would fill a whole circle
_TINY = 1e-12


def coefficients(distortion: Distortion, lens: Lens) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Four radial and two tangential ones."""
    return (distortion[:4], (0.0, 0.0)) if lens == "fisheye" else ((*distortion[:3], 0.0), distortion[3:])


@functools.lru_cache(maxsize=1024)
def rim(distortion: Distortion, lens: Lens) -> tuple[float, float]:
    """How far from the axis the lens's polynomial can be inverted: before it is applied, and after.

    The first is an angle for a fisheye, and the tangent of one for a perspective lens.
    """
    (k1, k2, k3, k4), tangential = coefficients(distortion, lens)
    radius = Polynomial([0, 1, 0, k1, 0, k2, 0, k3, 0, k4])
    flattening = radius.deriv() - Polynomial(
        [_LEAST_SLOPE, 6 * math.hypot(*tangential)]
    )  # on the side that folds first
    # Solved for the reciprocal, so that the leading coefficient is never tiny.
    reciprocals = np.roots(flattening.coef)
    widest = _WIDEST_ANGLE if lens == "fisheye" else _WIDEST_TANGENT
    edge = 1 / reciprocals[reciprocals.imag == 0].real.max(initial=1 / widest)
    return float(edge), float(radius(edge))


def valid_pixels(camera: Camera) -> NDArray[np.bool_] | None:
    """(height, width), false for pixels beyond the lens's rim, which show no direction. None if there are none."""
    if camera.lens == "equirectangular":
        return None
    x = ((np.arange(camera.width) + 0.5 - camera.cx) / camera.fx) ** 2
    room = rim(camera.distortion, camera.lens)[1] ** 2 - ((np.arange(camera.height) + 0.5 - camera.cy) / camera.fy) ** 2
    return None if x.max() <= room.min() else x <= room[:, None]


@function
def _gain(radial: Vector, squared: float) -> float:
    """What the polynomial multiplies a radius by, from that radius squared."""
    return 1.0 + squared * (radial.x + squared * (radial.y + squared * (radial.z + squared * radial.w)))


@function
def _slope(radial: Vector, squared: float) -> float:
    """The derivative of the radius times its gain."""
    return maximum(_gain(radial * vector(3.0, 5.0, 7.0, 9.0), squared), _LEAST_SLOPE)


@function
def _stretch(heading: Vector, outwards: float, around: float) -> Vector:
    """Along x and y, of a map that stretches by these along a unit `heading` from the axis, and across it."""
    return sqrt(heading * heading * (outwards * outwards) + (1.0 - heading * heading) * (around * around))


@function
def distorted(radial: Vector, tangential: Vector, point: Vector) -> Vector:
    """OpenCV's radial and tangential distortion, on the plane z = 1."""
    squared, swapped = dot(point, point), vector(tangential.y, tangential.x)
    return point * (_gain(radial, squared) + 2.0 * dot(swapped, point)) + swapped * squared


@function
def perspective_ray(radial: Vector, tangential: Vector, edge: Vector, seen: Vector) -> tuple[Vector, float]:
    """Newton's method, with the slope of the radial part alone. Beyond the rim: a finite ray, and zero."""
    point, within = seen, dot(seen, seen) <= edge.y * edge.y
    for _ in range(_UNDISTORT_STEPS if within else 0):
        residual = seen - distorted(radial, tangential, point)
        if dot(residual, residual) < _UNDISTORTED:
            break
        point += residual / _slope(radial, dot(point, point))
        point *= minimum(edge.x / sqrt(dot(point, point)), 1.0)
    cosine = 1.0 / sqrt(1.0 + dot(point, point))
    return vector(point, 1.0) * cosine, cosine * cosine * cosine if within else 0.0  # the distortion is left out


@function
def perspective_point(radial: Vector, tangential: Vector, edge: float, way: Vector) -> tuple[Vector, Vector, bool]:
    aside = vector(way.x, way.y)
    sine = maximum(sqrt(dot(aside, aside)), _TINY)
    tangent = sine / maximum(way.z, sine / edge)
    heading, squared = aside / sine, tangent * tangent
    outwards, around = _slope(radial, squared) * (1.0 + squared), _gain(radial, squared) * sqrt(1.0 + squared)
    return distorted(radial, tangential, heading * tangent), _stretch(heading, outwards, around), sine < edge * way.z


@function
def fisheye_ray(radial: Vector, edge: Vector, seen: Vector) -> tuple[Vector, float]:
    """Newton's method, kept between angles that are too small and too large. Beyond the rim: its ray, and zero."""
    radius = maximum(sqrt(dot(seen, seen)), _TINY)
    wanted = minimum(radius, edge.y)
    angle, low, high = minimum(wanted, edge.x), 0.0, edge.x
    for _ in range(_UNDISTORT_STEPS):
        residual = wanted - angle * _gain(radial, angle * angle)
        if residual * residual < _UNDISTORTED:
            break
        low, high = (angle, high) if residual > 0.0 else (low, angle)
        angle += residual / _slope(radial, angle * angle)
        if not low <= angle <= high:
            angle = 0.5 * (low + high)
    turn = on_circle(angle)
    solid_angle = turn.y / (radius * _slope(radial, angle * angle)) if radius <= edge.y else 0.0
    return vector(seen * (turn.y / radius), turn.x), solid_angle


@function
def fisheye_point(radial: Vector, edge: float, way: Vector) -> tuple[Vector, Vector, bool]:
    aside = vector(way.x, way.y)
    sine = maximum(sqrt(dot(aside, aside)), _TINY)
    heading, angle = aside / sine, minimum(atan2(sine, way.z), edge)
    radius = angle * _gain(radial, angle * angle)
    return heading * radius, _stretch(heading, _slope(radial, angle * angle), radius / sine), angle < edge


@function
def equirectangular_ray(seen: Vector) -> tuple[Vector, float]:
    longitude, latitude = on_circle(seen.x), on_circle(seen.y)
    direction = vector(latitude.x * longitude.y, latitude.y, latitude.x * longitude.x)
    return direction, maximum(absolute(latitude.x), _TINY)


@function
def equirectangular_point(way: Vector) -> tuple[Vector, Vector, bool]:
    level = maximum(sqrt(way.x * way.x + way.z * way.z), _TINY)
    return vector(atan2(way.x, way.z), atan2(way.y, level)), vector(1.0 / level, 1.0), True
