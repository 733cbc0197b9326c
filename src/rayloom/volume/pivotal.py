"""EfficientNeRF's valid and pivotal sampling, from its momentum density voxels (Hu et al. 2022, section 4).

The voxels hold the raw density that a softplus would turn into the coarse field's, times the size of their box.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    arange,
    bit_mask,
    clamp,
    count_bits,
    exp,
    function,
    log,
    lowest_bit,
    reserve,
    to_float,
    to_int,
    uniform,
)
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Field
from rayloom.volume.compositing import SKY_STEP
from rayloom.volume.even_sampling import PassSampler, distance_at
from rayloom.volume.marching import Path, cell_at, put_sample
from rayloom.volume.occupancy import Occupancy, outside_smaller_boxes
from rayloom.volume.tracer import LEFT, NO_RUN, Batch, Tracer, begin_run, clear_pixel, end_run, path_in_grid

RULED_OUT = -100.0  # such a voxel is never sampled

# A voxel that a surface crosses averages both extremes. Unbounded, they would empty it, or hide what lies behind.
_EMPTIEST, _DENSEST = -2.0, 50.0
_LINEAR_FROM = 10.0
_REVIVING_SHARE = 0.01  # of the rays, which evaluate every sample


class Pivoting(NamedTuple):
    """Of `samples` on a ray, those that weigh more than `threshold` get `parts` fine ones each; fewer, if the ray would
    have more than `most`."""

    samples: int
    threshold: float
    parts: int
    most: int


class _Window(NamedTuple):
    """Neighbouring coarse samples. `inside` and `valid` have a bit for each."""

    distance: Vector
    step: Vector
    raw: Vector
    radius: Vector
    inside: int
    valid: int


@function
def _window(batch: Batch, voxels: Buffer, ray: int, path: Path, samples: int, first: int) -> _Window:
    grid, width, indices = batch.grid, 1.0 / to_float(samples), to_float(first) + batch.grid.window[0]
    share = clamp((indices + batch.jitter[ray]) * width, 0.0, 1.0)
    low, high = clamp(share - 0.5 * width, 0.0, 1.0), clamp(share + 0.5 * width, 0.0, 1.0)
    near, far = distance_at(grid, path, low), distance_at(grid, path, high)
    ts, origin, direction = 0.5 * (near + far), path.origin, path.direction
    cells, radius, _ = cell_at(
        grid, origin.x + ts * direction.x, origin.y + ts * direction.y, origin.z + ts * direction.z
    )
    raw = voxels[cells]
    inside = bit_mask((indices < to_float(samples)) & (raw > RULED_OUT)) if path.length > 0.0 else 0
    return _Window(ts, far - near, raw, radius, inside, inside & bit_mask(raw > 0.0))


@kernel
def place_valid(ray: int, batch: Batch, voxels: Buffer, samples: int) -> None:
    clear_pixel(batch, ray)
    (path, meets_sky), lanes, count = path_in_grid(batch, batch.grid, ray), len(batch.grid.window[0]), 0
    revives = batch.scouts[ray] != 0 or uniform(to_int(batch.jitter[ray] * 2.0**24), ray, arange(1)).x < _REVIVING_SHARE
    for start in range(0, samples, lanes):
        window = _window(batch, voxels, ray, path, samples, start)
        count += count_bits(window.inside if revives else window.valid)
    sample = first = begin_run(batch, ray, count, meets_sky)
    if first == NO_RUN:
        return
    for start in range(0, samples, lanes):
        window = _window(batch, voxels, ray, path, samples, start)
        left = window.inside if revives else window.valid
        while left != 0 and sample < first + count:
            t, step = window.distance[lowest_bit(left)], window.step[lowest_bit(left)]
            put_sample(batch.samples, sample, ray, path.origin + t * path.direction, path.start + t, step)
            sample, left = sample + 1, left & (left - 1)
    end_run(batch, ray, first, count, meets_sky, LEFT)


@function
def _pivots(
    batch: Batch, voxels: Buffer, ray: int, path: Path, plan: Pivoting, first: int, parts: int, most: int
) -> int:
    """Counts up to `most` pivotal samples, and writes `parts` fine ones for each from `first` on."""
    light, found = 1.0, 0
    for start in range(0, plan.samples, len(batch.grid.window[0])):
        window = _window(batch, voxels, ray, path, plan.samples, start)
        left = window.valid
        while left != 0:
            lane, left = lowest_bit(left), left & (left - 1)
            raw, step = window.raw[lane], window.step[lane]
            passing = light * exp(-(raw + log(1.0 + exp(-raw))) * step / window.radius[lane])
            if light - passing > plan.threshold:
                for part in range(parts):
                    t = window.distance[lane] + step * ((to_float(part) + 0.5) / to_float(parts) - 0.5)
                    position, sample = path.origin + t * path.direction, first + found * parts + part
                    put_sample(batch.samples, sample, ray, position, path.start + t, step / to_float(parts))
                found += 1
            light = passing
            if light <= plan.threshold or found == most:
                return found
    return found


@kernel
def place_pivotal(ray: int, batch: Batch, voxels: Buffer, plan: Pivoting) -> None:
    clear_pixel(batch, ray)
    path, meets_sky = path_in_grid(batch, batch.grid, ray)
    found = _pivots(batch, voxels, ray, path, plan, 0, 0, plan.samples)
    parts = clamp(plan.most // max(found, 1), 1, plan.parts)
    if batch.training:
        reserve(batch.tally, found)
    first = begin_run(batch, ray, found * parts, meets_sky)
    if first != NO_RUN:
        if found:
            _pivots(batch, voxels, ray, path, plan, first, parts, found)
        end_run(batch, ray, first, found * parts, meets_sky, LEFT)


@kernel
def update_voxels(sample: int, batch: Batch, momentum: float, voxels: Buffer) -> None:
    """V = (1 - beta) V + beta sigma."""
    position = batch.samples.position[sample]
    cell, radius, _ = cell_at(batch.grid, position.x, position.y, position.z)
    density = clamp(batch.shading.density[sample] * radius, 0.0, _DENSEST)
    if batch.samples.step[sample] < SKY_STEP and voxels[cell] > RULED_OUT:
        raw = density if density > _LINEAR_FROM else log(max(exp(density) - 1.0, density))
        voxels[cell] += momentum * (max(raw, _EMPTIEST) - voxels[cell])


class PivotalSampler(PassSampler):
    """Training evaluates `coarse` at the valid samples. Rendering needs only the voxels that it has filled.

    Attributes:
        voxels: (boxes, x, y, z).
    """

    def __init__(
        self, field: Field, coarse: Field, space: Space, device: torch.device, plan: Pivoting, side: int
    ) -> None:
        super().__init__(field, coarse, space, device, 2.4 / (plan.samples * plan.parts), side)
        self.plan, shape = plan, (space.boxes, side, side, side)
        self.voxels = devices.large_zeros(*shape, dtype=devices.compact_float(device), device=device)

    def tracer(self, *, rays: int, samples: int, unpruned: Occupancy | None = None) -> Tracer:
        def validate(tracer: Tracer) -> None:
            place_valid(tracer.ray_span, tracer.batch, self.voxels.view(-1), self.plan.samples)

        def pivot(tracer: Tracer) -> None:
            place_pivotal(tracer.ray_span, tracer.batch, self.voxels.view(-1), self.plan)

        first = self.one_pass(self.coarse, validate, (rays, samples), unpruned) if unpruned else None
        return self.one_pass(self.field, pivot, (rays, samples), unpruned, first)

    def learn(self, tracer: Tracer, momentum: float) -> None:
        """From the samples of one pass."""
        update_voxels(tracer.last_round, tracer.batch, momentum, self.voxels.view(-1))

    def occupied(self) -> Tensor:
        """Beside the valid voxels, the fine network was never trained."""
        return outside_smaller_boxes(self.voxels > 0)

    def tensors(self) -> dict[str, Tensor]:
        return {"voxels": self.voxels} | {f"coarse_{name}": tensor for name, tensor in self.coarse.tensors().items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.voxels.copy_(expect(tensors, "voxels", *self.voxels.shape))
