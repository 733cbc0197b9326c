"""Trains a field through the occupancy marcher, on fixed buffers and with no autograd."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rayloom.compute import devices, graphs
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Field
from rayloom.training.batches import LOSS_SCALE, Source, remember_errors
from rayloom.training.bounds import pixels_across
from rayloom.training.corrections import Corrections
from rayloom.training.optimiser import Parameter
from rayloom.training.shards import Shard
from rayloom.training.stages import Job
from rayloom.training.volume_settings import VolumeSettings
from rayloom.volume.marcher import Marcher
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.pruning import Pruner
from rayloom.volume.regularisers import typical_distance
from rayloom.volume.tracer_gradient import SampleGradients, Shaping
from rayloom.volume.volume_scene import VolumeScene

_SMALLEST_SHARD, _SMALLEST_ROOM = 2**11, 2**14  # samples
_KEPT_SHARE = 0.4  # of the samples, for the backward pass
_FAINT_DENSITY, _NOTICEABLE_WEIGHT = 0.025, 0.05
_USUAL_ERRORS = 2.5
# In radii of the inner box. Damping pushes a plain floor away, and would then follow it without end.
_FARTHEST_SUBJECT, _FARTHEST_SUBJECT_AHEAD = 1.7, 4.0
_SURVEYED_RAYS, _NEAR_UPDATE = 1024, 0.1
_SCOUT_ERROR = 3  # times the root mean square
_FIRST_BATCH_SHARE = 0.25
_WARM_UP_STEPS, _DECAY_SHARE, _LAST_RATE_SHARE = 64, 0.5, 0.01
_DISTORTION_WARM_UP_STEPS, _DISTORTION_WARM_UP_SHARE = 256, 0.15  # sooner, it could close the fog into a wall
_FIRST_PRUNING, _FIRST_REFINEMENT, _LONGEST_PRUNING_INTERVAL = 64, 256, 1024  # steps
_DENSITY_DECAY, _EXPLORED_SHARE = 0.7, 0.02


class TrainableField(Field, Protocol):
    """A field whose shaders also have `backward(SampleGradients)`, which may run on several threads at once."""

    @property
    def parameters(self) -> Sequence[Parameter]: ...

    def collect(self, parts: Sequence[tuple[Any, SampleGradients]]) -> None:
        """Adds what each shader's `backward` found to the parameters' gradients."""

    def after_update(self) -> None: ...


class VolumeTrainer:
    """Starts with long steps, small batches and wide cells, which find the shape sooner, and refines all three."""

    burst = 16

    def __init__(self, scene: VolumeScene[Any, Marcher], settings: VolumeSettings, job: Job) -> None:
        field: TrainableField = scene.field
        marcher = scene.sampler
        self.field, self.marcher, self.settings, self.seed = field, marcher, settings, job.seed
        self.recordable, device = field.recordable, job.photos.device
        self._decay = torch.zeros(1, device=device) if settings.decay else None
        self.parameters: Sequence[Parameter] = [parameter._replace(decay=self._decay) for parameter in field.parameters]
        self.source = Source.of(job.photos, job.space)
        possible = job.bounds.possible_cells(job.space, settings.grid)
        self.pruner = Pruner(marcher.occupancy, possible, halvings=1 if settings.grid < 256 else 2)
        if not job.resuming:
            marcher.occupancy.assign(self.pruner.possible)
        unpruned = Occupancy(settings.grid, job.space.boxes, device)
        unpruned.assign(possible)
        self.corrections = Corrections(self.source, exposure=settings.exposure, poses=settings.poses)
        scene.history.corrections = self.corrections.found
        self._pixels_across = pixels_across(job.space, job.photos.cameras)
        shards = 1
        if field.recordable and devices.workers(device) > 1:  # two each, so that no thread waits long for another
            shards = max(1, min(2 * devices.workers(device), settings.batch // _SMALLEST_SHARD))
        self.shards = [
            Shard(
                marcher,
                unpruned,
                max(2 * settings.batch // shards, _SMALLEST_ROOM),
                self.corrections.new_evidence(),
            )
            for _ in range(shards)
        ]
        self.shaping = Shaping(
            torch.full((1,), 0.1, device=device),
            _FAINT_DENSITY,
            _NOTICEABLE_WEIGHT,
            self.pruner.hits,
            torch.full((1,), settings.damping, device=device),
        )
        self._first_across = min(48 if job.space.boxes == 1 else 24, settings.steps_across)
        self.steps_across: float = self._first_across
        self.samples_per_ray, self.next_pruning, self._rays = 64.0, _FIRST_PRUNING, 0
        self._pace, self._steps = 1.0, 0
        self._farthest = _FARTHEST_SUBJECT_AHEAD if job.space.kind == "forward-facing" else _FARTHEST_SUBJECT
        self._generator = torch.Generator(device)
        # A rehearsal, so that pruning's kernels are compiled and loaded before the clock starts.
        rehearsal = Pruner(Occupancy(8, 2, device), possible.new_ones(2, 8, 8, 8), halvings=1)
        rehearsal.occupancy.assign(rehearsal.possible)
        self._prune(rehearsal, refine=True)

    def plan(self, progress: float, steps: int) -> float:
        settings = self.settings
        self._shorten_steps(progress)
        if steps >= self.next_pruning:
            self._generator.manual_seed(self.seed * 2**30 + steps)
            self._prune(self.pruner, steps >= _FIRST_REFINEMENT)
            self.next_pruning = steps + min(steps // 4, _LONGEST_PRUNING_INTERVAL)
        pace = min(1, _LAST_RATE_SHARE + (1 - progress) / _DECAY_SHARE)
        self._pace, self._steps = pace, steps
        samples = settings.batch * (_FIRST_BATCH_SHARE + (1 - _FIRST_BATCH_SHARE) * progress) / len(self.shards)
        self._rays = min(math.ceil(samples / max(self.samples_per_ray, 2)), len(self.shards[0].targets.tile))
        if self._decay is not None:  # a prior, of which each ray carries its share
            self._decay.fill_(settings.decay * LOSS_SCALE * self._rays * len(self.shards) / len(self.source.pixels))
        self.corrections.watch(self._rays, self.burst, self._pixels_across / self.steps_across, progress)
        for index, shard in enumerate(self.shards):
            shard.tracer.ray_span[1:].fill_(self._rays)
            shard.seed.fill_((self.seed * 0x2545F491 + steps * len(self.shards) + index) % 2**31)
        distortion = (
            settings.distortion
            * min(1, steps / _DISTORTION_WARM_UP_STEPS, progress / _DISTORTION_WARM_UP_SHARE)
            * (1 - progress / 2)
        )
        self.source.regularisers[0, 0].fill_(distortion)
        self.source.regularisers[0, 1].fill_(settings.depth)
        return settings.rate * min((steps + self.burst) / _WARM_UP_STEPS, pace)

    def _shorten_steps(self, progress: float) -> None:
        """While the scene is still fog, shorter steps would only take rays out of the batch, so they lag."""
        first, last = self._first_across, self.settings.steps_across
        if self.samples_per_ray < max(12, last / 16) * (1 + progress):
            self.steps_across = min(first * (last / first) ** math.sqrt(progress), 1.2 * self.steps_across)
        self.steps_across = max(self.steps_across, first * (last / first) ** progress / 2)
        self.marcher.step.fill_(2 / self.steps_across)

    def _prune(self, pruner: Pruner, refine: bool) -> None:
        threshold = self.settings.threshold * self.steps_across / 2
        pruner.update(
            self.field.density,
            threshold=threshold,
            decay=_DENSITY_DECAY,
            explore=_EXPLORED_SHARE,
            generator=self._generator,
        )
        if refine:
            pruner.refine()

    def step(self) -> None:
        def run(shard: Shard) -> None:
            shard.run(self.source, self.shaping, len(self.shards))

        def remember(shards: list[Shard]) -> None:
            for shard in shards:
                remember_errors(shard.tracer.ray_span, self.source, shard.targets)

        if self.recordable:
            graphs.each(self.shards, run)
        else:
            run(self.shards[0])
        graphs.each([self.shards], remember)  # afterwards and on one thread, so that a run repeats exactly
        self.field.collect([(shard.tracer.shader, shard.gradients) for shard in self.shards])

    def after_update(self) -> None:
        self.field.after_update()

    def review(self) -> float:
        wanted, kept, weight, error = torch.stack([shard.figures(self._rays) for shard in self.shards]).sum(0).tolist()
        self.samples_per_ray = max(wanted / (self._rays * len(self.shards)), self.samples_per_ray / 2)
        self.shaping.worth.mul_(min(max(kept / max(wanted, 1) / _KEPT_SHARE, 0.5), 2)).clamp_(1e-4, 1e2)
        error /= max(weight, 1e-9)
        self.source.scout_error.fill_(_SCOUT_ERROR * math.sqrt(error))
        self.corrections.update(self._steps, self._pace)
        self._survey(self.shards[0], min(self._rays, _SURVEYED_RAYS))
        return error

    def _survey(self, shard: Shard, rays: int) -> None:
        """Scales the tolerance for passers-by, and the damping, to what some of the last rays met."""
        errors = shard.targets.error[:rays].cpu().numpy()
        if self.settings.tolerance and len(errors := errors[errors >= 0]):
            self.source.suspicion.tolerance.fill_(
                max(self.settings.tolerance, _USUAL_ERRORS * float(np.median(errors)))
            )
        if self.settings.damping:
            near = self.settings.damping * min(typical_distance(shard.tracer.batch.moments[:rays]), self._farthest)
            self.shaping.near.mul_(1 - _NEAR_UPDATE).add_(_NEAR_UPDATE * near)

    def _buffers(self) -> dict[str, Tensor]:
        source = self.source
        return {
            "errors": source.errors,
            "scout": source.scout_error,
            "worth": self.shaping.worth,
            "near": self.shaping.near,
            **source.suspicion._asdict(),
            "hits": self.pruner.hits,
        }

    def state(self) -> dict[str, Tensor]:
        numbers = torch.tensor([self.samples_per_ray, self.steps_across, self.next_pruning], dtype=torch.float64)
        return self._buffers() | self.corrections.state() | {"density": self.pruner.density, "numbers": numbers}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, buffer in self._buffers().items():
            buffer.copy_(expect(state, name, *buffer.shape))
        self.corrections.restore(state)
        density = expect(state, "density", *self.marcher.occupancy.clearance.shape)
        self.pruner.density = density.to(self.marcher.step.device)
        self.samples_per_ray, self.steps_across, self.next_pruning = expect(state, "numbers", 3).tolist()
