"""Marching through a mixture of volumetric primitives: oriented boxes of voxels, whose opacity adds and saturates.

Each step adds a = Σ density_i · fade_i · step over the boxes that hold its point, and their colours in those shares,
until the opacity reaches 1 (Lombardi et al. 2021).
"""

from typing import NamedTuple

from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    accumulate,
    clamp,
    corner_products,
    dot,
    exp,
    function,
    group_sums,
    largest,
    minimum,
    section,
    select,
    smallest,
    spread,
    to_float,
    to_int,
    vector,
    xyz,
)
from rayloom.geometry.boxes import ENDLESS, reciprocal
from rayloom.geometry.rays import Rays
from rayloom.scene.protocols import Pixels
from rayloom.volume.box_cells import BoxCells, in_box
from rayloom.volume.compositing import Blend
from rayloom.volume.marching import MAX_STEPS_ACROSS, clip

FADE = 8.0  # the window is exp(-8 (x⁸ + y⁸ + z⁸))

_NOTHING, _LARGEST_LOGIT = float("nan"), 15.0


class Mixture(NamedTuple):
    """Or the gradients of the first two.

    Attributes:
        frames: (boxes, 12), as `in_box` reads them.
        voxels: (boxes · side³, 4), x fastest and from edge to edge: the logits of the colour, and the log of density.
    """

    frames: Buffer
    voxels: Buffer
    side: int


class Ends(NamedTuple):
    """For the backward pass: the step at which a ray saturated, that step's colour, and the share that fitted."""

    step: Buffer
    light: Buffer


class _Walk(NamedTuple):
    """Step i is at origin + i · stride, and at the distance start + i · step. `place` and `pace` are in cells."""

    origin: Vector
    stride: Vector
    start: float
    steps: int
    place: Vector
    pace: Vector


class _Reading(NamedTuple):
    rows: Vector
    corners: Vector
    share: Vector
    colour: Vector
    density: float


@function
def _walk(cells: BoxCells, rays: Rays, spans: Buffer, ray: int, step: float, jitter: float) -> _Walk:
    """Steps count from the ray's origin, so that they stay where they are as the boxes move."""
    low, high, span = cells.bounds[0], cells.bounds[1], vector(0.0, ENDLESS) if spans is None else spans[ray]
    path = clip(low, high, rays.origin[ray], rays.direction[ray], span)
    wait = clamp((to_float(to_int(min(path.start / step + 1.0 - jitter, 1e9))) + jitter) * step - path.start, 0.0, step)
    steps = (
        to_int(clamp((path.length - wait) / step + 1.0, 0.0, to_float(4 * MAX_STEPS_ACROSS)))
        if path.length > wait
        else 0
    )
    origin, stride, scale = (
        path.origin + wait * path.direction,
        step * path.direction,
        to_float(cells.side) / (high - low),
    )
    return _Walk(origin, stride, path.start + wait, steps, (origin - low) * scale, stride * scale)


@function
def _next_boxes(cells: BoxCells, walk: _Walk, index: int) -> tuple[int, int, int]:
    """The first step from `index` on whose cell has boxes, and their span in the lists, which is empty if none has."""
    while index < walk.steps:
        place = walk.place + to_float(index) * walk.pace
        cell = to_int(clamp(place, 0.0, to_float(cells.side - 1)))
        row = (cell.x * cells.side + cell.y) * cells.side + cell.z
        if cells.ends[row] < cells.ends[row + 1]:
            return index, cells.ends[row], cells.ends[row + 1]
        ahead = absolute((cell + select(walk.pace > 0.0, 1.0, 0.0) - place) * reciprocal(walk.pace))
        index += 1 + to_int(clamp(smallest(ahead) - 1e-3, 0.0, 1e6))
    return index, 0, 0


@function
def _read(mixture: Mixture, box: int, local: Vector) -> _Reading:
    side, layer = mixture.side, mixture.side * mixture.side
    place = (0.5 * local + 0.5) * to_float(side - 1)
    voxel = minimum(to_int(place), side - 2)
    square = vector(0, 1, side, side + 1) + ((box * side + voxel.z) * layer + voxel.y * side + voxel.x)
    rows, share = vector(square, square + layer), place - voxel
    corners = mixture.voxels[rows]
    weighted = corners * spread(corner_products(1.0 - share, share), corners)
    halves = section(weighted, 0, 16) + section(weighted, 16, 16)
    quarters = section(halves, 0, 8) + section(halves, 8, 8)
    logits, fourth = section(quarters, 0, 4) + section(quarters, 4, 4), local * local * local * local
    powers = exp(minimum(vector(-xyz(logits), logits.w - FADE * dot(fourth, fourth)), _LARGEST_LOGIT))
    return _Reading(rows, corners, share, 1.0 / (1.0 + xyz(powers)), powers.w)


