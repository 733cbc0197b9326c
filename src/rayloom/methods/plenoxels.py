"""Plenoxels (Fridovich-Keil, Yu, Tancik, Chen, Recht and Kanazawa, 2022): sparse voxels, and no network at all.

A corner's row holds 27 coefficients of its colour, a spare, its density, and three more spares.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rayloom.compute import devices, graphs
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, absolute, clamp, function, largest, select, vector
from rayloom.encodings.sparse_voxels import (
    Corners,
    Gradients,
    SparseVoxels,
    Spots,
    find_spots,
    interpolated,
    spot_of,
    values_at,
)
from rayloom.encodings.variation import add_variation_gradient
from rayloom.fields.voxel_table import VoxelTable
from rayloom.geometry.harmonics import COLOUR_COEFFICIENTS, harmonic_sum, harmonic_sum_backward
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Samples, Shading
from rayloom.scene.scene import History
from rayloom.training.batches import LOSS_SCALE
from rayloom.training.bounds import pixels_across
from rayloom.training.optimiser import Parameter
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage
from rayloom.training.volume_settings import batch_for, remedies
from rayloom.training.voxel_trainer import VoxelScene, VoxelSettings, VoxelTrainer, voxel_scene, voxel_stages
from rayloom.volume.occupancy import grown
from rayloom.volume.tracer_gradient import SampleGradients

WIDTH, DENSITY = 32, 28
DENSITY_UNIT = 64.0  # so that the gradients of all columns are of one size

_FIRST_DENSITY, _LEAST_SLOPE = 0.1, 8.0
_AMPLE_VIEWS = 60
_VARIED_SHARE = 0.01  # of the corners, in each step
_HARMONIC_RATE = 0.15  # beside the constant one's


@dataclass(frozen=True)
class Settings(VoxelSettings):
    density_rate: float = setting(2.0, 1e-3, 1e3, "the density's learning rate, beside the colour's")
    density_variation: float = setting(1e-5, 0, 1, "the weight of the density's total variation")
    colour_variation: float = setting(1e-3, 0, 1, "the weight of the colour's")
    late_variation: float = setting(1.0, 0, 1, "the share of both that is kept after the last subdivision")


@function
def _unit(position: Vector) -> float:
    return DENSITY_UNIT / max(largest(absolute(position)), 1.0)


@kernel
def find_density(point: int, corners: Corners, table: Buffer, positions: Buffer, density: Buffer) -> None:
    values = interpolated(corners, table, spot_of(corners, positions[point]))
    density[point] = max(values[DENSITY], 0.0) * _unit(positions[point])


@kernel
def shade_from_voxels(
    sample: int,
    corners: Corners,
    table: Buffer,
    spots: Spots,
    room: int,
    rays: Rays,
    samples: Samples,
    shading: Shading,
) -> None:
    values = values_at(corners, table, spots, sample, room)
    shading.density[sample] = max(values[DENSITY], 0.0) * _unit(samples.position[sample])
    shading.colour[sample] = clamp(harmonic_sum(values, rays.direction[samples.ray[sample]]) + 0.5, 0.0, 1.0)


@kernel
def differentiate_voxels(
    row: int, gradients: SampleGradients, rays: Rays, samples: Samples, shading: Shading, d_values: Buffer
) -> None:
    """A clipped colour still gets a gradient that would bring it back."""
    sample, d_density, d_colour = gradients.sample[row], gradients.shading.density[row], gradients.shading.colour[row]
    colour, direction = shading.colour[sample], rays.direction[samples.ray[sample]]
    d_colour = select(((colour == 0.0) & (d_colour > 0.0)) | ((colour == 1.0) & (d_colour < 0.0)), 0.0, d_colour)
    d_density = d_density * _unit(samples.position[sample]) if shading.density[sample] > 0.0 else 0.0
    d_values[row] = vector(harmonic_sum_backward(d_colour, direction), 0.0, d_density, 0.0, 0.0, 0.0)


class PlenoxelField:
    channels, recordable = 3, True

    def __init__(self, table: VoxelTable) -> None:
        self.table = table

    def subdivided(self, kept: Tensor) -> Self:
        return type(self)(self.table.subdivided(kept))

    def density(self, positions: Tensor) -> Tensor:
        density = positions.new_empty(len(positions))
        find_density(len(positions), self.table.corners, self.table.values, positions.contiguous(), density)
        return density

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "PlenoxelShader":
        return PlenoxelShader(self.table, rays, samples, shading)

    def tensors(self) -> dict[str, Tensor]:
        return self.table.tensors()

    @property
    def parameters(self) -> list[Parameter]:
        return [self.table.parameter(1.0)]

    def collect(self, parts: Sequence[tuple["PlenoxelShader", SampleGradients]]) -> None:
        self.table.collect([Gradients(*found[:2], shader.spots, shader.d_values) for shader, found in parts])

    def after_update(self) -> None:
        """Kernels read the table itself."""


class PlenoxelShader:
    def __init__(self, table: VoxelTable, rays: Rays, samples: Samples, shading: Shading) -> None:
        self.table, self._bound, self._positions = table, (rays, samples, shading), samples.position
        self.spots = Spots.zeros(len(samples.ray), table.values.device)

    def shade(self, span: Tensor) -> None:
        corners, room = self.table.corners, len(self._positions)
        find_spots(span, corners, self._positions, self.spots)
        shade_from_voxels(span, corners, self.table.values, self.spots, room, *self._bound)

    @cached_property
    def d_values(self) -> Tensor:
        return self._positions.new_empty(len(self._positions), WIDTH)

    def backward(self, gradients: SampleGradients) -> None:
        differentiate_voxels(gradients.span, gradients, *self._bound, self.d_values)


class PlenoxelTrainer(VoxelTrainer):
    settings: Settings

    def __init__(self, scene: VoxelScene, job: Job, span: tuple[float, float]) -> None:
        super().__init__(scene, settings := Settings(**scene.history.settings), job, span)
        self.shaping = self.shaping._replace(faint=0.0, least_slope=_LEAST_SLOPE)
        self.table: VoxelTable = scene.field.table
        rates = np.array([_HARMONIC_RATE] * 24 + [1.0] * 4 + [settings.density_rate] * 4)
        self.parameters = [self.parameters[0]._replace(rate=rates)]
        weights = torch.zeros(1, WIDTH)
        weights[0, :COLOUR_COEFFICIENTS] = settings.colour_variation
        weights[0, DENSITY] = settings.density_variation * DENSITY_UNIT
        weights *= settings.late_variation if span[1] == 1 and settings.subdivisions else 1
        self._varies, self._varied = bool(weights.any()), round(_VARIED_SHARE * len(self.table.values)) + 1
        # The paper's loss is a mean over rays and channels, and its differences are those of a grid of 256.
        self._weights = (weights * LOSS_SCALE * 1.5 * self.table.voxels.side / 256 / self._varied).to(scene.device)
        self._batch_weights = torch.zeros_like(self._weights)

    def plan(self, progress: float, steps: int) -> float:
        rate = super().plan(progress, steps)
        torch.mul(self._weights, self.rays * len(self.shards), out=self._batch_weights)
        return rate

    def step(self) -> None:
        super().step()
        if self._varies:
            voxels, (values, gradient, *_), touched = self.table.voxels, self.parameters[0], self.parameters[0].touched
            arguments = self.shards[0].seed, self._batch_weights, values, gradient, touched
            graphs.each([voxels], lambda voxels: add_variation_gradient(self._varied, voxels, *arguments))

    def survivors(self) -> Tensor:
        """Those that had weight in some ray, and their neighbours. That leaves out the insides of things."""
        kept, hit = super().survivors(), self.hit
        return kept if kept is self.cells or not hit.any() else grown(hit) & grown(kept) & self.cells


def _defaults(job: Job) -> Settings:
    """Harmonics can explain a few views on any shell, so with few the density rises slowly and is smoothed more."""
    bounded, gpu = job.space.boxes == 1, devices.is_gpu(job.photos.device)
    side = min(1.2 * pixels_across(job.space, job.photos.cameras), 256 * job.effort**0.2 * (1 if bounded else 0.5))
    side = min(max(side, 32), 512 if bounded else 256)
    subdivisions, views = 2 if side < 160 else 3, min(max(len(job.photos.cameras) / _AMPLE_VIEWS, 0.1), 1)
    return Settings(
        rate=0.3,
        batch=(4 if gpu else 8) * batch_for(job),
        voxels=4 * round(side / (4 << subdivisions)),
        subdivisions=subdivisions,
        steps_per_voxel=2.0,
        threshold=0.5,
        probes=2,
        density_rate=2 * views,
        density_variation=1e-5 / views,
        late_variation=1.0 if views < 1 else 0.1,
        **remedies(job),
    )


def _create(history: History, job: Job) -> VoxelScene:
    (settings := Settings(**history.settings)).check(job.space)
    voxels = SparseVoxels(job.bounds.possible_cells(job.space, settings.voxels), sky=job.space.sky)
    first = torch.zeros(WIDTH).index_fill_(0, torch.tensor(DENSITY), _FIRST_DENSITY / DENSITY_UNIT)
    table = VoxelTable(voxels, first.to(job.photos.device).expand(len(voxels.places), -1))
    return voxel_scene(PlenoxelField(table), settings, job.space, history)


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> VoxelScene:
    field = PlenoxelField(VoxelTable.restore(tensors, space, WIDTH, device))
    scene = voxel_scene(field, Settings(**history.settings), space, history)
    scene.sampler.restore(tensors)
    return scene


def _stages(scene: VoxelScene, job: Job) -> list[Stage]:
    return voxel_stages(scene, Settings(**scene.history.settings), lambda span: PlenoxelTrainer(scene, job, span))


_PAPER = {"voxels": 256, "subdivisions": 1, "steps_per_voxel": 2, "batch": 2**20, "most_rays": 5000}

METHOD = Method(
    "Plenoxels: spherical harmonics in sparse voxels, with no network",
    Settings,
    _defaults,
    _create,
    _restore,
    _stages,
    paper={**_PAPER, "late_variation": 0, "density_variation": 1e-5, "colour_variation": 1e-3},
)
