"""FastNeRF (Garbin et al. 2021): one network of the position and one of the direction, so each can be cached alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rayloom.baked.factor_cache import MAX_COMPONENTS
from rayloom.fields.factored import FactoredField
from rayloom.fields.networks import Design
from rayloom.fields.sine_field import sine_design, stored_weights
from rayloom.geometry.space import Space
from rayloom.methods import frequency
from rayloom.scene.scene import History
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage
from rayloom.training.volume_trainer import VolumeTrainer, marched_scene
from rayloom.volume.marcher import Marcher
from rayloom.volume.volume_scene import VolumeScene

FastScene = VolumeScene[FactoredField, Marcher]


@dataclass(frozen=True)
class Settings(frequency.Settings):
    components: int = setting(8, 1, MAX_COMPONENTS, "colours at each position, which the direction's weights mix, D")

    def design(self) -> Design:
        return sine_design(self)._replace(basis=self.components)


def _defaults(job: Job) -> Settings:
    return Settings(
        **vars(frequency.defaults(job)) | {"colour_layers": 1, "colour_width": 32, "direction_frequencies": 2}
    )


def _create(history: History, job: Job) -> FastScene:
    design, device = Settings(**history.settings).design(), job.photos.device
    field = FactoredField(design, job.space, design.initial_weights(torch.Generator().manual_seed(job.seed)), device)
    return marched_scene(field, job.space, history, device)


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> FastScene:
    design = Settings(**history.settings).design()
    return marched_scene(
        FactoredField(design, space, stored_weights(tensors, design), device), space, history, device, tensors
    )


def _stages(scene: FastScene, job: Job) -> list[Stage]:
    return [Stage(1, lambda: VolumeTrainer(scene, Settings(**scene.history.settings), job))]


_PAPER = {"layers": 8, "width": 384, "skip": 5, "frequencies": 10, "colour_layers": 4, "colour_width": 128}
_PAPER |= {"direction_frequencies": 4, "components": 8, "batch": 2**18, "grid": 128, "steps_across": 768}

METHOD = Method(
    "FastNeRF: position and direction in separate networks",
    Settings,
    _defaults,
    _create,
    _restore,
    _stages,
    paper={**_PAPER, "rate": 5e-4},
)
