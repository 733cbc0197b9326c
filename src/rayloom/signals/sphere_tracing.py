"""Sphere tracing (Hart 1996) in rounds: all rays that are near the surface ask the network at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices, graphs
from rayloom.compute.counters import clear_span
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, absolute, clamp, function, reserve, select, to_float, vector
from rayloom.geometry.boxes import between, reciprocal
from rayloom.geometry.rays import Rays
from rayloom.signals.grids import ScalarGrid, cell_of, to_next_cell, trilinear, value_in
from rayloom.signals.regression import Regressor

UNIT = 0.05  # of the network's values, in normalised space

_CLOSE_ENOUGH, _LEAST_STEP, _LEAST_SHADOW_STEP = 7e-4, 1.5e-3, 6e-3
_GUIDE_ERROR = 1.5  # in cells
_SHARPNESS = 10.0  # of shadows: the sun's radius is the inverse, in radians
_ROUNDS_AT_ONCE, _MOST_ROUNDS = 8, 256
_CPU_RAYS, _GPU_RAYS = 2**18, 2**21
_NOWHERE, _NO_BRACKET = math.nan, math.inf


class Guide(NamedTuple):
    """Where the network is asked, and a rough signed distance that serves elsewhere."""

    near: ScalarGrid
    distance: ScalarGrid


class Walks(NamedTuple):
    """One row for each ray.

    Attributes:
        reached: how far it has come; in the end, where it hit, or NaN.
        bracket: the last distance along it that was outside, with the field there; and the same for inside.
        light: how much of the sun a shadow ray has left.
    """

    rays: Rays
    reached: Buffer
    bracket: Buffer
    light: Buffer


class Queue(NamedTuple):
    """The rays that wait for the network, with their points in its domain and its answers."""

    span: Buffer
    rays: Buffer
    positions: Buffer
    values: Buffer


@function
def _note_clearance(walks: Walks, ray: int, clearance: float, reached: float) -> None:
    """The narrowest angle by which a ray passes the surface says how much of the sun shows."""
    walks.light[ray] = clamp(_SHARPNESS * clearance / max(reached, 1e-6), 0.0, walks.light[ray])


@function
def _walk_on(guide: Guide, walks: Walks, ray: int, reached: float, waiting: Queue) -> None:
    """Crosses cells that the surface is not in, and joins the queue in one that it may be in."""
    origin, direction = walks.rays.origin[ray], walks.rays.direction[ray]
    inverse = reciprocal(direction)
    end = min(between(-1.0, 1.0, origin, inverse)[1], walks.rays.span[ray].y)
    while reached < end:
        position = origin + reached * direction
        cell, walks.reached[ray] = cell_of(guide.near, position), reached
        if value_in(guide.near, cell) != 0:
            slot = reserve(waiting.span, 1)
            waiting.rays[slot], waiting.positions[slot] = ray, 0.5 * position + 0.5
            return
        if value_in(guide.distance, cell) < 0.0:
            walks.light[ray] = 0.0
            return
        clearance = trilinear(guide.distance, position)
        _note_clearance(walks, ray, clearance, reached)
        step = max(clearance - _GUIDE_ERROR * guide.near.cell, to_next_cell(guide.near, cell, position, inverse))
        reached += max(step, 1e-6 * reached)  # from afar, a shorter one would be rounded away
    walks.reached[ray] = _NOWHERE


@kernel
def begin_walks(ray: int, guide: Guide, walks: Walks, waiting: Queue) -> None:
    entry = between(-1.0, 1.0, walks.rays.origin[ray], reciprocal(walks.rays.direction[ray]))[0]
    walks.bracket[ray], walks.light[ray] = vector(-1.0, 0.0, _NO_BRACKET, 0.0), 1.0
    _walk_on(guide, walks, ray, max(entry, walks.rays.span[ray].x), waiting)


@kernel
def step_walks(slot: int, guide: Guide, walks: Walks, shadows: int, answered: Queue, waiting: Queue) -> None:
    """A ray that has passed the surface, where the field overstates distances, closes in on it from both sides."""
    ray, value = answered.rays[slot] + 0, UNIT * answered.values[slot].x
    value = select(value == value, value, guide.near.cell)
    reached, old = walks.reached[ray], walks.bracket[ray]
    _note_clearance(walks, ray, value, reached)
    walks.bracket[ray] = new = (
        vector(reached, value, old.z, old.w) if value > 0.0 else vector(old.x, old.y, reached, value)
    )
    if absolute(value) < _CLOSE_ENOUGH or new.z - new.x < _CLOSE_ENOUGH or (value <= 0.0 and (shadows or new.x < 0.0)):
        walks.reached[ray], walks.light[ray] = reached + clamp(value, -_CLOSE_ENOUGH, _CLOSE_ENOUGH), 0.0
    elif new.z < _NO_BRACKET:
        _walk_on(guide, walks, ray, new.x + (new.z - new.x) * clamp(new.y / (new.y - new.w), 0.1, 0.9), waiting)
    else:
        least = _LEAST_STEP + to_float(shadows) * _LEAST_SHADOW_STEP
        _walk_on(guide, walks, ray, reached + clamp(value, least, _GUIDE_ERROR * guide.near.cell), waiting)


class SphereTracer:
    """Two queues take turns. One thread at a time may use it."""

    def __init__(self, regressor: Regressor, guide: Guide) -> None:
        device, self.guide = regressor.device, guide
        self._room = room = _GPU_RAYS if devices.is_gpu(device) else _CPU_RAYS

        def floats(*width: int) -> Tensor:
            return torch.empty(room, *width, device=device)

        def integers(count: int) -> Tensor:
            return torch.zeros(count, dtype=torch.int32, device=device)

        self._walks = Walks(Rays(floats(3), floats(3), span=floats(2)), floats(), floats(4), floats())
        self._passes = [regressor.bind(floats(3)) for _ in range(2)]
        self._queues = [Queue(integers(2), integers(room), each.positions, each.values) for each in self._passes]
        self._rounds = [
            graphs.repeater(lambda kind=kind: self._two_rounds(kind), record=regressor.recordable)  # type: ignore[misc]
            for kind in (0, 1)
        ]

    def _two_rounds(self, shadows: int) -> None:
        for bound, answered, waiting in zip(self._passes, self._queues, reversed(self._queues), strict=True):
            clear_span(1, waiting.span)
            bound.forward(answered.span)
            step_walks(answered.span, self.guide, self._walks, shadows, answered, waiting)

    def trace(self, origins: Tensor, directions: Tensor, spans: Tensor, *, shadows: bool) -> Tensor:
        """(rays,) how far each gets, or NaN; for `shadows`, how much light it lets through."""
        results, walks, queue = origins.new_empty(len(origins)), self._walks, self._queues[0]
        for *rays, result in zip(
            *(each.split(self._room) for each in (origins, directions, spans, results)), strict=True
        ):
            for buffer, given in zip((*walks.rays[:2], walks.rays.span), rays, strict=True):
                buffer[: len(result)] = given
            queue.span.zero_()
            begin_walks(len(result), self.guide, walks, queue)
            for _ in range(0, _MOST_ROUNDS, _ROUNDS_AT_ONCE):  # a ray that needs more is skimming the surface
                if not int(queue.span[1]):
                    break
                self._rounds[shadows](_ROUNDS_AT_ONCE // 2)
            result.copy_((walks.light if shadows else walks.reached)[: len(result)])
        return results
