"""NeRF (Mildenhall et al. 2020): a coarse network says where along each ray a fine one is sampled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayloom.fields.networks import NetworkSettings
from rayloom.fields.sine_field import SineField, network_for, sine_design, stored_weights
from rayloom.geometry.space import Space
from rayloom.scene.scene import History
from rayloom.training.ray_trainer import RayTrainer
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage
from rayloom.training.volume_settings import RaySettings, batch_for, cautious_remedies
from rayloom.volume.even_sampling import MAX_SAMPLES
from rayloom.volume.hierarchical import Division, HierarchicalSampler
from rayloom.volume.volume_scene import VolumeScene

NerfScene = VolumeScene[SineField, HierarchicalSampler]

_KEPT_SHARE = 0.15  # most of its samples lie in empty space
_FAINT_DENSITY = 1e-3  # nothing prunes that space, so what is left in it shows as haze


@dataclass(frozen=True)
class Settings(NetworkSettings, RaySettings):
    coarse_samples: int = setting(64, 2, MAX_SAMPLES, "on each ray, in the first pass")
    fine_samples: int = setting(128, 2, MAX_SAMPLES, "on each ray, drawn from the first pass's weights")


def defaults(job: Job) -> Settings:
    samples = 16 * min(max(round(3 * job.effort**0.2), 2), 4)
    remedies = cautious_remedies(job)
    if job.space.sky:  # a small network would meet this loss by leaving everything to the sky
        remedies["distortion"] = 0.0
    return Settings(
        batch=2 * batch_for(job),
        coarse_samples=samples,
        fine_samples=samples * (2 if job.effort > 20 else 1),
        **network_for(job),
        **remedies,
    )


def _scene(history: History, space: Space, weights: list[Tensor], device: torch.device) -> NerfScene:
    settings = Settings(**history.settings)
    fine, coarse = (SineField(sine_design(settings), space, each, device) for each in weights)
    division = Division(settings.coarse_samples, settings.fine_samples, blurs=False)
    return VolumeScene(fine, HierarchicalSampler(fine, coarse, space, device, division, 1.0), space, history, device)


def _create(history: History, job: Job) -> NerfScene:
    design, generator = sine_design(Settings(**history.settings)), torch.Generator().manual_seed(job.seed)
    return _scene(history, job.space, [design.initial_weights(generator) for _ in range(2)], job.photos.device)


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> NerfScene:
    design = sine_design(Settings(**history.settings))
    weights = [stored_weights(tensors, design, name) for name in ("weights", "coarse_weights")]
    return _scene(history, space, weights, device)


class NerfTrainer(RayTrainer):
    kept_share = _KEPT_SHARE

    def __init__(self, scene: VolumeScene[Any, Any], settings: Settings, job: Job) -> None:
        super().__init__(scene, settings, job, scene.sampler.boxes)
        self.samples_per_ray = 2 * settings.coarse_samples + settings.fine_samples
        self.shaping = self.shaping._replace(faint=_FAINT_DENSITY)


def stages(scene: NerfScene, job: Job) -> list[Stage]:
    return [Stage(1, lambda: NerfTrainer(scene, Settings(**scene.history.settings), job))]


PAPER_NETWORK = {"layers": 8, "width": 256, "skip": 5, "frequencies": 10, "colour_layers": 1, "colour_width": 128}

METHOD = Method(
    "NeRF: a coarse and a fine network",
    Settings,
    defaults,
    _create,
    _restore,
    stages,
    paper={**PAPER_NETWORK, "coarse_samples": 64, "fine_samples": 128, "batch": 2**20, "most_rays": 1024, "rate": 5e-4},
)
