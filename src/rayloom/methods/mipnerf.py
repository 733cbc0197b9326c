"""mip-NeRF (Barron et al. 2021): one network for both passes, which sees each sample as a slice of its pixel's cone."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from rayloom.fields.sine_field import SineField, sine_design, stored_weights
from rayloom.geometry.space import Space
from rayloom.methods.nerf import PAPER_NETWORK, NerfScene, Settings, defaults, stages
from rayloom.scene.scene import History
from rayloom.training.bounds import pixels_across
from rayloom.training.stages import Job, Method
from rayloom.volume.hierarchical import Division, HierarchicalSampler
from rayloom.volume.volume_scene import VolumeScene

_COARSE_WEIGHT = 0.1


def _defaults(job: Job) -> Settings:
    """Its second pass does not keep the first one's samples, so it gets as many more."""
    settings = defaults(job)
    return dataclasses.replace(settings, fine_samples=min(settings.coarse_samples + settings.fine_samples, 128))


def _scene(history: History, space: Space, weights: Tensor, device: torch.device) -> NerfScene:
    settings, pixel = Settings(**history.settings), 2 / pixels_across(space, history.cameras)
    field = SineField(sine_design(settings), space, weights, device, blur=pixel / 12**0.5)
    division = Division(settings.coarse_samples, settings.fine_samples, blurs=True)
    sampler = HierarchicalSampler(field, field, space, device, division, _COARSE_WEIGHT)
    return VolumeScene(field, sampler, space, history, device)


def _create(history: History, job: Job) -> NerfScene:
    weights = sine_design(Settings(**history.settings)).initial_weights(torch.Generator().manual_seed(job.seed))
    return _scene(history, job.space, weights, job.photos.device)


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> NerfScene:
    return _scene(history, space, stored_weights(tensors, sine_design(Settings(**history.settings))), device)


_PAPER = {**PAPER_NETWORK, "frequencies": 16, "coarse_samples": 128, "fine_samples": 128, "batch": 2**21}

METHOD = Method(
    "mip-NeRF: cones in place of rays, which do not alias",
    Settings,
    _defaults,
    _create,
    _restore,
    stages,
    paper={**_PAPER, "most_rays": 4096, "rate": 5e-4},
)
