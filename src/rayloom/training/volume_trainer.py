"""Trains a field through the occupancy marcher, as Instant-NGP does."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Field
from rayloom.scene.scene import History
from rayloom.training.batches import LOSS_SCALE
from rayloom.training.ray_trainer import RayTrainer
from rayloom.training.stages import Job
from rayloom.training.volume_settings import VolumeSettings
from rayloom.volume.marcher import Marcher
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.pruning import Pruner
from rayloom.volume.volume_scene import VolumeScene

_FIRST_PRUNING, _FIRST_REFINEMENT, _LONGEST_PRUNING_INTERVAL = 64, 256, 1024  # steps
_DENSITY_DECAY, _EXPLORED_SHARE = 0.7, 0.02
_MOST_HALVINGS = 2


def marched_scene(
    field: Field, space: Space, history: History, device: torch.device, stored: Mapping[str, Tensor] | None = None
) -> VolumeScene[Any, Marcher]:
    """With the settings `grid` and `steps_across`, and any `stored` occupancy; ValueError if that does not fit."""
    side, step = history.settings["grid"], 2 / history.settings["steps_across"]
    if stored is not None and side > stored["occupancy"].shape[1] << _MOST_HALVINGS:  # before it is allocated
        raise ValueError("its occupancy grid is too coarse for its settings")
    marcher = Marcher(field, space, device, resolution=side, step=step)
    if stored is not None:
        marcher.restore(stored)
    return VolumeScene(field, marcher, space, history, device)


class VolumeTrainer(RayTrainer):
    """Starts with long steps and wide cells, which find the shape sooner, and refines both."""

    def __init__(self, scene: VolumeScene[Any, Marcher], settings: VolumeSettings, job: Job) -> None:
        self.marcher, self.settings, device = scene.sampler, settings, job.photos.device
        possible = job.bounds.possible_cells(job.space, settings.grid)
        self.pruner = Pruner(self.marcher.occupancy, possible, halvings=1 if settings.grid < 256 else _MOST_HALVINGS)
        if not job.resuming:
            self.marcher.occupancy.assign(self.pruner.possible)
        unpruned = Occupancy(settings.grid, job.space.boxes, device)
        unpruned.assign(possible)
        super().__init__(scene, settings, job, unpruned, self.pruner.hits)
        self._pixel_count = job.photos.pixel_count
        self._decay = torch.zeros(1, device=device) if settings.decay else None
        self.parameters = [parameter._replace(decay=self._decay) for parameter in self.parameters]
        self._first_across = min(48 if job.space.boxes == 1 else 24, settings.steps_across)
        self.steps_across: float = self._first_across
        self.next_pruning, self._generator = _FIRST_PRUNING, torch.Generator(device)
        # A rehearsal, so that pruning's kernels are compiled and loaded before the clock starts.
        rehearsal = Pruner(Occupancy(8, 2, device), possible.new_ones(2, 8, 8, 8), halvings=1)
        rehearsal.occupancy.assign(rehearsal.possible)
        self._prune(rehearsal, refine=True)

    def plan(self, progress: float, steps: int) -> float:
        self._shorten_steps(progress)
        if steps >= self.next_pruning:
            self._generator.manual_seed(self.seed * 2**30 + steps)
            self._prune(self.pruner, steps >= _FIRST_REFINEMENT)
            self.next_pruning = steps + min(steps // 4, _LONGEST_PRUNING_INTERVAL)
        rate = super().plan(progress, steps)
        if self._decay is not None:  # a prior, of which each ray carries its share
            self._decay.fill_(self.settings.decay * LOSS_SCALE * self.all_rays / self._pixel_count)
        return rate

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
            self.marcher.field.density,
            threshold=threshold,
            decay=_DENSITY_DECAY,
            explore=_EXPLORED_SHARE,
            generator=self._generator,
        )
        if refine:
            pruner.refine()

    def state(self) -> dict[str, Tensor]:
        numbers = torch.tensor([self.steps_across, self.next_pruning], dtype=torch.float64)
        return super().state() | {"density": self.pruner.density, "numbers": numbers}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self.pruner.density = expect(state, "density", *self.marcher.occupancy.clearance.shape).to(self.marcher.device)
        self.steps_across, self.next_pruning = expect(state, "numbers", 2).tolist()
