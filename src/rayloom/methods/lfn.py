"""Light Field Networks (Sitzmann et al. 2021): a ray's colour in one network call, with no marching."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.mlp.network import MAX_WIDTH
from rayloom.fields.light_field import LightField, LightShape
from rayloom.fields.light_prior import Hyper, LightPrior, PriorTrainer
from rayloom.fields.light_trainer import LightTrainer
from rayloom.fields.sine_field import usable_width
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.scene import History, Scene
from rayloom.training.priors import Family
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage, Trainer


@dataclass(frozen=True)
class Settings:
    rate: float = setting(0.004, 1e-6, 1, "the highest learning rate")
    batch: int = setting(2**10, 2**4, 2**18, "rays in a step")
    layers: int = setting(6, 1, 14, "hidden layers")
    width: int = setting(128, 4, MAX_WIDTH, "of those")
    frequencies: int = setting(2, 0, 12, "in the encoding of a ray's coordinates; 0 for none")
    taught: float = setting(0.75, 0, 0.99, "the share of the rays that a teacher renders, if there is one")
    code: int = setting(32, 1, 512, "of a prior: values for each capture")
    hyper_width: int = setting(64, 4, 512, "of its hypernetwork's hidden layer")
    members: int = setting(32, 1, 1024, "captures in each of its steps")
    penalty: float = setting(1e-4, 0, 1, "the weight of half the squared length of a code")

    def hyper(self) -> Hyper:
        return Hyper(self.code, self.hyper_width, self.shape())

    def shape(self) -> LightShape:
        return LightShape(self.layers, self.width, self.frequencies)


def _defaults(job: Job) -> Settings:
    gpu, width = devices.is_gpu(job.photos.device), usable_width(min(max(128 * job.effort**0.2, 48), 256), job)
    if job.photos.members:
        return Settings(rate=0.002, batch=2**17 if gpu else 2**13, layers=4, width=96)
    return Settings(rate=0.5 / width, batch=2**15 if gpu else 2**10, width=width)


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> Scene:
    if Family.is_among(tensors):
        return LightPrior(Settings(**history.settings).hyper(), tensors, space, history, device)
    shape = Settings(**history.settings).shape()
    return LightField(shape, expect(tensors, "weights", shape.network().size), space, history, device)


def _create(history: History, job: Job) -> Scene:
    settings, generator = Settings(**history.settings), torch.Generator().manual_seed(job.seed)
    if job.photos.members:
        tensors = settings.hyper().initial(len(job.photos.members), generator) | Family.of(job.photos)._asdict()
    else:
        tensors = {"weights": settings.shape().network().initial_weights(generator, deep=True)}
    return _restore(history, job.space, tensors, job.photos.device)


def _trainer(scene: LightField | LightPrior, job: Job) -> Trainer:
    settings = Settings(**scene.history.settings)
    rays, rate = settings.batch, settings.rate
    if isinstance(scene, LightPrior):
        return PriorTrainer(scene, job, members=settings.members, rays=rays, rate=rate, penalty=settings.penalty)
    return LightTrainer(scene, job, rays=rays, taught=settings.taught, rate=rate)


METHOD = Method(
    "Light Field Networks: one network call for each ray; from a folder of captures, a prior",
    Settings,
    _defaults,
    _create,
    _restore,
    lambda scene, job: [Stage(1, lambda: _trainer(scene, job))],
    paper={"layers": 6, "width": 256, "frequencies": 0, "rate": 1e-4, "code": 256, "hyper_width": 256},
    takes="either",
    teacher_share=lambda job: 0,
)
