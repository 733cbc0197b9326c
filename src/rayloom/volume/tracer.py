"""Marching, shading and compositing in rounds, on fixed buffers, for training and rendering alike.

Each round gives every live ray one run of samples, which is shaded and composited before the next is placed. So
little is spent behind a surface, and since all counts stay on the device, the whole of it can be one graph.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.counters import new_span
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, function, log, reserve, to_int, vector, zeros_like
from rayloom.geometry.boxes import ENDLESS
from rayloom.geometry.rays import Rays
from rayloom.scene.protocols import Medium, Pixels, Samples, Shading
from rayloom.volume.compositing import SKY_STEP, Blend, absorb
from rayloom.volume.marching import UNLIMITED, Path, clip, count_samples, next_window, put_sample, write_samples
from rayloom.volume.occupancy import Grid, Occupancy
from rayloom.volume.regularisers import MOMENTS, gather_moments

DROPPED = -1.0  # the transmittance of a ray whose samples found no room
SKY_DISTANCE = 1e6
LEFT = -1.0  # where a ray resumes that has left the grid
NO_RUN = -1

_NOTHING = float("nan")
_GPU_PIECE = 8  # samples: one thread takes a piece, and all wait for the longest
_SCOUT_STEPS_ACROSS = (320, 160)  # at most, in one box and in nested ones; scouts are the longest rays


class Runs(NamedTuple):
    """The consecutive samples that a ray gets in one round."""

    place: Buffer  # ray, first sample, end sample
    resume: Buffer  # where on its path the ray goes on


class Pieces(NamedTuple):
    """For the backward pass: parts of runs, with what their ray had gathered before them."""

    used: Buffer
    longest: int
    place: Buffer
    before: Buffer  # colour and transmittance
    moments: Buffer  # of the regularisers


class Batch(NamedTuple):
    grid: Grid
    step: Buffer
    sky: bool
    cutoff: float
    rays: Rays
    jitter: Buffer
    pixels: Pixels
    training: bool
    unpruned: Grid  # what scouts march through
    scout_step: float  # their shortest
    scouts: Buffer
    moments: Buffer
    sky_light: Buffer  # in training, how much of each ray's reached the sky
    runs: Runs
    pieces: Pieces
    samples: Samples
    shading: Shading
    room: int
    samples_used: Buffer  # spans from zero, which grow as rays reserve room
    runs_used: Buffer
    tally: Buffer  # one more, for whatever a sampler counts


@function
def path_in_grid(batch: Batch, grid: Grid, ray: int) -> tuple[Path, bool]:
    """And whether the ray goes on to a sky."""
    span = vector(0.0, ENDLESS) if batch.training else batch.rays.span[ray]
    path = clip(grid.bounds[0], grid.bounds[1], batch.rays.origin[ray], batch.rays.direction[ray], span)
    return path, batch.sky and span.y == ENDLESS


@function
def begin_run(batch: Batch, ray: int, count: int, meets_sky: bool) -> int:
    """The first of `count` new samples, after which the sky's is placed; NO_RUN if there is none, or no room."""
    needed = count + (1 if meets_sky else 0)
    if needed == 0:
        return NO_RUN
    first = reserve(batch.samples_used, needed)
    if first < 0 or first + needed > batch.room:
        batch.pixels.transmittance[ray] = DROPPED
        return NO_RUN
    if meets_sky:
        put_sample(batch.samples, first + count, ray, batch.rays.direction[ray] * SKY_DISTANCE, SKY_DISTANCE, SKY_STEP)
    return first


@function
def end_run(batch: Batch, ray: int, first: int, count: int, meets_sky: bool, resume: float) -> None:
    run = reserve(batch.runs_used, 1)
    batch.runs.place[run], batch.runs.resume[run] = vector(ray, first, first + count + (1 if meets_sky else 0)), resume


