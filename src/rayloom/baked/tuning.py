"""Fine-tuning a baked volume through its own renderer, as stages of the training loop."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayloom.baked.lessons import Lessons, Part
from rayloom.baked.volume import BakedVolume
from rayloom.baked.walking import Form, Leg, Table, look, path_of, through_boxes, unseen
from rayloom.compute import devices, graphs
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Vector, function, vector
from rayloom.geometry.boxes import ENDLESS
from rayloom.geometry.rays import Rays
from rayloom.scene.protocols import Pixels
from rayloom.training.batches import Targets
from rayloom.training.optimiser import Parameter, no_marks
from rayloom.training.stages import Stage
from rayloom.volume.compositing import Blend, absorb, absorb_backward
from rayloom.volume.tracer import DROPPED

_PART_RAYS, _GPU_RAYS = 2**12, 2**16
_LAST_RATE_SHARE = 0.1
_NETWORK_ALONE = 0.05  # of the budget


class _Pull(NamedTuple):
    basis: Vector
    final: Blend
    d_final: Blend
    table: Table


@kernel
def gather_channels(ray: int, form: Form, rays: Rays, channels: Pixels) -> None:
    """The distance is that of the first sample, where the walk back can begin."""
    seen = look(form, rays.origin[ray], rays.direction[ray], vector(0.0, ENDLESS), 0.0, 1.0)
    channels.colour[ray], channels.transmittance[ray], channels.distance[ray] = seen


@function
def _pull(form: Form, pull: _Pull, seen: Pixels, place: Any, leg: Leg, t: float, length: float) -> Pixels:
    density, channels = form.fetch(form, place, pull.basis)
    before = Blend(seen.colour, seen.transmittance)
    after = absorb(before, density, length, channels)
    d_density, d_channels = absorb_backward(before, after, pull.final, pull.d_final, length, channels)
    form.push(form, place, pull.basis, density, channels, d_density, d_channels, pull.table)
    return Pixels(after.colour, after.transmittance, seen.distance)


@kernel
def spread_gradient(ray: int, form: Form, rays: Rays, channels: Pixels, d_channels: Blend, table: Table) -> None:
    """Walks the ray again, which costs less than keeping its samples. CPU threads may rarely lose each other's sums."""
    final, direction = Blend(channels.colour[ray], channels.transmittance[ray]), rays.direction[ray]
    if final.transmittance != DROPPED and channels.distance[ray] >= 0.0:
        d_final = Blend(d_channels.colour[ray], d_channels.transmittance[ray])
        path = path_of(form, rays.origin[ray], direction, vector(0.0, ENDLESS))
        through_boxes(
            form,
            path,
            channels.distance[ray],
            _pull,
            _Pull(form.basis(form, direction), final, d_final, table),
            unseen(form),
        )


def batch_rays(device: torch.device) -> int:
    return _GPU_RAYS if devices.is_gpu(device) else 2 * _PART_RAYS * devices.workers(device)


class Tuner:
    """Changes `rows`, floats that stand for the volume's bytes, and the volume's other parameters.

    If the rows are `frozen`, they are rounded and only the others learn.
    """

    burst = 1
    figures: Mapping[str, float] = MappingProxyType({})

    def __init__(self, volume: BakedVolume, rows: Tensor, lessons: Lessons, *, frozen: bool) -> None:
        self.volume, self.lessons, device = volume, lessons, rows.device
        self.recordable = volume.finisher_is_recordable
        self.parameters: Sequence[Parameter] = volume.parameters
        self.form, self.table = volume.form_over(rows.round_() if frozen else rows), None
        if not frozen:
            touched = no_marks(rows)
            self.table = Table(
                devices.large_zeros(*rows.shape, dtype=devices.gradient_float(device), device=device), touched
            )
            self.parameters = [
                *volume.parameters,
                Parameter(rows, self.table.gradient, volume.rates, touched=touched, limits=(0.0, 255.0)),
            ]
        count = batch_rays(device)
        size = count if devices.is_gpu(device) or not self.recordable else _PART_RAYS
        self.rays, self.targets = Rays.empty(count, device), Targets.zeros(count, device)
        self.parts = [self._part(first, size) for first in range(0, count, size)]
        self._seed = torch.zeros(1, dtype=torch.int32, device=device)
        lessons.prepare(self.rays, self.targets, self._seed)

    def _part(self, first: int, size: int) -> Part:
        rays = Rays(*(column[first : first + size] for column in self.rays[:-1]))
        targets = Targets._make(column[first : first + size] for column in self.targets)
        return Part(first, rays, targets, self.volume.finisher(rays))

    def plan(self, progress: float, steps: int) -> float:
        self._seed.fill_(steps)
        self.lessons.prepare(self.rays, self.targets, self._seed)
        return (_LAST_RATE_SHARE + (1 - _LAST_RATE_SHARE) * (1 - progress)) * (1 if self.table else _LAST_RATE_SHARE)

    def _run(self, part: Part) -> None:
        count, finisher = len(part.rays.origin), part.finisher
        self.lessons.draw(part, self._seed)
        gather_channels(count, self.form, part.rays, finisher.channels)
        finisher.forward()
        self.lessons.compare(part)
        finisher.backward()
        if self.table:
            spread_gradient(count, self.form, part.rays, finisher.channels, finisher.d_channels, self.table)
        self.lessons.remember(part)

    def step(self) -> None:
        if self.recordable:
            graphs.each(self.parts, self._run)
        else:
            self._run(self.parts[0])
        for part in self.parts:
            part.finisher.collect()

    def after_update(self) -> None:
        self.volume.after_update()

    def review(self) -> float:
        weight, error = self.targets.tally.sum(0).tolist()
        return error / max(weight, 1e-9)

    def state(self) -> dict[str, Tensor]:
        """Baking is short, and keeps no checkpoint."""
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """There is no state."""


def stages(volume: BakedVolume, rows: Tensor, lessons: Lessons) -> list[Stage]:
    """A form with a network ends as SNeRG does: that alone is tuned, on the rounded bytes."""
    everything = Stage(1 - _NETWORK_ALONE, lambda: Tuner(volume, rows, lessons, frozen=False), refines=True)
    network = Stage(_NETWORK_ALONE, lambda: Tuner(volume, rows, lessons, frozen=True), refines=True)
    return [everything, network] if volume.parameters else [everything]
