"""Where narrow bundles of rays meet shapes. One bundle covers a pixel, or the sun as a point sees it."""

from typing import NamedTuple

from rayloom.compute.language import (
    Vector,
    absolute,
    arange,
    clamp,
    dot,
    exponent,
    function,
    largest,
    maximum,
    minimum,
    normalised,
    select,
    smallest,
    sqrt,
    to_float,
    total,
    vector,
    zeros_like,
)
from rayloom.synthetic.shapes import BOX, LANES, SPHERE, Bounds, ShapeTable

FAR = 1e30
NOTHING = -1

_TINY = 1e-20
_BEVEL = 0.012  # edges are shaded as if rounded by this radius, so that they catch the light


class Packet(NamedTuple):
    """Rays from one origin, a lane each. Their directions lie within `spread` of the unit vector `axis`."""

    origin: Vector
    axis: Vector
    spread: float
    x: Vector
    y: Vector
    z: Vector


@function
def fan(origin: Vector, axis: Vector, across: Vector, down: Vector, u: Vector, v: Vector) -> Packet:
    """The rays towards axis + u across + v down."""
    x = u * across.x + v * down.x
    y = u * across.y + v * down.y
    z = u * across.z + v * down.z
    return Packet(origin, axis, sqrt(largest(x * x + y * y + z * z)), x + axis.x, y + axis.y, z + axis.z)


@function
def to_local(shapes: ShapeTable, row: int, point: Vector) -> Vector:
    offset = point - shapes.centre[row]
    return vector(dot(offset, shapes.x_axis[row]), dot(offset, shapes.y_axis[row]), dot(offset, shapes.z_axis[row]))


@function
def _along(rays: Packet, axis: Vector) -> Vector:
    return rays.x * axis.x + rays.y * axis.y + rays.z * axis.z


@function
def _slab(origin: float, direction: Vector, half: float) -> tuple[Vector, Vector]:
    inverse = 1.0 / select(absolute(direction) < _TINY, _TINY, direction)
    first, second = (-half - origin) * inverse, (half - origin) * inverse
    return minimum(first, second), maximum(first, second)


@function
def _closest_approach(origin: Vector, x: Vector, y: Vector, z: Vector) -> tuple[Vector, Vector, Vector]:
    """When each ray is nearest to zero, its squared distance then, and the inverse of its squared speed.

    The quadratic's usual discriminant would lose a thin wire's radius to cancellation.
    """
    inverse = 1.0 / maximum(x * x + y * y + z * z, _TINY)
    when = -(x * origin.x + y * origin.y + z * origin.z) * inverse
    x, y, z = origin.x + when * x, origin.y + when * y, origin.z + when * z
    return when, x * x + y * y + z * z, inverse


@function
def _entry(shapes: ShapeTable, row: int, rays: Packet) -> Vector:
    """How far each ray goes before it enters the shape, or `FAR`."""
    form, size, origin = shapes.form[row], shapes.size[row], to_local(shapes, row, rays.origin)
    x, y, z = _along(rays, shapes.x_axis[row]), _along(rays, shapes.y_axis[row]), _along(rays, shapes.z_axis[row])
    if form == SPHERE:
        when, gap, inverse = _closest_approach(origin, x, y, z)
        near = when - sqrt(maximum(size.x * size.x - gap, 0.0) * inverse)
        return select((gap < size.x * size.x) & (near > 0.0), near, FAR)
    near, far = _slab(origin.z, z, size.z)
    if form == BOX:
        near_x, far_x = _slab(origin.x, x, size.x)
        near_y, far_y = _slab(origin.y, y, size.y)
        near, far = maximum(near, maximum(near_x, near_y)), minimum(far, minimum(far_x, far_y))
    else:
        when, gap, inverse = _closest_approach(origin * vector(1.0, 1.0, 0.0), x, y, zeros_like(z))
        outer = sqrt(maximum(size.x * size.x - gap, 0.0) * inverse)
        near, far = maximum(maximum(near, when - outer), 0.0), minimum(far, when + outer)
        if size.y > 0.0:
            hole = sqrt(maximum(size.y * size.y - gap, 0.0) * inverse)
            near = select(absolute(near - when) < hole, when + hole, near)
    return select((near < far) & (near > 0.0), near, FAR)


@function
def _candidates(bounds: Bounds, group: int, rays: Packet) -> int:
    """One bit for each capsule of the group that the packet's cone may touch."""
    axis, radius = rays.axis, bounds.radius[group]
    x, y, z = bounds.x[group] - rays.origin.x, bounds.y[group] - rays.origin.y, bounds.z[group] - rays.origin.z
    u, v, w = bounds.span_x[group], bounds.span_y[group], bounds.span_z[group]
    start, rise = x * axis.x + y * axis.y + z * axis.z, u * axis.x + v * axis.y + w * axis.z
    # Seen along the axis, the cone is a disc and the capsule's core a segment.
    x, y, z = x - start * axis.x, y - start * axis.y, z - start * axis.z
    u, v, w = u - rise * axis.x, v - rise * axis.y, w - rise * axis.z
    share = clamp(-(x * u + y * v + z * w) / (u * u + v * v + w * w + _TINY), 0.0, 1.0)
    x, y, z = x + share * u, y + share * v, z + share * w
    farthest = start + maximum(rise, 0.0) + radius
    reach = radius + farthest * rays.spread
    touched = (x * x + y * y + z * z < reach * reach) & (farthest > 0.0) & (radius > 0.0)
    return total(select(touched, 1 << arange(LANES), 0))


@function
def first_hits(shapes: ShapeTable, rays: Packet) -> tuple[Vector, Vector]:
    """For each ray, the distance to the nearest shape and that shape's row; or `FAR` and `NOTHING`."""
    distance, hit = zeros_like(rays.x) + FAR, zeros_like(arange(LANES)) + NOTHING
    for group in range(shapes.bounds.groups):
        waiting = _candidates(shapes.bounds, group, rays)
        while waiting != 0:
            lane = exponent(to_float(waiting))
            waiting -= 1 << lane
            entry = _entry(shapes, group * LANES + lane, rays)
            hit = select(entry < distance, group * LANES + lane, hit)
            distance = minimum(entry, distance)
    return distance, hit


@function
def normal_at(shapes: ShapeTable, row: int, point: Vector) -> Vector:
    """The outward unit normal in the world, near a point of the shape's own frame."""
    form, size = shapes.form[row], shapes.size[row]
    outward, sign = point, select(point < 0.0, -1.0, 1.0)
    if form == BOX:
        outward = _nearest_faces(size - absolute(point), smallest(size)) * sign
    elif form != SPHERE:
        radius = sqrt(point.x * point.x + point.y * point.y) + _TINY
        inside = select(size.y > 0.0, radius - size.y, FAR)
        depths = vector(size.x - radius, inside, size.z - absolute(point.z))
        faces = _nearest_faces(depths, minimum(0.5 * (size.x - size.y), size.z))
        radial = (faces.x - faces.y) / radius
        outward = vector(point.x * radial, point.y * radial, faces.z * sign.z)
    return normalised(outward.x * shapes.x_axis[row] + outward.y * shapes.y_axis[row] + outward.z * shapes.z_axis[row])


@function
def _nearest_faces(depths: Vector, half_thickness: float) -> Vector:
    """Each face's share of the normal, from how deep the point lies below it."""
    return maximum(minimum(_BEVEL, 0.7 * half_thickness) - (depths - smallest(depths)), 0.0)
