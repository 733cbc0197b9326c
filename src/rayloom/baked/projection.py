"""Averaging a field over voxels, and projecting its colour on spherical harmonics.

A field's colour means nothing in directions that no camera took. So each voxel is fitted only over a cap of
directions, around the mean of the rays that saw it and as wide as they were spread.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.baked.cells import BLOCK_VOXELS, MISSING, Cells, Lattice, rank, row_at, voxel_in
from rayloom.baked.harmonic_voxels import FUNCTIONS
from rayloom.baked.sky import every_direction, folded, unfolded
from rayloom.baked.survey import Sightings, position_of
from rayloom.baked.volume import Projected
from rayloom.baked.walking import byte_of, voxel_width
from rayloom.compute import devices
from rayloom.compute.counters import new_span
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    clamp,
    count_bits,
    dot,
    exp,
    function,
    log,
    lowest_bit,
    maximum,
    minimum,
    reserve,
    section,
    spread,
    sqrt,
    to_float,
    to_int,
    vector,
)
from rayloom.geometry.harmonics import CONSTANT_HARMONIC
from rayloom.geometry.rays import Rays
from rayloom.nn.encoding import spherical_harmonics
from rayloom.scene.protocols import Field, Samples, Shading
from rayloom.volume.compositing import SKY_STEP
from rayloom.volume.tracer import SKY_DISTANCE

DIRECTIONS = 20  # in each cap

_HEADINGS, _WIDTHS = 32, 6  # caps: their middles on a square of directions, and their sizes
_RIDGE = 0.002
_SPREAD, _CORNER_SPREAD = 0.25, 0.1  # of a voxel's samples from its middle; interpolation blurs corners already
_FIRST_GROUP = 0x330033
_DARKEST = 0.004
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


class Plan(NamedTuple):
    cells: Lattice
    places: Buffer
    on_corners: bool
    seen: Lattice
    notes: Buffer
    offsets: Buffer  # (points, 3) where a voxel is sampled
    points: int
    directions: int
    fits: Buffer  # (caps · directions, 9) what the logit in each direction adds to each coefficient


class _Groups(NamedTuple):
    start: Buffer  # its first sample
    weight: Buffer


def cap_directions() -> Tensor:
    """(caps, DIRECTIONS, 3): each cap's middle, and a spiral of directions that covers it evenly."""
    steps, count = (torch.arange(_HEADINGS) + 0.5) / _HEADINGS, DIRECTIONS - 1
    middles = folded(torch.cartesian_prod(steps, steps))[:, None, None]
    across = torch.linalg.cross(middles, torch.tensor([0.3, 0.5, 0.81]).expand_as(middles))
    across /= across.norm(dim=-1, keepdim=True)
    heights = 2 * ((torch.arange(_WIDTHS) + 0.5) / _WIDTHS) ** 2
    cosines = 1 - heights[:, None, None] * torch.cat([torch.zeros(1), (torch.arange(count) + 0.5) / count])[:, None]
    turns = _GOLDEN_ANGLE * torch.arange(count + 1)[:, None]
    aside = across * turns.cos() + torch.linalg.cross(middles, across) * turns.sin()
    return (middles * cosines + aside * (1 - cosines**2).sqrt()).flatten(0, 1)


def _fits(directions: Tensor) -> Tensor:
    """Least squares, which keep all but the constant harmonic small."""
    basis = spherical_harmonics(directions)[..., :FUNCTIONS]
    ridge = _RIDGE * directions.shape[1] * torch.diag(torch.arange(FUNCTIONS).clamp(max=1))
    return torch.linalg.solve(basis.mT @ basis + ridge, basis.mT).mT.reshape(-1, FUNCTIONS)


@function
def _members(lattice: Lattice, group: int) -> int:
    """The mask of one of a block's eight groups of 2³ voxels."""
    return lattice.masks[group >> 3] & _FIRST_GROUP << 32 * (group >> 2 & 1) + 8 * (group >> 1 & 1) + 2 * (group & 1)


@function
def _sightings_of(plan: Plan, voxel: Vector) -> Vector:
    """The sums of weight and of weighted direction: in a voxel, or in the eight around a corner."""
    sums = vector(1e-6, 0.0, 0.0, 0.0)
    for neighbour in range(8 if plan.on_corners else 1):
        noted = row_at(plan.seen, voxel.x, maximum(section(voxel, 1, 3) - (neighbour >> vector(2, 1, 0) & 1), 0))
        if noted != MISSING:
            sums += section(plan.notes[noted], 2, 4)
    return sums


@function
def _cap_of(mean: Vector) -> int:
    """The mean direction in a cap of height h has the length 1 - h / 2."""
    heading = to_int(clamp(unfolded(mean) * _HEADINGS, 0, _HEADINGS - 1))
    width = to_int(minimum(sqrt(maximum(1.0 - sqrt(dot(mean, mean)), 0.0)) * to_float(_WIDTHS), _WIDTHS - 1))
    return (heading.x * _HEADINGS + heading.y) * _WIDTHS + width