@function
def place_run(batch: Batch, ray: int, t: float, quota: int) -> None:
    grid, step = batch.grid, batch.step[0]
    if batch.training and batch.scouts[ray]:
        grid, step = batch.unpruned, max(step, batch.scout_step)
    path, has_sky = path_in_grid(batch, grid, ray)
    window = next_window(grid, path, t, step)
    count = count_samples(grid, path, window, step, quota)
    leaves = count < quota
    first = begin_run(batch, ray, count, has_sky and leaves)
    if first != NO_RUN:
        resume = write_samples(grid, path, window, step, ray, batch.samples, first, first + count)
        end_run(batch, ray, first, count, has_sky and leaves, LEFT if leaves else resume)


@function
def clear_pixel(batch: Batch, ray: int) -> None:
    nothing: Vector = zeros_like(batch.pixels.colour[ray])
    batch.pixels.colour[ray], batch.pixels.transmittance[ray], batch.pixels.distance[ray] = nothing, 1.0, _NOTHING
    if batch.training:
        batch.moments[ray] = batch.sky_light[ray] = 0.0


@kernel
def start_rays(ray: int, batch: Batch, quota: int) -> None:
    clear_pixel(batch, ray)
    place_run(batch, ray, batch.jitter[ray] * batch.step[0], quota)


@kernel
def advance_rays(run: int, batch: Batch, quota: int) -> None:
    """Composites a shaded run, and places the ray's next one if light still passes."""
    place, samples, shading, pixels = batch.runs.place[run], batch.samples, batch.shading, batch.pixels
    ray, depth, pieces = place.x, 0.0, batch.pieces
    blend, moments = Blend(pixels.colour[ray], pixels.transmittance[ray]), batch.moments[ray if batch.training else 0]
    piece_end = place.y
    for sample in range(place.y, place.z):
        if batch.training and sample == piece_end:
            piece, piece_end = reserve(pieces.used, 1), min(sample + pieces.longest, place.z)
            pieces.place[piece], pieces.moments[piece] = vector(ray, sample, piece_end), moments
            pieces.before.colour[piece], pieces.before.transmittance[piece] = blend
        density, step, distance, before = shading.density[sample], samples.step[sample], samples.distance[sample], blend
        blend, depth = absorb(before, density, step, shading.colour[sample]), density * step
        if batch.training:
            moments = gather_moments(moments, before, blend, distance, step)
            if batch.sky and step >= SKY_STEP:
                batch.sky_light[ray] = before.transmittance
        elif before.transmittance > 0.5 >= blend.transmittance and step < SKY_STEP:
            pixels.distance[ray] = distance - 0.5 * step + log(2.0 * before.transmittance) / density
        if blend.transmittance < batch.cutoff:
            # The little that would pass is taken to look like the rest.
            blend = Blend(blend.colour / (1.0 - blend.transmittance), 0.0)
            break
    pixels.colour[ray], pixels.transmittance[ray] = blend
    if batch.training:
        batch.moments[ray] = moments
    if blend.transmittance == 0.0 or quota == 0 or batch.runs.resume[run] == LEFT:
        return
    if quota < UNLIMITED and depth > 0.1:  # inside a surface: ask only for what its density would take to end the ray
        quota = min(quota, to_int(log(blend.transmittance / batch.cutoff) / depth) + 1)
    place_run(batch, ray, batch.runs.resume[run], quota)


@kernel
def clear_counts(_: int, batch: Batch, new_samples: Buffer, new_runs: Buffer) -> None:
    batch.samples_used[1] = batch.runs_used[1] = batch.pieces.used[1] = batch.tally[1] = 0
    new_samples[1] = new_runs[1] = 0


@kernel
def begin_round(_: int, batch: Batch, new_samples: Buffer, new_runs: Buffer) -> None:
    new_samples[0], new_samples[1] = new_samples[1], min(max(batch.samples_used[1], new_samples[1]), batch.room)
    new_runs[0], new_runs[1] = new_runs[1], batch.runs_used[1]


