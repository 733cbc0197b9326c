"""The union of parts is a field. Their densities add, so each hides the others as it should, also where they overlap.

A part may need shorter steps than the rest, as when it was scaled down. It then divides each sample's interval among
samples of its own, which are composited in order with the others'.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.counters import clear_span, new_span
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, clamp, exp, reserve
from rayloom.editing.placed import Map, Shape, Source, holds, mapped, turned
from rayloom.geometry.rays import Rays
from rayloom.scene.protocols import Samples, Shading
from rayloom.volume.compositing import SKY_STEP, Blend, absorb
from rayloom.volume.marching import put_sample
from rayloom.volume.tracer import SKY_DISTANCE

_FAINTEST = 1e-5  # an optical depth, below which float32 would lose the colour


class Member(NamedTuple):
    """`inwards` goes from the union's normalised space to the source's."""

    source: Source
    inwards: Map
    shape: Shape
    divisions: int
    gives_sky: bool


class _Borrowed(NamedTuple):
    """Samples that one source shades for the union. Each has a ray of its own."""

    span: Buffer
    owner: Buffer
    rays: Rays
    samples: Samples
    shading: Shading


@kernel
def clear_shading(sample: int, shading: Shading) -> None:
    """Until `finish_shading`, the density holds the optical depth, and the colour is premultiplied."""
    shading.density[sample], shading.colour[sample] = 0.0, 0.0


@kernel
def borrow_samples(
    sample: int, inwards: Map, shape: Shape, where: Vector, rays: Rays, samples: Samples, borrowed: _Borrowed
) -> None:
    """`where` has the share of the interval that is sampled, its offset from the middle, and whether the sky is."""
    ray, step = samples.ray[sample], samples.step[sample]
    direction, distance = rays.direction[ray], SKY_DISTANCE
    if step >= SKY_STEP:
        position, wanted = turned(inwards, direction) * SKY_DISTANCE, where.z > 0.0
    else:
        position = mapped(inwards, samples.position[sample] + where.y * step * direction)
        distance, step = (samples.distance[sample] + where.y * step) * inwards.scale, step * where.x * inwards.scale
        wanted = holds(shape, position)
    if wanted:
        row = reserve(borrowed.span, 1)
        put_sample(borrowed.samples, row, row, position, distance, step)
        borrowed.rays.direction[row], borrowed.rays.footprint[row] = turned(inwards, direction), rays.footprint[ray]
        borrowed.owner[row] = sample


@kernel
def return_samples(row: int, borrowed: _Borrowed, shading: Shading) -> None:
    sample, step = borrowed.owner[row], borrowed.samples.step[row]
    depth = clamp(borrowed.shading.density[row] * step, _FAINTEST, 1e4) if step < SKY_STEP else 1.0
    before = Blend(shading.colour[sample], exp(-shading.density[sample]))
    shading.colour[sample] = absorb(before, depth, 1.0, borrowed.shading.colour[row]).colour
    shading.density[sample] += depth


@kernel
def finish_shading(sample: int, samples: Samples, shading: Shading) -> None:
    depth = shading.density[sample]
    shading.colour[sample] = clamp(shading.colour[sample] / max(1.0 - exp(-depth), 1e-9), 0.0, 1.0)
    shading.density[sample] = depth / max(samples.step[sample], 1e-12)


@kernel
def map_points(point: int, inwards: Map, shape: Shape, positions: Buffer, inside: Buffer, held: Buffer) -> None:
    inside[point] = position = mapped(inwards, positions[point])
    held[point] = holds(shape, position)


class UnionField:
    channels = 3

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self.recordable = all(member.source.scene.field.recordable for member in members)

    def density(self, positions: Tensor) -> Tensor:
        density, inside = positions.new_zeros(len(positions)), positions.new_empty(len(positions), 3)
        held = torch.empty_like(density, dtype=torch.uint8)
        for member in self.members:
            map_points(len(positions), member.inwards, member.shape, positions.contiguous(), inside, held)
            if len(rows := held.nonzero().view(-1)):
                density.index_add_(0, rows, member.source.scene.field.density(inside[rows]), alpha=member.inwards.scale)
        return density

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "UnionShader":
        return UnionShader(self.members, rays, samples, shading)

    def tensors(self) -> dict[str, Tensor]:
        """Its scene stores the sources whole."""
        return {}


class UnionShader:
    def __init__(self, members: Sequence[Member], rays: Rays, samples: Samples, shading: Shading) -> None:
        self.rays, self.samples, self.shading = rays, samples, shading
        room, device = len(samples.ray), samples.ray.device
        own_rays = Rays(
            None, torch.zeros(room, 3, device=device), *(torch.zeros(room, device=device) for _ in range(2))
        )
        buffers = own_rays, Samples.zeros(room, device), Shading.zeros(room, 3, device)
        self._borrowed = _Borrowed(new_span(device), torch.zeros_like(samples.ray), *buffers)
        sources = dict.fromkeys(member.source for member in members)
        self._shaders = {source: source.scene.field.shader(*buffers) for source in sources}
        turns = [
            ((index + 0.5) / each.divisions - 0.5, index, each) for each in members for index in range(each.divisions)
        ]
        self._turns = [
            (member, np.array([1 / member.divisions, offset, member.gives_sky and index == 0], np.float32))
            for offset, index, member in sorted(turns, key=lambda turn: turn[0])
        ]

    def shade(self, span: Tensor) -> None:
        borrowed = self._borrowed
        clear_shading(span, self.shading)
        for member, where in self._turns:
            clear_span(1, borrowed.span)
            borrow_samples(span, member.inwards, member.shape, where, self.rays, self.samples, borrowed)
            self._shaders[member.source].shade(borrowed.span)
            return_samples(borrowed.span, borrowed, self.shading)
        finish_shading(span, self.samples, self.shading)
