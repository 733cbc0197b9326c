"""Teaching one field the opacity and the colour of another, at random points and without any photograph."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayloom.compute import graphs
from rayloom.compute.counters import count_up
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    absolute,
    arange,
    dot,
    exp,
    largest,
    normalised,
    section,
    to_float,
    to_int,
    uniform,
)
from rayloom.geometry.rays import CameraTable, Rays, pixel_ray
from rayloom.scene.protocols import Field, Samples, Shading
from rayloom.training.optimiser import Parameter
from rayloom.training.ray_trainer import TrainableField
from rayloom.training.stages import Job, decayed
from rayloom.volume.compositing import SKY_STEP
from rayloom.volume.marching import put_sample
from rayloom.volume.pruning import position_in_cell
from rayloom.volume.tracer import SKY_DISTANCE
from rayloom.volume.tracer_gradient import SampleGradients

_SKY_SHARE = 0.05
_COLOUR_WEIGHT = 16.0  # makes up for the sigmoid's slope, which the gradient of opacity does without


class _Places(NamedTuple):
    cells: Buffer  # those that are occupied
    cell_count: int
    resolution: int
    cameras: CameraTable
    views: int
    sky_share: float
    length: float  # over which opacity is compared, in the inner box
    seed: Buffer


@kernel
def draw_probes(sample: int, count: int, places: _Places, rays: Rays, samples: Samples) -> None:
    """Each is seen from some camera, since a teacher's colour means nothing in other directions."""
    chance, cameras = uniform(places.seed[0], sample, arange(8)), places.cameras
    view = to_int(chance[3] * to_float(places.views))
    if chance[4] < places.sky_share:
        direction = pixel_ray(cameras, view, section(chance, 0, 2) * cameras.size[view])[0]
        put_sample(samples, sample, sample, direction * SKY_DISTANCE, SKY_DISTANCE, SKY_STEP)
    else:  # in the cells' order, so that neighbours share what they read
        which = to_int((to_float(sample) + chance[5]) / to_float(count) * to_float(places.cell_count))
        cell = places.cells[min(which, places.cell_count - 1)]
        position = position_in_cell(cell, places.resolution, section(chance, 0, 3))
        direction = normalised(position - cameras.position[view])
        put_sample(samples, sample, sample, position, 0.0, places.length * max(largest(absolute(position)), 1.0))
    rays.direction[sample] = direction


@kernel
def compare_probes(
    sample: int, steps: Buffer, wanted: Shading, found: Shading, slopes: Shading, errors: Buffer
) -> None:
    """The log of the density is pulled by the error in opacity, which unlike the squared error's slope never fades."""
    step, density = steps[sample], found.density[sample]
    opacity = 1.0 if step >= SKY_STEP else 1.0 - exp(-wanted.density[sample] * step)
    excess = 0.0 if step >= SKY_STEP else 1.0 - exp(-density * step) - opacity
    tint = found.colour[sample] - wanted.colour[sample]
    slopes.density[sample], slopes.colour[sample] = excess / max(density, 1e-20), _COLOUR_WEIGHT * opacity * tint
    errors[sample] = excess * excess + opacity * dot(tint, tint) / 3.0


class Distiller:
    """Each step takes `batch` points in the `occupied` cells (boxes, x, y, z), and compares opacities over `length`."""

    burst = 8
    figures: Mapping[str, float] = MappingProxyType({})

    def __init__(
        self,
        pupil: TrainableField,
        teacher: Field,
        occupied: Tensor,
        job: Job,
        *,
        batch: int,
        length: float,
        rate: float,
    ) -> None:
        device, cells, cameras = occupied.device, occupied.flatten().nonzero().view(-1), job.photos.cameras
        self.pupil, self.rate, self._stream = pupil, rate, job.stream
        self.recordable, batch = pupil.recordable and teacher.recordable, job.team.share(batch)
        self.parameters: Sequence[Parameter] = pupil.parameters
        self._places = _Places(
            cells=cells,
            cell_count=len(cells),
            resolution=occupied.shape[1],
            cameras=CameraTable.of(cameras, job.space, device),
            views=len(cameras),
            sky_share=_SKY_SHARE * job.space.sky,
            length=length,
            seed=torch.zeros(1, dtype=torch.int32, device=device),
        )
        self._rays = Rays(*(column.zero_() for column in Rays.empty(batch, device)[:-1]))
        self._samples, self._errors = Samples.zeros(batch, device), torch.zeros(batch, device=device)
        self._wanted, self._found = (Shading.zeros(batch, 3, device) for _ in range(2))
        self._teacher = teacher.shader(self._rays, self._samples, self._wanted)
        self._shader: Any = pupil.shader(self._rays, self._samples, self._found)
        self._gradients = SampleGradients.zeros(batch, 3, device)
        self._gradients.span[1:].fill_(batch)
        torch.arange(batch, out=self._gradients.sample)

    def plan(self, progress: float, steps: int) -> float:
        self._places.seed.fill_((self._stream + steps) % 2**30)
        return self.rate * decayed(progress)

    def step(self) -> None:
        count, gradients = len(self._errors), self._gradients
        count_up(1, self._places.seed)
        draw_probes(count, count, self._places, self._rays, self._samples)
        self._teacher.shade(gradients.span)
        self._shader.shade(gradients.span)
        compare_probes(count, self._samples.step, self._wanted, self._found, gradients.shading, self._errors)
        if self.pupil.recordable:
            graphs.each([gradients], self._shader.backward)  # on one thread, so that a run repeats exactly
        else:
            self._shader.backward(gradients)
        self.pupil.collect([(self._shader, gradients)])

    def after_update(self) -> None:
        self.pupil.after_update()

    def review(self) -> float:
        return float(self._errors.mean())

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Its points follow from the step's number."""
