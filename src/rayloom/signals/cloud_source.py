"""A density grid to be fitted: a path tracer gives noisy radiance, anew for every batch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.captures.volumes import read_density
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, absolute, arange, function, largest, select, uniform, vector
from rayloom.geometry.rays import Rays, camera_rays
from rayloom.scene.metrics import psnr_of
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import History
from rayloom.signals.cloud import DOMAIN, FittedVolume, developed
from rayloom.signals.fitted import cameras_around
from rayloom.signals.fitting import Batch, FitJob, Source, stratified
from rayloom.signals.grids import trilinear
from rayloom.signals.path_tracing import VERTICES, Dice, Lighting, Medium, path_traced, scatter_from
from rayloom.signals.regression import Regressor
from rayloom.training.settings import setting
from rayloom.volume.pruning import position_in_cell

_SIDE = 64
_SCORED_VIEWS, _SCORED_SIDE, _SCORED_PATHS, _LEAST_ERROR = 6, 40, 64, 1e-5
_UNKNOWN = math.nan


@dataclass(frozen=True)
class VolumeSettings(Lighting):
    steps_across: int = setting(128, 16, 1024, "samples along the longest side, in rendering")


class Starts(NamedTuple):
    """The cells, of `_SIDE` along each axis, that paths begin in."""

    cells: Buffer
    total: int


@function
def _density_at(medium: Medium, position: Vector) -> float:
    return select(largest(absolute(position) + medium.density.low) > 0.0, 0.0, trilinear(medium.density, position))


@function
def _some_point(starts: Starts, batch: Batch, row: int) -> Vector:
    within = uniform(batch.seed[0], batch.first + row, vector(-1, -2, -3))
    return position_in_cell(starts.cells[stratified(batch, row, starts.total, VERTICES)], _SIDE, within)


@kernel
def draw_paths(number: int, medium: Medium, starts: Starts, batch: Batch) -> None:
    """The rows that a short path leaves over learn the density alone, elsewhere."""
    first = number * VERTICES
    path = scatter_from(medium, _some_point(starts, batch, first), Dice(batch.seed[0] + 0, batch.first + first), 1)
    for vertex in range(VERTICES):
        position = vector(path.x[vertex], path.y[vertex], path.z[vertex])
        light = vector(path.red[vertex], path.green[vertex], path.blue[vertex])
        if vertex >= path.vertices:
            position, light = _some_point(starts, batch, first + vertex), vector(_UNKNOWN, _UNKNOWN, _UNKNOWN)
        batch.positions[first + vertex] = 0.5 * position + 0.5
        batch.targets[first + vertex] = vector(light, _density_at(medium, position))


@function
def cache_loss(value: Vector, target: Vector) -> tuple[Vector, Vector]:
    """Squared, so that noise averages out. Where there is nothing, any density below zero is right."""
    error = select((arange(4) == 3) & (target == 0.0) & (value < 0.0), 0.0, value - target)
    return error * error, error


class VolumeSource(Source):
    kind, settings, loss, domain = "volume", VolumeSettings, cache_loss, DOMAIN

    def __init__(self, path: Path, device: torch.device) -> None:
        super().__init__(path, device)
        self.density = torch.from_numpy(read_density(path)).to(device)
        self.resolution = max(self.density.shape)

    def defaults(self, job: FitJob) -> dict[str, float]:
        return {"steps_across": min(max(self.resolution, 64), 512)}

    def prepare(self, settings: Any, seed: int) -> None:
        self.medium, self._occupied = Medium.of(self.density, settings), self.cells(_SIDE)
        cells = self._occupied.view(-1).nonzero()[:, 0].int()
        self._starts = Starts(cells, len(cells))

    def cells(self, side: int) -> Tensor:
        """Those in which interpolation can give any density."""
        present = self.density > 0
        for axis, length in enumerate(present.shape):
            edges = np.linspace(-0.5, 0.5, side + 1) * self.resolution + length / 2
            firsts, ends = (
                each.clip(0, length).astype(int) for each in (np.floor(edges[:-1] - 0.5), np.ceil(edges[1:] + 0.5))
            )
            ends = np.where((edges[1:] > 0) & (edges[:-1] < length), ends, firsts)
            parts = (
                present.narrow(axis, first, end - first)
                for first, end in zip(firsts.tolist(), ends.tolist(), strict=True)
            )
            present = torch.stack([part.any(axis) for part in parts], axis)
        return present

    def draw(self, batch: Batch) -> None:
        draw_paths(len(batch.positions) // VERTICES, self.medium, self._starts, batch)

    def scene(self, regressor: Regressor, history: History) -> FittedVolume:
        scene = FittedVolume(regressor, tuple(self.density.shape), history)
        scene.sampler.occupancy.assign(self._occupied[None])
        reach = ((self._occupied.nonzero() + 0.5) * (2 / _SIDE) - 1).norm(dim=1).max() + 2 / _SIDE
        history.cameras = cameras_around(scene.space, 2, float(reach))
        return scene

    def path_traced(self, rays: Rays, paths: int, seed: int = 0) -> Pixels:
        """What the scene's `trace` should give."""
        return developed(path_traced(self.medium, rays, paths, seed))

    def score(self, scene: FittedVolume) -> dict[str, float]:
        """PSNR over white, against path tracing. The errors against two references are multiplied, so that the
        references' own noise averages out."""
        cameras, products = scene.history.cameras, []
        for number, camera in enumerate(cameras[:: len(cameras) // _SCORED_VIEWS + 1]):
            rays = camera_rays(camera.resized(_SCORED_SIDE, _SCORED_SIDE), self.device, scene.space)
            references = (self.path_traced(rays, _SCORED_PATHS, -2 * number - half) for half in (1, 2))
            fitted, first, second = (
                each.colour + each.transmittance[:, None] for each in (scene.trace(rays), *references)
            )
            products.append(((fitted - first) * (fitted - second)).mean())
        return {"psnr": psnr_of(max(float(torch.stack(products).mean()), _LEAST_ERROR))}
