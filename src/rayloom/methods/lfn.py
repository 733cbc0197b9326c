"""Light Field Networks (Sitzmann et al. 2021): a ray's colour in one network call, with no marching."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.mlp.network import MAX_WIDTH
from rayloom.fields.light_field import LightField, LightShape
from rayloom.fields.light_trainer import LightTrainer
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.scene import History
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage


@dataclass(frozen=True)
class Settings:
    rate: float = setting(0.004, 1e-6, 1, "the highest learning rate")
    batch: int = setting(2**10, 2**4, 2**18, "rays in a step")
    layers: int = setting(6, 1, 14, "hidden layers")
    width: int = setting(128, 4, MAX_WIDTH, "of those")
    frequencies: int = setting(2, 0, 12, "in the encoding of a ray's coordinates; 0 for none")
    taught: float = setting(0.75, 0, 0.99, "the share of the rays that a teacher renders, if there is one")

    def shape(self) -> LightShape:
        return LightShape(self.layers, self.width, self.frequencies)


def _defaults(job: Job) -> Settings:
    gpu, width = devices.is_gpu(job.photos.device), min(max(128 * job.effort**0.2, 48), 256)
    width = 2 ** round(math.log2(width)) if gpu else 16 * round(width / 16)
    return Settings(rate=0.5 / width, batch=2**15 if gpu else 2**10, width=width)


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> LightField:
    shape = Settings(**history.settings).shape()
    return LightField(shape, expect(tensors, "weights", shape.network().size), space, history, device)


def _create(history: History, job: Job) -> LightField:
    network = Settings(**history.settings).shape().network()
    weights = network.initial_weights(torch.Generator().manual_seed(job.seed), deep=True)
    return _restore(history, job.space, {"weights": weights}, job.photos.device)


def _stages(scene: LightField, job: Job) -> list[Stage]:
    settings = Settings(**scene.history.settings)
    return [Stage(1, lambda: LightTrainer(scene, job, rays=settings.batch, taught=settings.taught, rate=settings.rate))]


METHOD = Method(
    "Light Field Networks: one network call for each ray",
    Settings,
    _defaults,
    _create,
    _restore,
    _stages,
    paper={"layers": 6, "width": 256, "frequencies": 0, "rate": 1e-4},
    teacher_share=lambda job: 0,
)
