"""DONeRF's sampler: one network call for each ray classifies its depth, and a few samples go where that points."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    clamp,
    dot,
    exp,
    function,
    largest,
    log,
    sqrt,
    to_float,
    vector,
)
from rayloom.compute.mlp.choice import evaluator
from rayloom.compute.mlp.network import Network, plain_network
from rayloom.geometry.boxes import ENDLESS
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space, to_unit_cube
from rayloom.scene.protocols import Medium
from rayloom.volume.even_sampling import PassSampler
from rayloom.volume.marching import clip, put_sample
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.tracer import LEFT, NO_RUN, Batch, Tracer, begin_run, clear_pixel, end_run, path_in_grid

_LINE_WIDTH = 7
_LEAST_CHANCE = 1e-6
_MOST_RAYS = 2**18  # at a time, since each has four values for each bin


class Bins(NamedTuple):
    """Depths count from where a ray's line enters a sphere, so one line always gives one input.

    The bins are even in log(depth - near + 1), of which they cover `log_range`.
    """

    centre: Vector
    radius: float
    near: float
    log_range: float
    total: int
    bounded: bool

    @classmethod
    def of(cls, view_cell: Tensor, total: int, space: Space) -> "Bins":
        """`view_cell` holds the sphere's centre and radius, and the nearest and the farthest depth."""
        *centre, radius, near, far = view_cell.double().tolist()
        if not (radius > 0 and far > near):
            raise ValueError("its view cell is empty")
        return cls(np.array(centre, np.float32), radius, near, math.log(far - near + 1), total, space.bounded)


@function
def entry_distance(bins: Bins, origin: Vector, direction: Vector) -> float:
    """Negative for a camera in the sphere. A line that misses it enters where it comes nearest."""
    along = dot(bins.centre - origin, direction)
    aside = origin + along * direction - bins.centre
    return along - sqrt(max(bins.radius * bins.radius - dot(aside, aside), 0.0))


@function
def depth_at(bins: Bins, place: float) -> float:
    """Bin b reaches from the place b to b + 1."""
    return bins.near - 1.0 + exp(place * bins.log_range / to_float(bins.total))


@function
def place_of(bins: Bins, depth: float) -> float:
    return clamp(log(max(depth - bins.near + 1.0, 1.0)) / bins.log_range, 0.0, 1.0) * to_float(bins.total)


@kernel
def encode_lines(ray: int, bins: Bins, middles: Buffer, rays: Rays, lines: Buffer, points: Buffer) -> None:
    """The entry, the direction and a point in each bin, with no sines."""
    origin, direction = rays.origin[ray], rays.direction[ray]
    entry = origin + entry_distance(bins, origin, direction) * direction
    lines[ray] = vector((entry - bins.centre) / bins.radius, direction, 1.0)
    for each in range(bins.total):
        point = to_unit_cube(entry + middles[each] * direction, bins.bounded)
        points[ray * bins.total + each] = clamp(2.0 * point - 1.0, -2.0, 2.0)


@function
def _chance(logit: float, index: int, low: float, high: float) -> tuple[float, float, float]:
    """Of the part of a bin that lies between two places; and that part's first place and its length."""
    first = max(to_float(index), low)
    length = max(min(to_float(index + 1), high) - first, 0.0)
    return length * (1.0 / (1.0 + exp(-logit)) + _LEAST_CHANCE), first, length


