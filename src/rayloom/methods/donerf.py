"""DONeRF (Neff et al. 2021): a depth oracle says where a ray's surfaces are, and a few samples there are shaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.mlp.network import MAX_WIDTH, Network
from rayloom.fields.networks import NetworkSettings
from rayloom.fields.sine_field import SineField, network_for, sine_design, stored_weights
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.scene import History
from rayloom.training.batches import LOSS_SCALE
from rayloom.training.oracle_trainer import OracleTrainer, view_cell
from rayloom.training.ray_trainer import RayTrainer
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage
from rayloom.training.surfaces import has_surfaces
from rayloom.training.volume_settings import RaySettings, batch_for, cautious_remedies
from rayloom.volume.oracle import Oracle, OracleSampler, oracle_network
from rayloom.volume.volume_scene import TracedScene

OracleScene = TracedScene[SineField, OracleSampler]

_TEACHER_SHARE = 0.08  # a rough one's depth is finer than the bins
_FAINT_DENSITY, _OPACITY = 1e-3, 0.005
_NO_FOG: dict[str, Any] = {"distortion": 0.0, "damping": 0.0}  # the oracle leaves none to clear


@dataclass(frozen=True)
class Settings(NetworkSettings, RaySettings):
    samples: int = setting(8, 2, 16, "that are shaded on each ray")
    opacity: float = setting(0.0, 0, 10, "the weight of the loss that keeps light from the sky")
    bins: int = setting(64, 4, 128, "of depth, which the oracle chooses among")
    oracle_layers: int = setting(4, 1, 12, "hidden layers in the oracle")
    oracle_width: int = setting(128, 4, MAX_WIDTH, "of those")
    oracle_share: float = setting(0.3, 0.001, 0.999, "of the networks' budget, in which the oracle learns")
    oracle_rays: int = setting(1024, 16, 2**18, "in each of its steps")
    oracle_rate: float = setting(0.003, 0, 1, "its highest learning rate")

    def oracle(self) -> Network:
        return oracle_network(self.oracle_layers, self.oracle_width, self.bins)


def _defaults(job: Job) -> Settings:
    network, gpu = network_for(job), devices.is_gpu(job.photos.device)
    return Settings(
        batch=batch_for(job) // 2,
        opacity=_OPACITY if job.space.sky else 0.0,  # a sky would take over walls, and leave holes in the depth
        bins=128 if gpu else 64,
        oracle_layers=network["layers"],
        oracle_width=network["width"],
        oracle_rays=2**14 if gpu else 512,
        oracle_rate=network["rate"],
        **network,
        **cautious_remedies(job) | _NO_FOG,
    )


def _scene(
    history: History, space: Space, weights: Tensor, oracle: Tensor, cell: Tensor, device: torch.device
) -> OracleScene:
    settings = Settings(**history.settings)
    field = SineField(sine_design(settings), space, weights, device)
    sampler = OracleSampler(
        field, Oracle(settings.oracle(), oracle, cell, space, device), settings.samples, space, device
    )
    return TracedScene(field, sampler, space, history, device)


def _create(history: History, job: Job) -> OracleScene:
    settings, generator = Settings(**history.settings), torch.Generator().manual_seed(job.seed)
    weights, oracle = sine_design(settings).initial_weights(generator), settings.oracle().initial_weights(generator)
    return _scene(history, job.space, weights, oracle, view_cell(job), job.photos.device)


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> OracleScene:
    settings = Settings(**history.settings)
    weights, oracle = stored_weights(tensors, sine_design(settings)), expect(tensors, "oracle", settings.oracle().size)
    return _scene(history, space, weights, oracle, expect(tensors, "view_cell", 6), device)


def _stages(scene: OracleScene, job: Job) -> list[Stage]:
    settings, sampler = Settings(**scene.history.settings), scene.sampler

    def teach_oracle() -> OracleTrainer:
        return OracleTrainer(sampler.oracle, job, rays=settings.oracle_rays, rate=settings.oracle_rate)

    def shade() -> RayTrainer:
        trainer = RayTrainer(scene, settings, job, sampler.boxes)
        trainer.samples_per_ray = settings.samples
        trainer.shaping = trainer.shaping._replace(faint=_FAINT_DENSITY, opacity=LOSS_SCALE * settings.opacity)
        return trainer

    learns = settings.oracle_rate > 0
    return [Stage(settings.oracle_share, teach_oracle, refines=not learns), Stage(1 - settings.oracle_share, shade)]


_PAPER = {"layers": 8, "width": 256, "skip": 5, "frequencies": 10, "colour_width": 128, "samples": 4, "bins": 128}
_PAPER |= {"oracle_layers": 8, "oracle_width": 256, "oracle_rays": 4096, "batch": 2**18, "most_rays": 4096}

METHOD = Method(
    "DONeRF: a depth oracle places a few samples on each ray",
    Settings,
    _defaults,
    _create,
    _restore,
    _stages,
    paper={**_PAPER, "oracle_share": 0.5, "oracle_rate": 5e-4, "rate": 5e-4},
    teacher_share=lambda job: 0 if has_surfaces(job) else _TEACHER_SHARE,
)
