"""What the kernels of all baked forms share: a ray's way through the nested boxes, and compositing along it.

A form is a record with a `lattice`, a `sky`, and these functions, each of which takes the record first:

    walk(leg, visit, task, seen)    calls `visit` for each sample of one leg, until no light is left
    locate(box, point)              whether a point, in voxels, has values; and their place
    basis(direction)                what `fetch` needs to know of a ray
    fetch(place, basis)              the density for each voxel's length, and the channels
    finish(channels, direction)     a pixel's colour, from its composited channels
    push(place, basis, density, channels, d_density, d_channels, table)    adds to the gradient of its `table`

Its `widen(colour)` pads three channels with zeros, to as many as it composites.
"""

from typing import Any, NamedTuple

from rayloom.baked.cells import Lattice
from rayloom.baked.sky import sky_colour
from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    clamp,
    exponent,
    function,
    largest,
    maximum,
    minimum,
    select,
    smallest,
    sqrt,
    to_float,
    to_int,
    vector,
)
from rayloom.geometry.boxes import ENDLESS, between, reciprocal
from rayloom.scene.protocols import Pixels
from rayloom.volume.compositing import Blend, absorb
from rayloom.volume.marching import Path, clip

type Form = Any

CUTOFF = 0.01
DENSEST = 64.0  # for each voxel's length

_NOTHING = float("nan")
_NUDGE = 1e-3  # of a voxel: a point on a face belongs to the voxel that the ray is entering


class Leg(NamedTuple):
    """The part of a ray in one box, in that box's voxels: origin + t * direction, for t from `first` to `length`."""

    box: int
    origin: Vector
    direction: Vector
    first: float
    length: float
    start: float  # how far `origin` is along the ray, and
    voxel: float  # a voxel's width, both in normalised space


class Table(NamedTuple):
    """Where `push` adds gradients, and marks their rows."""

    gradient: Buffer
    touched: Buffer


@function
def density_of(byte: Vector) -> Vector:
    """For each voxel's length. An eighth power keeps surfaces as sharp as an exponential would, and costs less."""
    share = byte * (1.0 / 255.0)
    share *= share
    share *= share
    return DENSEST * share * share


@function
def density_slope(density: float) -> float:
    """Of `density_of`."""
    return 8.0 * density / max(byte_of(density), 1.0)


@function
def byte_of(density: float) -> float:
    return 255.0 * sqrt(sqrt(sqrt(density / DENSEST)))


@function
def box_around(lattice: Lattice, point: Vector) -> int:
    return clamp(exponent(largest(absolute(point))) + 1, 0, lattice.boxes - 1) if lattice.nested else 0


@function
def in_voxels(lattice: Lattice, box: int, point: Vector) -> Vector:
    return (point / to_float(1 << box) + 1.0) * (0.5 * to_float(lattice.side))


@function
def voxel_width(lattice: Lattice, box: int) -> float:
    return to_float(2 << box) / to_float(lattice.side)


@function
def voxel_ahead(lattice: Lattice, leg: Leg, t: float) -> Vector:
    point = leg.origin + t * leg.direction + select(leg.direction < 0.0, -_NUDGE, _NUDGE)
    return to_int(clamp(point, 0.0, to_float(lattice.side - 1)))


@function
def leaving(leg: Leg, inverse: Vector, t: float, low: Vector, size: int) -> float:
    """Where the leg leaves the cube from the voxel `low` on, which it is in at `t`."""
    exit = smallest((to_float(select(inverse < 0.0, low, low + size)) - leg.origin) * inverse)
    return minimum(maximum(exit, t + _NUDGE), leg.length)


@function
def through_boxes(form: Form, path: Path, clear: float, visit: Any, task: Any, seen: Pixels) -> Pixels:
    """A ray goes inwards through some of the boxes, and then outwards through all. Up to `clear`, it meets nothing."""
    lattice, inverse, t = form.lattice, reciprocal(path.direction), 0.0
    box, inwards = box_around(lattice, path.origin), lattice.nested
    while t < path.length and box < lattice.boxes and seen.transmittance >= CUTOFF:
        end, radius = path.length, to_float(1 << box)
        if lattice.nested:
            near, far = between(-0.5 * radius, 0.5 * radius, path.origin, inverse)
            inwards = inwards and box > 0 and maximum(near, t) < far
            end = clamp(near if inwards else between(-radius, radius, path.origin, inverse)[1], t, end)
        origin, voxel = in_voxels(lattice, box, path.origin + t * path.direction), voxel_width(lattice, box)
        first = clamp(clear - path.start - t, 0.0, end - t) / voxel
        leg = Leg(box, origin, path.direction, first, (end - t) / voxel, path.start + t, voxel)
        seen = form.walk(form, leg, visit, task, seen)
        t = end
        box += -1 if inwards else 1
    return seen


@function
def path_of(form: Form, origin: Vector, direction: Vector, span: Vector) -> Path:
    return clip(form.lattice.low, form.lattice.high, origin, direction, span)


@function
def unseen(form: Form) -> Pixels:
    return Pixels(form.widen(vector(0.0, 0.0, 0.0)), 1.0, _NOTHING)


@function
def _composite(
    form: Form, task: tuple[Vector, float], seen: Pixels, place: Any, leg: Leg, t: float, length: float
) -> Pixels:
    (basis, level), before, distance = task, seen.transmittance, seen.distance
    density, channels = form.fetch(form, place, basis)
    colour, light = absorb(Blend(seen.colour, before), density, length, channels)
    crossing = leg.start + leg.voxel * (t + length * (before - level) / (before - light))
    return Pixels(colour, light, select((light < level) & (level <= before), crossing, distance))


@function
def look(form: Form, origin: Vector, direction: Vector, span: Vector, clear: float, level: float) -> Pixels:
    """The composited channels of one ray, with the sky in the first three; and where its light fell to `level`."""
    path, seen = path_of(form, origin, direction, span), unseen(form)
    if path.length > 0.0:
        seen = through_boxes(form, path, clear, _composite, (form.basis(form, direction), level), seen)
    colour, light, distance = seen
    if light < CUTOFF:  # the little that would pass is taken to look like the rest
        colour, light = colour / (1.0 - light), 0.0
    elif form.sky.side and span.y == ENDLESS:
        colour, light = colour + light * form.widen(sky_colour(form.sky, direction)), 0.0
    return Pixels(colour, light, distance)