@kernel
def place_probes(index: int, first_block: int, plan: Plan, span: Buffer, groups: _Groups, samples: Samples) -> None:
    """A group's samples are one for each direction of its cap, where most of it is seen, and then its voxels'."""
    group, side = 8 * first_block + index, plan.cells.side
    members = left = _members(plan.cells, group)
    if members == 0:
        return
    groups.start[index] = first = reserve(span, plan.directions + plan.points * count_bits(members))
    sums, heart, sample = vector(0.0, 0.0, 0.0, 0.0), vector(0.0, 0.0, 0.0), first + plan.directions
    middle = 0.0 if plan.on_corners else 0.5
    while left != 0:
        voxel = voxel_in(plan.places[group >> 3], lowest_bit(left))
        left &= left - 1
        seen = _sightings_of(plan, voxel)
        sums, heart = sums + seen, heart + seen.x * position_of(voxel, middle, side)
        for point in range(plan.points):
            samples.position[sample] = position_of(voxel, middle + plan.offsets[point], side)
            sample += 1
    groups.weight[index] = sums.x
    ray, width = (
        _cap_of(section(sums, 1, 3) / sums.x) * plan.directions,
        voxel_width(plan.cells, plan.places[group >> 3].x),
    )
    for each in range(sample - first):
        samples.ray[first + each], samples.step[first + each] = ray + (each if each < plan.directions else 0), width
        if each < plan.directions:
            samples.position[first + each] = heart / sums.x


@function
def _logit(colour: Vector) -> Vector:
    colour = clamp(colour, _DARKEST, 1.0 - _DARKEST)
    return log(colour / (1.0 - colour))


@function
def _ninefold(colour: Vector) -> Vector:
    return vector(colour, colour, colour, colour, colour, colour, colour, colour, colour)


@kernel
def reduce_probes(
    index: int, first_block: int, plan: Plan, groups: _Groups, samples: Samples, shading: Shading, result: Projected
) -> None:
    """How the colour changes with direction is the group's, and its level is each voxel's own."""
    group, cells = 8 * first_block + index, plan.cells
    left, first = _members(cells, group), groups.start[index]
    if left == 0:
        return
    ahead, mean, coefficients = shading.colour[first], vector(0.0, 0.0, 0.0), _ninefold(vector(0.0, 0.0, 0.0))
    for sample in range(first, first + plan.directions):
        mean += shading.colour[sample] / to_float(plan.directions)
        coefficients += spread(plan.fits[samples.ray[sample]], coefficients) * _ninefold(_logit(shading.colour[sample]))
    first, constant = first + plan.directions, section(coefficients, 0, 3) * CONSTANT_HARMONIC - _logit(ahead)
    while left != 0:
        row = cells.firsts[group >> 3] - cells.firsts[first_block] + rank(cells.masks[group >> 3], lowest_bit(left))
        left &= left - 1
        logs, opacities, colour = 0.0, 0.0, vector(0.0, 0.0, 0.0)
        for sample in range(first, first + plan.points):
            depth = clamp(shading.density[sample] * samples.step[sample], 1e-4, 1e3)
            opacity = 1.0 - exp(-depth)
            logs, opacities, colour = logs + log(depth), opacities + opacity, colour + opacity * shading.colour[sample]
        colour, first = colour / opacities, first + plan.points
        result.density[row] = byte_of(exp(logs / to_float(plan.points)))
        result.coefficients[row] = vector((constant + _logit(colour)) / CONSTANT_HARMONIC, section(coefficients, 3, 24))
        result.colour[row], result.cap[row] = colour + mean - ahead, samples.ray[groups.start[index]]
        result.seen[row] = groups.weight[index]


def _rays(directions: Tensor) -> Rays:
    return Rays(torch.zeros_like(directions), directions, *directions.new_zeros(2, len(directions)))


def project(field: Field, cells: Cells, sightings: Sightings, *, on_corners: bool) -> Iterator[Projected]:
    """The voxels of `cells`, some at a time. Each part overwrites the last."""
    device, gpu = cells.device, devices.is_gpu(cells.device)
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3)
    offsets = corners[corners.prod(1) > 0] * (_CORNER_SPREAD if on_corners else _SPREAD)
    caps = cap_directions()
    plan = Plan(
        cells=cells.lattice(leaps=False),
        places=cells.places,
        on_corners=on_corners,
        seen=sightings.cells.lattice(leaps=False),
        notes=sightings.notes,
        offsets=offsets.to(device),
        points=len(offsets),
        directions=caps.shape[1],
        fits=_fits(caps).to(device),
    )
    blocks = min(2**13 if gpu else 2**8, len(cells.masks))
    voxels, room = blocks * BLOCK_VOXELS, blocks * (8 * plan.directions + BLOCK_VOXELS * plan.points)
    samples, shading = Samples.zeros(room, device), Shading.zeros(room, 3, device)
    shader, span = field.shader(_rays(caps.flatten(0, 1).to(device)), samples, shading), new_span(device)
    result = Projected(*(torch.empty(voxels, *shape, device=device) for shape in ((), (3 * FUNCTIONS,), (3,), (), ())))
    result = result._replace(cap=result.cap.int())
    groups = _Groups(*(torch.empty(8 * blocks, dtype=kind, device=device) for kind in (torch.int32, torch.float32)))
    firsts = cells.firsts[::blocks].tolist()
    for part, (first, end) in enumerate(itertools.pairwise([*firsts, cells.count])):
        count = 8 * min(blocks, len(cells.masks) - part * blocks)
        place_probes(count, part * blocks, plan, span.zero_(), groups, samples)
        shader.shade(span)
        reduce_probes(count, part * blocks, plan, groups, samples, shading, result)
        yield Projected._make(column[: end - first] for column in result)


def sky_picture(field: Field, side: int, device: torch.device) -> Tensor:
    """(side, side, 3) bytes, as `Sky` reads them."""
    directions = every_direction(side, device)
    samples, shading = Samples.zeros(side**2, device), Shading.zeros(side**2, 3, device)
    samples.position.copy_(directions * SKY_DISTANCE)
    samples.distance.fill_(SKY_DISTANCE)
    samples.step.fill_(SKY_STEP)
    torch.arange(side**2, out=samples.ray)
    field.shader(_rays(directions), samples, shading).shade(
        torch.tensor([0, side**2], dtype=torch.int32, device=device)
    )
    return (255 * shading.colour).round().byte().view(side, side, 3)