class Tracer:
    """Traces the rays that `ray_span` counts in `batch.rays`, into `batch.pixels`.

    Args:
        step: (1,) the distance between samples in the inner box.
        unpruned: given for training, which keeps what the backward pass needs instead of the distances. Rays that
            are marked as scouts march through it.
        quotas: the most samples that a ray gets in each round; one last round gives it all that it still needs.
        cutoff: rays end when their transmittance falls below this.
        place: starts the rays and places their samples, if the occupancy marcher is not to.
        earlier: a pass over the same rays, which is traced first.
    """

    loss_weight = 1.0

    def __init__(
        self,
        field: Medium,
        occupancy: Occupancy,
        step: Tensor,
        *,
        sky: bool,
        unpruned: Occupancy | None,
        rays: int,
        samples: int,
        quotas: Sequence[int],
        cutoff: float,
        place: Callable[["Tracer"], None] | None = None,
        earlier: "Tracer | None" = None,
    ) -> None:
        device, channels = step.device, field.channels
        training = unpruned is not None
        pieces = samples if training else 1
        before = Shading.zeros(pieces, channels, device)
        whole = torch.tensor([0, ENDLESS], device=device)
        self.batch = Batch(
            grid=occupancy.grid,
            step=step,
            sky=sky,
            cutoff=cutoff,
            rays=Rays._make([*(column.zero_() for column in Rays.empty(rays, device)[:-1]), whole.repeat(rays, 1)]),
            jitter=torch.full((rays,), 0.5, device=device),
            pixels=Pixels.empty(rays, channels, device),
            training=training,
            unpruned=(unpruned or occupancy).grid,
            scout_step=2 / _SCOUT_STEPS_ACROSS[occupancy.boxes > 1],
            scouts=torch.zeros(rays, dtype=torch.uint8, device=device),
            moments=torch.zeros(rays if training else 1, MOMENTS, device=device),
            sky_light=torch.zeros(rays if training else 1, device=device),
            runs=Runs(
                place=torch.zeros(samples, 3, dtype=torch.int32, device=device),
                resume=torch.zeros(samples, device=device),
            ),
            pieces=Pieces(
                used=new_span(device),
                longest=_GPU_PIECE if devices.is_gpu(device) else samples,
                place=torch.zeros(pieces, 3, dtype=torch.int32, device=device),
                before=Blend(before.colour, before.density),
                moments=torch.zeros(pieces, MOMENTS, device=device),
            ),
            samples=Samples.zeros(samples, device),
            shading=Shading.zeros(samples, channels, device),
            room=samples,
            samples_used=new_span(device),
            runs_used=new_span(device),
            tally=new_span(device),
        )
        self.ray_span, self.last_round, self._new_runs = (new_span(device) for _ in range(3))
        if earlier is not None:
            shared, self.ray_span = earlier.batch, earlier.ray_span
            self.batch = self.batch._replace(rays=shared.rays, jitter=shared.jitter, scouts=shared.scouts)
        self.field, self._quotas, self._place, self._earlier = field, (*quotas, UNLIMITED), place, earlier
        self.shader = field.shader(self.batch.rays, self.batch.samples, self.batch.shading)

    @property
    def passes(self) -> Sequence["Tracer"]:
        """The tracers whose pixels training compares with the photographs. The last is this one."""
        return (self,) if self._earlier is None else (self._earlier, self)

    def trace(self) -> None:
        spans = (self.last_round, self._new_runs)
        clear_counts(1, self.batch, *spans)
        if self._earlier is not None:
            self._earlier.trace()
        if self._place is None:
            start_rays(self.ray_span, self.batch, self._quotas[0])
        else:
            self._place(self)
        for quota in (*self._quotas[1:], 0):
            begin_round(1, self.batch, *spans)
            self.shader.shade(self.last_round)
            self.composite(self._new_runs, quota)

    def composite(self, runs: Tensor, quota: int) -> None:
        advance_rays(runs, self.batch, quota)

    def samples_wanted(self) -> int:
        """By the last trace. If that is more than there is room for, some rays were dropped."""
        return max(int(each.batch.samples_used[1]) % 2**32 for each in self.passes)
