"""Fitting a light field to photographs, and to a teacher's rays from between their cameras."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from rayloom.compute import devices, graphs
from rayloom.compute.counters import count_up
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, arange, to_float, to_int, uniform
from rayloom.fields.light_field import LightField, Lookout
from rayloom.geometry.rays import Rays
from rayloom.scene.protocols import Pixels
from rayloom.training.batches import Source, Targets, draw_pixel
from rayloom.training.corrections import Corrections
from rayloom.training.new_views import NEIGHBOURS, compare_renderings, nearest_cameras, shift_ray
from rayloom.training.optimiser import Parameter, drain
from rayloom.training.pixel_batches import PixelBatch, PixelTrainer, mean_error, remember
from rayloom.training.stages import Job, warmed

_FARTHEST_SHARE = 0.6  # of the way to each of two neighbouring cameras


@kernel
def draw_between(ray: int, source: Source, neighbours: Buffer, seed: Buffer, rays: Rays, targets: Targets) -> None:
    """Where the photographs are still wrong, from a camera that has moved towards two others."""
    draw_pixel(source, ~seed[0], ray, ray, rays, targets, ray)
    view, chance, cameras = targets.place[ray].x, uniform(seed[0] + 1, ~ray, arange(4)), source.cameras.position
    one, other = (
        neighbours[view, to_int(chance.x * to_float(NEIGHBOURS))],
        neighbours[view, to_int(chance.y * to_float(NEIGHBOURS))],
    )
    shift = chance.z * (cameras[one] - cameras[view]) + chance.w * (cameras[other] - cameras[view])
    shift_ray(rays, ray, _FARTHEST_SHARE * shift)


class _Rendered(NamedTuple):
    origin: Buffer
    direction: Buffer
    pixels: Pixels


@kernel
def take_rendered(
    ray: int, first: int, stride: int, step: Buffer, burst: _Rendered, rays: Rays, wanted: Pixels
) -> None:
    row = step[0] * stride + first + ray
    rays.origin[ray], rays.direction[ray] = burst.origin[row], burst.direction[row]
    wanted.colour[ray], wanted.transmittance[ray] = burst.pixels.colour[row], burst.pixels.transmittance[row]


class _Part(PixelBatch):
    """Some of a step's rays, which one CPU thread takes from start to end."""

    def __init__(self, field: LightField, source: Source, first: int, count: int, *, taught: bool) -> None:
        super().__init__(source, first, count)
        self.taught, self.lookout, self.wanted = taught, Lookout(field, count), Pixels.empty(count, 3, field.device)


class LightTrainer(PixelTrainer):
    """Of each step's `rays`, the share `taught` comes from the job's teacher, if it has one."""

    burst = 16

    def __init__(self, field: LightField, job: Job, *, rays: int, taught: float, rate: float) -> None:
        self.field, self.job, self.rate = field, job, rate
        self.recordable, device = field.network.recordable, field.device
        self.parameters: Sequence[Parameter] = [Parameter(field.weights, torch.zeros_like(field.weights))]
        self.source = Source.of(job.photos, job.space)
        if job.corrections is not None:
            Corrections(self.source, exposure=0, poses=0).adopt(job.corrections)
            field.history.corrections = job.corrections
        workers, taught = devices.workers(device) if self.recordable else 1, taught if job.teacher else 0
        rays = job.team.share(rays)
        self._parts = [
            _Part(field, self.source, worker * count, count, taught=is_taught)
            for count, is_taught in (
                (math.ceil(rays * taught / workers), True),
                (math.ceil(rays * (1 - taught) / workers), False),
            )
            for worker in range(workers if count else 0)
        ]
        self._taught_rays = sum(part.count for part in self._parts if part.taught)
        self._seed, self._step = (torch.zeros(1, dtype=torch.int32, device=device) for _ in range(2))
        room = self.burst * self._taught_rays
        self._rays, self._targets, self._seen = (
            Rays.empty(room, device),
            Targets.zeros(room, device),
            Pixels.empty(room, 3, device),
        )
        self._neighbours = nearest_cameras([camera.position for camera in job.photos.cameras]).to(device)

    def plan(self, progress: float, steps: int) -> float:
        """The teacher renders a whole burst's rays, each of which is used once."""
        self._seed.fill_((self.job.stream + steps) % 2**30)
        self._step.zero_()
        if self._taught_rays:
            draw_between(len(self._rays.origin), self.source, self._neighbours, self._seed, self._rays, self._targets)
            for buffer, column in zip(self._seen, self.job.taught_by.trace(self._rays), strict=True):
                buffer.copy_(column)
        return self.rate * warmed(progress)

    def _learn(self, part: _Part) -> None:
        if part.taught:
            burst = _Rendered(self._rays.origin, self._rays.direction, self._seen)
            take_rendered(part.count, part.first, self._taught_rays, self._step, burst, part.rays, part.wanted)
            part.lookout.look(part.rays, part.pixels)
            compare_renderings(part.count, 0, part.wanted, part.pixels, part.d_pixels, part.targets)
        else:
            part.draw(self._seed)
            part.lookout.look(part.rays, part.pixels)
            part.compare()
        part.lookout.backward(part.d_pixels)

    def step(self) -> None:
        if self.recordable:
            graphs.each(self._parts, self._learn)
        else:
            for part in self._parts:
                self._learn(part)
        remember([part for part in self._parts if not part.taught])
        for part in self._parts:
            drain(part.lookout.d_weights, self.parameters[0].gradient)
        for counter in (self._seed, self._step):
            count_up(1, counter)

    def after_update(self) -> None:
        self.field.network.load()

    def review(self) -> float:
        return mean_error([part for part in self._parts if not part.taught])
