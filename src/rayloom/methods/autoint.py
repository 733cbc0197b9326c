"""AutoInt (Lindell et al. 2021): networks whose derivative is the field, so a section's integral is a difference."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.mlp.network import MAX_WIDTH
from rayloom.fields.integral_networks import IntegralShape
from rayloom.fields.section_sampler import SectionSampler, section_network
from rayloom.fields.sections import SectionMedium
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.scene import History
from rayloom.training.optimiser import Parameter
from rayloom.training.ray_trainer import RayTrainer
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage
from rayloom.training.volume_settings import RaySettings, cautious_remedies
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.volume_scene import TracedScene

SectionScene = TracedScene[SectionMedium, SectionSampler]

_KEPT_SHARE, _FAINT_DENSITY = 0.2, 1e-3
_BOUNDS_SIDE = 64


@dataclass(frozen=True)
class Settings(RaySettings):
    layers: int = setting(4, 1, 12, "in each of the two integral networks")
    width: int = setting(64, 4, MAX_WIDTH, "of those")
    frequencies: int = setting(5, 1, 16, "in the encoding of the point")
    direction_frequencies: int = setting(2, 1, 8, "in the encoding of the direction")
    sections: int = setting(8, 1, 64, "on each ray, N")
    probes: int = setting(2, 1, 64, "samples of the grad networks in a section, in training")
    section_rate: float = setting(0.1, 0, 10, "how fast the network that cuts the sections learns, beside the others")

    def shape(self) -> IntegralShape:
        return IntegralShape(self.layers, self.width, self.frequencies, self.direction_frequencies)


class _Trainer(RayTrainer):
    """Also trains the network that cuts the sections."""

    burst, kept_share = 4, _KEPT_SHARE

    def __init__(self, scene: SectionScene, job: Job) -> None:
        settings = Settings(**scene.history.settings)
        super().__init__(scene, settings, job, scene.sampler.boxes)
        self._scene, self.samples_per_ray, self.shaping = (
            scene,
            settings.sections,
            self.shaping._replace(faint=_FAINT_DENSITY),
        )
        self._cutter = Parameter(scene.sampler.weights, torch.zeros_like(scene.sampler.weights), settings.section_rate)
        self.parameters = [*self.parameters, self._cutter]

    def plan(self, progress: float, steps: int) -> float:
        self._scene.field.generator.manual_seed(self.seed * 2**30 + steps)
        return super().plan(progress, steps)

    def collect(self) -> None:
        for shard in self.shards:
            tracer: Any = shard.tracer
            kept = shard.passes[0].gradients.sample[: len(tracer.shader.d_edges)]
            self._cutter.gradient.add_(self._scene.sampler.gradient(tracer, kept, tracer.shader.d_edges))


def _defaults(job: Job) -> Settings:
    gpu = devices.is_gpu(job.photos.device)
    width = 16 * round(min(max(64 * job.effort**0.2, 32), 256) / 16)
    return Settings(
        width=width,
        layers=6 if width > 128 else 4,
        sections=16 if gpu else 8,
        batch=2**17 if gpu else 2**13,
        rate=0.5 / width,
        **cautious_remedies(job) | dict[str, Any](distortion=0.0, depth=0.0),  # sections are too long for either
    )


def _scene(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> SectionScene:
    settings = Settings(**history.settings)
    weights = expect(tensors, "weights", settings.shape().size)
    cutter = expect(tensors, "section_weights", section_network(settings.sections).size)
    medium = SectionMedium(settings.shape(), settings.probes, space, weights, device)
    sampler = SectionSampler(medium, settings.sections, cutter, space, device)
    sampler.boxes.grid.bounds.copy_(expect(tensors, "bounds", 2, 3))
    return TracedScene(medium, sampler, space, history, device)


def _create(history: History, job: Job) -> SectionScene:
    settings, generator = Settings(**history.settings), torch.Generator().manual_seed(job.seed)
    network, possible = section_network(settings.sections), Occupancy(_BOUNDS_SIDE, job.space.boxes, job.photos.device)
    possible.assign(job.bounds.possible_cells(job.space, _BOUNDS_SIDE))
    cutter = network.initial_weights(generator)
    network.blocks[-1].of(cutter).zero_()  # even sections
    tensors = {"weights": settings.shape().initial_weights(generator), "section_weights": cutter}
    return _scene(history, job.space, tensors | {"bounds": possible.grid.bounds}, job.photos.device)


def _stages(scene: SectionScene, job: Job) -> list[Stage]:
    return [Stage(1, lambda: _Trainer(scene, job))]


_PAPER = {"layers": 8, "width": 256, "frequencies": 10, "direction_frequencies": 4, "sections": 32, "probes": 4}

METHOD = Method(
    "AutoInt: integral networks, which give a ray's section in two calls",
    Settings,
    _defaults,
    _create,
    _scene,
    _stages,
    paper={**_PAPER, "batch": 2**19, "most_rays": 4096, "rate": 5e-4, "section_rate": 1},
)
