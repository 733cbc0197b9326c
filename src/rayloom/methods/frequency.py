"""Instant-NGP's baseline (Müller et al. 2022, section 5.4): its marcher, with sines in place of the hash."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rayloom.fields.networks import NetworkSettings
from rayloom.fields.sine_field import SineField, network_for, sine_design, stored_weights
from rayloom.geometry.space import Space
from rayloom.scene.scene import History
from rayloom.training.bounds import pixels_across
from rayloom.training.stages import Job, Method, Stage
from rayloom.training.volume_settings import VolumeSettings, batch_for, cautious_remedies
from rayloom.training.volume_trainer import VolumeTrainer, marched_scene
from rayloom.volume.marcher import Marcher
from rayloom.volume.volume_scene import VolumeScene

FrequencyScene = VolumeScene[SineField, Marcher]


@dataclass(frozen=True)
class Settings(NetworkSettings, VolumeSettings):
    pass


def defaults(job: Job) -> Settings:
    bounded, detail = job.space.boxes == 1, 1.5 * pixels_across(job.space, job.photos.cameras)
    steps_across = min(256 * job.effort**0.2 * (1 if bounded else 0.5), detail, 768)
    return Settings(
        batch=batch_for(job),
        steps_across=max(round(steps_across), 32),
        grid=128 if bounded and steps_across > 128 else 64,
        **network_for(job),
        **cautious_remedies(job),
    )


def _create(history: History, job: Job) -> FrequencyScene:
    design, device = sine_design(Settings(**history.settings)), job.photos.device
    field = SineField(design, job.space, design.initial_weights(torch.Generator().manual_seed(job.seed)), device)
    return marched_scene(field, job.space, history, device)


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> FrequencyScene:
    design = sine_design(Settings(**history.settings))
    return marched_scene(
        SineField(design, space, stored_weights(tensors, design), device), space, history, device, tensors
    )


def _stages(scene: FrequencyScene, job: Job) -> list[Stage]:
    return [Stage(1, lambda: VolumeTrainer(scene, Settings(**scene.history.settings), job))]


_PAPER = {"layers": 7, "width": 256, "skip": 0, "frequencies": 16, "colour_layers": 1, "colour_width": 256}
_PAPER |= {"batch": 2**18, "grid": 128, "steps_across": 1182}

METHOD = Method(
    "Instant-NGP's marcher, with sines in place of the hash",
    Settings,
    defaults,
    _create,
    _restore,
    _stages,
    paper={**_PAPER, "rate": 1e-3},
)
