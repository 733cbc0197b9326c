"""Trains the fields behind any tracing sampler, on fixed buffers and with no autograd."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rayloom.compute import devices, graphs
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Field
from rayloom.training.batches import Source, remember_errors
from rayloom.training.bounds import pixels_across
from rayloom.training.corrections import Corrections
from rayloom.training.optimiser import Parameter
from rayloom.training.shards import Shard
from rayloom.training.stages import Job, decayed
from rayloom.training.volume_settings import RaySettings
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.regularisers import typical_distance
from rayloom.volume.sampling import TracingSampler
from rayloom.volume.tracer_gradient import SampleGradients, Shaping
from rayloom.volume.volume_scene import TracedScene

_SMALLEST_SHARD, _SMALLEST_ROOM = 2**11, 2**14  # samples
_FAINT_DENSITY, _NOTICEABLE_WEIGHT, _NO_WEIGHT = 0.025, 0.05, 2.0
_USUAL_ERRORS = 2.5
# In radii of the inner box. Damping pushes a plain floor away, and would then follow it without end.
_FARTHEST_SUBJECT, _FARTHEST_SUBJECT_AHEAD = 1.7, 4.0
_SURVEYED_RAYS, _NEAR_UPDATE = 1024, 0.1
_SCOUT_ERROR = 3  # times the root mean square
_FIRST_BATCH_SHARE, _MEASURING_RAYS = 0.25, 256
_WARM_UP_STEPS = 64
_DISTORTION_WARM_UP_STEPS, _DISTORTION_WARM_UP_SHARE = 256, 0.15  # sooner, it could close the fog into a wall


class TrainableField(Field, Protocol):
    """A field whose shaders also have `backward(SampleGradients)`, which may run on several threads at once."""

    @property
    def parameters(self) -> Sequence[Parameter]: ...

    def collect(self, parts: Sequence[tuple[Any, SampleGradients]]) -> None:
        """Adds what each shader's `backward` found to the parameters' gradients."""

    def after_update(self) -> None: ...


class RayTrainer:
    """Sets the rate and the number of rays, and corrects the photographs. Subclasses tend their sampler.

    Args:
        unpruned: what scouts march through.
        hits: a byte for each cell of the sampler's grid, which is set where a sample stops light.
    """

    burst, fewest_shards = 16, 1
    schedule: Callable[[float], float] = staticmethod(decayed)
    kept_share = 0.4  # of the samples, for the backward pass
    rays_per_view = 4  # neighbours in a batch share a photograph, whose errors are then in the cache

    def __init__(
        self,
        scene: TracedScene[Any, Any],
        settings: RaySettings,
        job: Job,
        unpruned: Occupancy,
        hits: Tensor | None = None,
    ) -> None:
        sampler: TracingSampler = scene.sampler
        self.sampler, self.seed, self.recordable, device = sampler, job.seed, sampler.recordable, sampler.device
        self.team, self._stream = job.team, job.stream
        self._settings, self.source = settings, Source.of(job.photos, job.space)
        self.corrections = Corrections(self.source, exposure=settings.exposure, poses=settings.poses, team=job.team)
        if job.corrections is not None:
            self.corrections.adopt(job.corrections)
        scene.history.corrections = self.corrections.found
        shards, self._batch = self.fewest_shards, job.team.share(settings.batch)
        if self.recordable and devices.workers(device) > 1:  # two each, so that no thread waits long for another
            shards = max(shards, min(2 * devices.workers(device), self._batch // _SMALLEST_SHARD))
        room = max(2 * self._batch // shards, _SMALLEST_ROOM)
        self.shards = [Shard(sampler, unpruned, room, self.corrections.new_evidence()) for _ in range(shards)]
        self.fields: list[Any] = list(dict.fromkeys(tracer.field for tracer in self.shards[0].tracer.passes))
        self.parameters: Sequence[Parameter] = [each for field in self.fields for each in field.parameters]
        self.shaping = Shaping(
            worth=torch.full((1,), 0.1, device=device),
            faint=_FAINT_DENSITY,
            noticeable=_NO_WEIGHT if hits is None else _NOTICEABLE_WEIGHT,
            hits=torch.zeros(1, dtype=torch.uint8, device=device) if hits is None else hits,
            near=torch.full((1,), settings.damping, device=device),
        )
        self.samples_per_ray, self.rays, self.counts = 64.0, 0, [0.0]
        self.all_rays = 0.0  # of a step, in all shards of all processes
        self._pace, self._steps, self._pixels_across = 1.0, 0, pixels_across(job.space, job.photos.cameras)
        self._farthest = _FARTHEST_SUBJECT_AHEAD if job.space.kind == "forward-facing" else _FARTHEST_SUBJECT

    @property
    def figures(self) -> dict[str, float]:
        names = ("samples",) if len(self.counts) == 1 else ("coarse samples", "fine samples")
        return dict(zip(names, self.counts, strict=True))

    def plan(self, progress: float, steps: int) -> float:
        settings, shards = self._settings, len(self.shards)
        self._pace, self._steps = self.schedule(progress), steps
        samples = self._batch * (_FIRST_BATCH_SHARE + (1 - _FIRST_BATCH_SHARE) * progress) / shards
        if steps == 0:  # its error is what training must beat, which a few rays would measure badly
            samples = max(samples, min(_MEASURING_RAYS / shards * self.samples_per_ray, _SMALLEST_ROOM / 2))
        most = min(-(-self.team.share(settings.most_rays) // shards), len(self.shards[0].targets.tile))
        self.rays = min(math.ceil(samples / max(self.samples_per_ray, 2)), most)
        (self.all_rays,) = self.team.numbers(self.rays * shards)
        self.corrections.watch(self.rays, self.burst, self._pixels_across * self.sampler.spacing / 2, progress)
        for index, shard in enumerate(self.shards):
            shard.tracer.ray_span[1:].fill_(self.rays)
            shard.seed.fill_((self._stream + steps * shards + index) % 2**31)
        warmth = min(1, steps / _DISTORTION_WARM_UP_STEPS, progress / _DISTORTION_WARM_UP_SHARE)
        self.source.regularisers[0, 0].fill_(settings.distortion * warmth * (1 - progress / 2))
        self.source.regularisers[0, 1].fill_(settings.depth)
        return settings.rate * min((steps + (self.burst if steps else 1)) / _WARM_UP_STEPS, self._pace)

    def after_drawing(self, shard: Shard) -> None:
        """Within a step, before a shard's rays are traced. It may only launch kernels."""

    def remember(self, shard: Shard) -> None:
        """Within a step, after all shards have run, and on one thread so that a run repeats exactly."""
        remember_errors(shard.tracer.ray_span, self.source, shard.targets)

    def step(self) -> None:
        def run(shard: Shard) -> None:
            shard.draw(self.source, self.rays_per_view, len(self.shards))
            self.after_drawing(shard)
            shard.learn(self.source, self.shaping)

        def remember(shards: list[Shard]) -> None:
            for shard in shards:
                self.remember(shard)

        if self.recordable:
            graphs.each(self.shards, run)
        else:
            for shard in self.shards:
                run(shard)
        graphs.each([self.shards], remember)
        self.collect()

    def collect(self) -> None:
        passes = [each for shard in self.shards for each in shard.passes]
        for field in self.fields:
            field.collect([(tracer.shader, gradients) for tracer, _, gradients in passes if tracer.field is field])

    def after_update(self) -> None:
        for field in self.fields:
            field.after_update()

    def review(self) -> float:
        sums = torch.stack([shard.figures(self.rays) for shard in self.shards]).sum(0)
        weight, error, *counts = self.team.combine(sums).tolist()
        self.team.combine(self.shaping.hits, "max")
        wanted, kept = counts[::2], sum(counts[1::2])
        self.counts = [count / self.all_rays for count in wanted]
        self.samples_per_ray = max(sum(self.counts), self.samples_per_ray / 2)
        self.shaping.worth.mul_(min(max(kept / max(sum(wanted), 1) / self.kept_share, 0.5), 2)).clamp_(1e-4, 1e2)
        error /= max(weight, 1e-9)
        self.source.scout_error.fill_(_SCOUT_ERROR * math.sqrt(error))
        self.corrections.update(self._steps, self._pace)
        self._survey(self.shards[0], min(self.rays, _SURVEYED_RAYS))
        return error

    def _survey(self, shard: Shard, rays: int) -> None:
        """Scales the tolerance for passers-by, and the damping, to what some of the last rays met."""
        settings, errors = self._settings, shard.targets.error[:rays].cpu().numpy()
        if settings.tolerance and len(errors := errors[errors >= 0]):
            self.source.suspicion.tolerance.fill_(max(settings.tolerance, _USUAL_ERRORS * float(np.median(errors))))
        if settings.damping:
            near = settings.damping * min(typical_distance(shard.tracer.batch.moments[:rays]), self._farthest)
            self.shaping.near.mul_(1 - _NEAR_UPDATE).add_(_NEAR_UPDATE * near)

    def _buffers(self) -> dict[str, Tensor]:
        source, shaping = self.source, self.shaping
        buffers = {"errors": source.errors, "scout": source.scout_error, "worth": shaping.worth, "near": shaping.near}
        return buffers | source.suspicion._asdict()

    def state(self) -> dict[str, Tensor]:
        samples = torch.tensor([self.samples_per_ray], dtype=torch.float64)
        return self._buffers() | self.corrections.state() | {"samples": samples, "hits": self.shaping.hits}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.shaping.hits.copy_(expect(state, "hits", *self.shaping.hits.shape))
        self.take_over(state)

    def take_over(self, state: Mapping[str, Tensor]) -> None:
        """What an earlier stage learned about the photographs."""
        for name, buffer in self._buffers().items():
            buffer.copy_(expect(state, name, *buffer.shape))
        self.corrections.restore(state)
        self.samples_per_ray = float(expect(state, "samples", 1))