@kernel
def march_mixture(
    ray: int, mixture: Mixture, cells: BoxCells, rays: Rays, step: float, jitter: float, pixels: Pixels, ends: Ends
) -> None:
    walk, seen, distance = _walk(cells, rays, rays.span, ray, step, jitter), vector(0.0, 0.0, 0.0, 0.0), _NOTHING
    index, first, end = _next_boxes(cells, walk, 0)
    last = vector(0.0, 0.0, 0.0, 0.0)
    while first < end:
        point, added = walk.origin + to_float(index) * walk.stride, vector(0.0, 0.0, 0.0, 0.0)
        for entry in range(first, end):
            box = cells.boxes[entry]
            local = in_box(mixture.frames[box], point)
            if largest(absolute(local)) < 1.0:
                reading = _read(mixture, box, local)
                added += vector(reading.colour, 1.0) * (reading.density * step)
        if seen.w < 0.5 and seen.w + added.w >= 0.5:
            distance = walk.start + (to_float(index) - 0.5 + (0.5 - seen.w) / added.w) * step
        if seen.w + added.w >= 1.0:
            last = vector(xyz(added), 1.0 - seen.w) / added.w
            seen = vector(xyz(seen + last.w * added), 1.0)
            break
        seen += added
        index, first, end = _next_boxes(cells, walk, index + 1)
    pixels.colour[ray], pixels.transmittance[ray], pixels.distance[ray] = xyz(seen), 1.0 - seen.w, distance
    if ends is not None:
        ends.step[ray], ends.light[ray] = index, last


@function
def _add_gradients(
    d_mixture: Mixture, box: int, point: Vector, local: Vector, reading: _Reading, d_logits: Vector
) -> None:
    high, low = reading.share, 1.0 - reading.share
    weights = corner_products(low, high)
    for corner in range(8):
        accumulate(d_mixture.voxels, reading.rows[corner], weights[corner] * d_logits)
    twice = vector(d_logits, d_logits)
    slopes = group_sums(reading.corners * vector(twice, twice, twice, twice), weights)
    d_place = vector(
        dot(slopes, corner_products(vector(-1.0, low.y, low.z), vector(1.0, high.y, high.z))),
        dot(slopes, corner_products(vector(low.x, -1.0, low.z), vector(high.x, 1.0, high.z))),
        dot(slopes, corner_products(vector(low.x, low.y, -1.0), vector(high.x, high.y, 1.0))),
    )
    third = local * local * local
    d_local = d_place * (0.5 * to_float(d_mixture.side - 1)) - (8.0 * FADE * d_logits.w) * third * third * local
    accumulate(d_mixture.frames, box, vector(d_local * point.x, d_local * point.y, d_local * point.z, d_local))


@kernel
def march_mixture_backward(
    ray: int,
    mixture: Mixture,
    cells: BoxCells,
    rays: Rays,
    step: float,
    jitter: float,
    ends: Ends,
    d_pixels: Blend,
    d_mixture: Mixture,
) -> None:
    """On a ray that saturates, more opacity anywhere only takes the place of as much of its last step's colour."""
    walk, d_colour, last = _walk(cells, rays, rays.span, ray, step, jitter), d_pixels.colour[ray], ends.light[ray]
    d_opacity = -dot(d_colour, xyz(last)) if last.w > 0.0 else -d_pixels.transmittance[ray]
    index, first, end = _next_boxes(cells, walk, 0)
    while first < end and index <= ends.step[ray]:
        point, length = walk.origin + to_float(index) * walk.stride, step * (last.w if index == ends.step[ray] else 1.0)
        for entry in range(first, end):
            box = cells.boxes[entry]
            local = in_box(mixture.frames[box], point)
            if largest(absolute(local)) < 1.0:
                reading = _read(mixture, box, local)
                colour = reading.colour
                d_logits = vector(d_colour * colour * (1.0 - colour), dot(d_colour, colour) + d_opacity)
                _add_gradients(d_mixture, box, point, local, reading, d_logits * (reading.density * length))
        index, first, end = _next_boxes(cells, walk, index + 1)
