"""NeX (Wizadwongsa et al. 2021): a multiplane image whose texels expand their colour in a learned basis."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayloom.baked.textures import MAX_TEXELS
from rayloom.errors import RayloomError
from rayloom.fields.networks import Design, NetworkSettings
from rayloom.fields.plane_stack import PlaneStack
from rayloom.fields.sine_field import network_for, sine_design, stored_weights
from rayloom.geometry import frustum
from rayloom.geometry.gaze import centred, typical_pinhole
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.scene import History
from rayloom.training.ray_trainer import RayTrainer
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage
from rayloom.training.volume_settings import RaySettings, batch_for, cautious_remedies
from rayloom.volume.plane_sampling import PlaneSampler
from rayloom.volume.volume_scene import TracedScene

PlaneScene = TracedScene[PlaneStack, PlaneSampler]

_USUAL_TEXELS, _USUAL_PLANES = 3.5e6, 48  # at an effort of one; the texels are those of all base pictures
_MOST_PLANES, _MOST_GROUPS = 192, 16
_WIDTH_SHARE = 0.6  # of a NeRF's trunk
_KEPT_SHARE = 0.25


@dataclass(frozen=True)
class Settings(NetworkSettings, RaySettings):
    groups: int = setting(8, 2, 64, "of planes that share their colours")
    group_planes: int = setting(4, 1, 16, "in each, with an opacity of their own")
    basis: int = setting(8, 1, 16, "functions of the direction, N")
    texels: int = setting(512, 8, 8192, "along the longer side of a plane")
    base_rate: float = setting(10.0, 0, 1e3, "how many times faster than the networks the base colours learn")
    variation: float = setting(0.015, 0, 10, "the weight of the base colours' total variation")

    def design(self) -> Design:
        return sine_design(self)._replace(basis=self.basis, densities=self.group_planes, squashed=True)

    def base_shape(self, stored_frustum: Tensor) -> tuple[int, ...]:
        extent = frustum.Frustum.of(stored_frustum, 2, backed=False).extent
        width, height = np.maximum(np.round(self.texels * extent / extent.max()), 2).astype(int).tolist()
        return self.groups, height, width, 4


def _frustum(job: Job) -> Tensor:
    return frustum.around(job.photos.cameras, job.space, np.empty((0, 3)) if job.landmarks is None else job.landmarks)


def _defaults(job: Job) -> Settings:
    """A texel for each pixel, and a plane for each pixel of parallax, as far as the budget can train them."""
    whole, focal = frustum.Frustum.of(_frustum(job), 2, backed=False), typical_pinhole(job.photos.cameras)[2]
    parallax = focal * whole.spacing * centred(job.photos.cameras)[2] / job.space.radius
    planes = max(min(parallax, max(_USUAL_PLANES * job.effort**0.2, _USUAL_PLANES / 1.5), _MOST_PLANES), 8)
    groups, (short, long) = min(round(planes / 4), _MOST_GROUPS), sorted(whole.extent.tolist())
    affordable = math.sqrt(_USUAL_TEXELS * job.effort**0.3 / groups * long / short)
    texels = round(min(max(min(long * focal, affordable), 32), 2048))
    chosen: dict[str, Any] = (
        network_for(job, _WIDTH_SHARE) | cautious_remedies(job) | {"distortion": 0.0, "damping": 0.0}
    )
    chosen |= {"frequencies": min(max(round(math.log2(texels)) - 1, 4), 10), "rate": chosen["rate"] / 2}
    chosen |= {"colour_width": 16, "direction_frequencies": 2, "batch": 4 * batch_for(job)}
    return Settings(groups=groups, group_planes=round(planes / groups), texels=texels, **chosen)


def _scene(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> PlaneScene:
    settings, stored = Settings(**history.settings), expect(tensors, "frustum", frustum.STORED_VALUES)
    weights, base = stored_weights(tensors, settings.design()), expect(tensors, "base", *settings.base_shape(stored))
    field = PlaneStack(settings.design(), space, stored, weights, base, device)
    field.base_rate, field.stack = settings.base_rate, field.stack._replace(smoothing=settings.variation)
    return TracedScene(field, PlaneSampler(field, field.frustum, space, device), space, history, device)


def _create(history: History, job: Job) -> PlaneScene:
    settings, stored = Settings(**history.settings), _frustum(job)
    if math.prod(shape := settings.base_shape(stored)) // 4 > MAX_TEXELS:
        raise RayloomError(f"{settings.groups} groups of {settings.texels} texels across are too large; --set fewer")
    weights = settings.design().initial_weights(torch.Generator().manual_seed(job.seed))
    tensors = {"frustum": stored, "weights": weights, "base": torch.zeros(shape, dtype=torch.float16)}
    return _scene(history, job.space, tensors, job.photos.device)


def _stages(scene: PlaneScene, job: Job) -> list[Stage]:
    def start() -> RayTrainer:
        trainer = RayTrainer(scene, Settings(**scene.history.settings), job, scene.sampler.boxes)
        trainer.samples_per_ray, trainer.kept_share = scene.field.frustum.planes, _KEPT_SHARE
        trainer.shaping = trainer.shaping._replace(faint=0.0)
        return trainer

    return [Stage(1, start)]


_PAPER = {"groups": 16, "group_planes": 12, "basis": 8, "layers": 6, "width": 384, "skip": 0, "frequencies": 10}
_PAPER |= {"colour_layers": 3, "colour_width": 64, "direction_frequencies": 3, "batch": 2**21, "most_rays": 8000}

METHOD = Method(
    "NeX: a multiplane image with a learned view basis, for forward-facing captures",
    Settings,
    _defaults,
    _create,
    _scene,
    _stages,
    paper={**_PAPER, "rate": 1e-3, "base_rate": 10, "variation": 0.03},
)
