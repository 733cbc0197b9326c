"""NeRF's hierarchical sampling: a stratified pass, whose weights say where a second pass looks."""

from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, arange, exp, function, to_float, to_int, uniform
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Field
from rayloom.volume.even_sampling import PassSampler, distance_at
from rayloom.volume.marching import Path, put_sample
from rayloom.volume.occupancy import Occupancy, grown, outside_smaller_boxes
from rayloom.volume.pruning import dense_cells
from rayloom.volume.tracer import DROPPED, LEFT, NO_RUN, Batch, Tracer, begin_run, clear_pixel, end_run, path_in_grid

_LEAST_WEIGHT, _LEAST_BLURRED_WEIGHT = 1e-5, 0.01
_SURVEY_SIDE, _SURVEY_DENSITY = 64, 0.5


class Division(NamedTuple):
    """How many intervals the first pass has, and how many places are drawn from its weights.

    NeRF's second pass also keeps the first one's edges. mip-NeRF's does not, and `blurs` the weights instead.
    """

    coarse: int
    fine: int
    blurs: bool


class _FirstPass(NamedTuple):
    starts: Buffer  # each ray's first sample
    weights: Buffer


@function
def _chance(batch: Batch, ray: int, index: int) -> float:
    """Rendering takes the middle."""
    return uniform(to_int(batch.jitter[ray] * 2.0**24), index, arange(1)).x if batch.training else 0.5


@function
def _put_interval(batch: Batch, sample: int, ray: int, path: Path, near: float, far: float) -> None:
    middle = 0.5 * (near + far)
    put_sample(batch.samples, sample, ray, path.origin + middle * path.direction, path.start + middle, far - near)


@kernel
def place_stratified(ray: int, batch: Batch, intervals: int, starts: Buffer) -> None:
    clear_pixel(batch, ray)
    path, meets_sky = path_in_grid(batch, batch.grid, ray)
    count = intervals if path.length > 0.0 else 0
    starts[ray] = first = begin_run(batch, ray, count, meets_sky)
    if first == NO_RUN:
        return
    near = 0.0
    for edge in range(1, count + 1):
        share = (to_float(edge) + _chance(batch, ray, edge) - 0.5) / to_float(count) if edge < count else 1.0
        far = distance_at(batch.grid, path, share)
        _put_interval(batch, first + edge - 1, ray, path, near, far)
        near = far
    end_run(batch, ray, first, count, meets_sky, LEFT)


@function
def _weigh(coarse: Batch, first: int, division: Division, weights: Buffer) -> float:
    """Writes the chance of each interval, and returns their sum. The blur is a maximum and then a mean of two."""
    light, summed, end = 1.0, 0.0, first + division.coarse
    for sample in range(first, end):
        passing = light * exp(-coarse.shading.density[sample] * coarse.samples.step[sample])
        weights[sample], light = light - passing, passing
    before = weights[first]
    for sample in range(first, end):
        own, after = weights[sample], weights[min(sample + 1, end - 1)]
        blurred = 0.5 * (max(before, own) + max(own, after)) + _LEAST_BLURRED_WEIGHT
        weights[sample] = weight = blurred if division.blurs else own + _LEAST_WEIGHT
        summed, before = summed + weight, own
    return summed


@kernel
def place_by_weight(ray: int, batch: Batch, division: Division, coarse: Batch, seen: _FirstPass) -> None:
    """The places are stratified, and so come in order, in one walk along the cumulative weights."""
    clear_pixel(batch, ray)
    if coarse.pixels.transmittance[ray] == DROPPED:
        batch.pixels.transmittance[ray] = DROPPED
        return
    path, meets_sky = path_in_grid(batch, batch.grid, ray)
    draws = division.fine - 1 if division.blurs else division.fine
    count = draws + (1 if division.blurs else division.coarse) if path.length > 0.0 else 0
    first = begin_run(batch, ray, count, meets_sky)
    if first == NO_RUN:
        return
    if count:
        start, sample, drawn, near, passed = seen.starts[ray], first, 0, 0.0, 0.0
        stratum = _weigh(coarse, start, division, seen.weights) / to_float(draws)
        wanted = _chance(batch, ray, -1) * stratum
        for interval in range(start, start + division.coarse):
            weight, step = seen.weights[interval], coarse.samples.step[interval]
            low, is_last = (
                coarse.samples.distance[interval] - 0.5 * step - path.start,
                interval + 1 == start + division.coarse,
            )
            while drawn < draws and (is_last or wanted < passed + weight):
                far = max(low + step * min((wanted - passed) / weight, 1.0), near)
                _put_interval(batch, sample, ray, path, near, far)
                sample, drawn, near = sample + 1, drawn + 1, far
                wanted = (to_float(drawn) + _chance(batch, ray, -1 - drawn)) * stratum
            if is_last or not division.blurs:
                far = max(low + step, near)
                _put_interval(batch, sample, ray, path, near, far)
                sample, near = sample + 1, far
            passed += weight
    end_run(batch, ray, first, count, meets_sky, LEFT)


class HierarchicalSampler(PassSampler):
    """`coarse` serves the first pass, and may be the field itself. Training counts that pass `coarse_weight` times."""

    field: Field

    def __init__(
        self, field: Field, coarse: Field, space: Space, device: torch.device, division: Division, coarse_weight: float
    ) -> None:
        super().__init__(field, coarse, space, device, 1 / (division.coarse + division.fine), side=4)
        self.division, self.coarse_weight = division, coarse_weight

    def tracer(self, *, rays: int, samples: int, unpruned: Occupancy | None = None) -> Tracer:
        starts = torch.zeros(rays, dtype=torch.int32, device=self.device)
        seen = _FirstPass(starts, torch.zeros(samples, device=self.device))

        def stratify(tracer: Tracer) -> None:
            place_stratified(tracer.ray_span, tracer.batch, self.division.coarse, starts)

        def draw(tracer: Tracer) -> None:
            place_by_weight(tracer.ray_span, tracer.batch, self.division, first.batch, seen)

        first = self.one_pass(self.coarse, stratify, (rays, samples), unpruned)
        first.loss_weight = self.coarse_weight
        return self.one_pass(self.field, draw, (rays, samples), unpruned, first)

    def occupied(self) -> Tensor:
        """It looks everywhere, so these are the cells in and beside which it finds something."""
        everywhere = outside_smaller_boxes(
            torch.ones(self.boxes.boxes, *[_SURVEY_SIDE] * 3, dtype=torch.bool, device=self.device)
        )
        return outside_smaller_boxes(grown(dense_cells(self.field.density, everywhere, 2, _SURVEY_DENSITY)))

    def tensors(self) -> dict[str, Tensor]:
        if self.coarse is self.field:
            return {}
        return {f"coarse_{name}": tensor for name, tensor in self.coarse.tensors().items()}
