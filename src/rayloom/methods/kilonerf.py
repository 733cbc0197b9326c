"""KiloNeRF (Reiser et al. 2021): thousands of tiny networks, distilled from a teacher and then fine-tuned."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.errors import RayloomError
from rayloom.fields.many_networks import copies
from rayloom.fields.network_grid import NetworkGrid, owned_cells
from rayloom.fields.networks import NetworkSettings
from rayloom.fields.sine_field import sine_design
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.scene import History
from rayloom.training.bounds import pixels_across
from rayloom.training.distilling import Distiller
from rayloom.training.ray_trainer import RayTrainer
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage, warmed
from rayloom.training.volume_settings import RaySettings, batch_for, remedies
from rayloom.training.volume_trainer import marched_scene
from rayloom.volume.marcher import Marcher
from rayloom.volume.marching import MAX_STEPS_ACROSS
from rayloom.volume.occupancy import MAX_RESOLUTION, resampled
from rayloom.volume.pruning import dense_cells
from rayloom.volume.volume_scene import VolumeScene

KiloScene = VolumeScene[NetworkGrid, Marcher]

_TEACHER_SHARE = 0.25
_USUAL_NETWORKS, _MOST_NETWORKS = 800, 4096
_SIDES = (32, 28, 24, 20, 16, 14, 12, 10, 8, 6, 4)
_PROBES = 3  # along each side of an occupancy cell
_PROBING_SECONDS = 6
_COMPARED_STEPS = 2
_KEPT_POSES: dict[str, Any] = {"poses": 0.0}  # the teacher has corrected them


@dataclass(frozen=True)
class Settings(NetworkSettings, RaySettings):
    cells: int = setting(16, 1, 64, "across the grid of networks")
    steps_across: int = setting(320, 8, MAX_STEPS_ACROSS, "samples across the inner box")
    grid: int = setting(128, 16, MAX_RESOLUTION, "occupancy cells across each box", multiple=16)
    threshold: float = setting(0.01, 0, 1, "a cell is empty if no probe of the teacher stops this share in one step")
    distilling: float = setting(0.35, 0.001, 0.999, "the share of the networks' budget in which they copy the teacher")
    distilling_rate: float = setting(0.01, 1e-6, 1, "the highest learning rate in that")


def _defaults(job: Job) -> Settings:
    """As many networks as the budget can train, each with frequencies up to what the photographs resolve."""
    sampler, base = job.taught_by.sampler, Settings()
    occupied, most = sampler.occupied(), min(_USUAL_NETWORKS * job.effort**0.35, _MOST_NETWORKS)
    cells = next((side for side in _SIDES if int(owned_cells(occupied, job.space, side).sum()) <= most), _SIDES[-1])
    pixels = pixels_across(job.space, job.photos.cameras) * (1 if job.space.bounded else 2) / cells
    return Settings(
        cells=cells,
        layers=2,
        width=32,
        frequencies=min(max(round(math.log2(pixels) + 0.5), 3), 10),
        direction_frequencies=2,
        steps_across=min(max(round(2 / sampler.spacing), 32), 768),
        grid=min(max(16 * round(occupied.shape[1] / 16), 64), 256),
        batch=batch_for(job) * (2 if devices.is_gpu(job.photos.device) else 4),
        rate=base.distilling_rate / 3,
        **remedies(job) | _KEPT_POSES,
    )


def _occupied(job: Job, settings: Settings) -> Tensor:
    """A teacher that is still fog would take minutes to probe finely, and is probed in wider cells."""
    teacher, side, most = job.taught_by, settings.grid, _PROBING_SECONDS * devices.sample_rate(job.photos.device)
    if not (known := teacher.sampler.occupied()).any():
        raise RayloomError("the teacher is empty, so there is nothing to distil; train it longer")
    while side % 8 == 0 and int(known.count_nonzero()) * (side * _PROBES / known.shape[1]) ** 3 > most:
        side //= 2
    threshold = settings.threshold * settings.steps_across / 2
    return resampled(dense_cells(teacher.field.density, resampled(known, side), _PROBES, threshold), settings.grid)


def _create(history: History, job: Job) -> KiloScene:
    settings = Settings(**history.settings)
    occupied = job.team.combine(_occupied(job, settings), "max")
    owned = owned_cells(occupied, job.space, settings.cells)
    weights = sine_design(settings).initial_weights(torch.Generator().manual_seed(job.seed))
    field = NetworkGrid(sine_design(settings), job.space, owned, copies(weights, int(owned.sum())), job.photos.device)
    scene = marched_scene(field, job.space, history, job.photos.device)
    scene.sampler.occupancy.assign(occupied)
    return scene


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> KiloScene:
    settings = Settings(**history.settings)
    owned = expect(tensors, "owned", *[settings.cells] * 3).bool()
    weights = expect(tensors, "weights", max(int(owned.sum()), 1) * sine_design(settings).network().size)
    field = NetworkGrid(sine_design(settings), space, owned, weights, device)
    return marched_scene(field, space, history, device, tensors)


def _stages(scene: KiloScene, job: Job) -> list[Stage]:
    settings, occupancy = Settings(**scene.history.settings), scene.sampler.occupancy

    def distil() -> Distiller:
        length, occupied = _COMPARED_STEPS * scene.sampler.spacing, resampled(occupancy.cells, occupancy.resolution)
        teacher, rate = job.taught_by.field, settings.distilling_rate
        return Distiller(scene.field, teacher, occupied, job, batch=settings.batch // 3, length=length, rate=rate)

    def fine_tune() -> RayTrainer:
        trainer = RayTrainer(scene, settings, job, occupancy)
        trainer.schedule = warmed
        return trainer

    return [Stage(settings.distilling, distil), Stage(1 - settings.distilling, fine_tune, refines=True)]


_PAPER = {"cells": 16, "layers": 2, "width": 32, "frequencies": 10, "direction_frequencies": 4, "colour_width": 32}
_PAPER |= {"grid": 256, "steps_across": 384, "batch": 2**20, "most_rays": 8192}

METHOD = Method(
    "KiloNeRF: thousands of tiny networks, distilled from a teacher",
    Settings,
    _defaults,
    _create,
    _restore,
    _stages,
    paper={**_PAPER, "distilling": 0.13, "distilling_rate": 1e-3, "rate": 1e-3},
    teacher_share=lambda job: _TEACHER_SHARE,
)