@kernel
def place_by_oracle(ray: int, batch: Batch, bins: Bins, logits: Buffer, count: int) -> None:
    """At even quantiles of the oracle's answer. A sample's opacity should not depend on how far off the next one
    is, so each has the same length. A crop moves none of them, since the network knows only those places."""
    clear_pixel(batch, ray)
    origin, direction = batch.rays.origin[ray], batch.rays.direction[ray]
    shown, meets_sky = path_in_grid(batch, batch.grid, ray)
    path = clip(batch.grid.bounds[0], batch.grid.bounds[1], origin, direction, vector(0.0, ENDLESS))
    entry = entry_distance(bins, origin, direction)
    low, high = place_of(bins, path.start - entry), place_of(bins, path.start + path.length - entry)
    count = count if high > low else 0
    first = begin_run(batch, ray, count, meets_sky)
    if first == NO_RUN:
        return
    summed, passed, drawn, last = 0.0, 0.0, 0, 0
    for index in range(bins.total):
        chance = _chance(logits[ray, index], index, low, high)[0]
        summed, last = summed + chance, index if chance > 0.0 else last
    for index in range(last + 1):
        chance, start, length = _chance(logits[ray, index], index, low, high)
        wanted = (to_float(drawn) + 0.5) / to_float(max(count, 1)) * summed
        while drawn < count and (index == last or wanted < passed + chance):
            distance = entry + depth_at(bins, start + length * clamp((wanted - passed) / chance, 0.0, 1.0))
            position = origin + distance * direction
            cropped = absolute(distance - shown.start - 0.5 * shown.length) > 0.5 * shown.length
            step = 0.0 if cropped else batch.step[0] * max(largest(absolute(position)), 1.0)
            put_sample(batch.samples, first + drawn, ray, position, distance, step)
            drawn += 1
            wanted = (to_float(drawn) + 0.5) / to_float(count) * summed
        passed += chance
    end_run(batch, ray, first, count, meets_sky, LEFT)


def oracle_network(layers: int, width: int, bins: int) -> Network:
    """One logit for each bin."""
    return plain_network((_LINE_WIDTH, 3 * bins), layers, width, bins)


class Oracle:
    def __init__(
        self, network: Network, weights: Tensor, view_cell: Tensor, space: Space, device: torch.device
    ) -> None:
        self.view_cell, self.bins = view_cell, Bins.of(view_cell, network.outputs[0].width, space)
        self.weights, self.widths = weights.to(device, torch.float32), network.inputs
        self.network = evaluator(network, self.weights)
        self.network.load()
        shares = (torch.arange(self.bins.total, device=device) + 0.5) / self.bins.total
        self.middles = self.bins.near - 1 + (shares * self.bins.log_range).exp()


class Consultation:
    """An oracle, bound to a fixed buffer of rays."""

    def __init__(self, oracle: Oracle, rays: Rays) -> None:
        self.oracle, self.rays, count, device = oracle, rays, len(rays.origin), oracle.weights.device
        kind = devices.compact_float(device)
        self.inputs = [torch.empty(count, width, dtype=kind, device=device) for width in oracle.widths]
        self.logits = torch.empty(count, oracle.bins.total, device=device)

    def ask(self, over: int | Tensor) -> None:
        oracle, (lines, points) = self.oracle, self.inputs
        encode_lines(over, oracle.bins, oracle.middles, self.rays, lines, points.view(-1, 3))
        oracle.network.forward(over, self.inputs, (self.logits,))


class OracleSampler(PassSampler):
    def __init__(self, field: Medium, oracle: Oracle, samples: int, space: Space, device: torch.device) -> None:
        super().__init__(field, field, space, device, 2 / oracle.bins.total, side=4)
        self.oracle, self.samples, self.recordable = oracle, samples, field.recordable and oracle.network.recordable
        rays = min(self.room[0], _MOST_RAYS)
        self.room = rays, min(self.room[1], 2 * rays * (samples + 1))

    def tracer(self, *, rays: int, samples: int, unpruned: Occupancy | None = None) -> Tracer:
        def place(tracer: Tracer) -> None:
            consultation.ask(tracer.ray_span)
            place_by_oracle(tracer.ray_span, tracer.batch, self.oracle.bins, consultation.logits, self.samples)

        tracer = self.one_pass(self.field, place, (rays, samples), unpruned)
        consultation = Consultation(self.oracle, tracer.batch.rays)
        return tracer

    def tensors(self) -> dict[str, Tensor]:
        return {"oracle": self.oracle.weights, "view_cell": self.oracle.view_cell}
