"""EfficientNeRF (Hu, Liu, Chen, Shen and Jia, 2022): NeRF's two networks, each run only where it matters.

A light coarse network is evaluated at the valid samples, and keeps the momentum density voxels. The fine network sees
only the surroundings of the pivotal ones. Both give spherical harmonics, so `bake --as nerftree` can cache them.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.mlp.network import MAX_WIDTH
from rayloom.fields.networks import Design, NetworkSettings
from rayloom.fields.sine_field import SineField, network_for, sine_design, stored_weights
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.scene import History
from rayloom.training.bounds import pixels_across
from rayloom.training.ray_trainer import RayTrainer
from rayloom.training.settings import setting
from rayloom.training.shards import Shard
from rayloom.training.stages import Job, Method, Stage
from rayloom.training.volume_settings import RaySettings, batch_for, cautious_remedies
from rayloom.volume.even_sampling import MAX_SAMPLES
from rayloom.volume.occupancy import MAX_RESOLUTION
from rayloom.volume.pivotal import RULED_OUT, PivotalSampler, Pivoting
from rayloom.volume.volume_scene import VolumeScene

EfficientScene = VolumeScene[SineField, PivotalSampler]

_WARM_UP_STEPS = 32


@dataclass(frozen=True)
class Settings(NetworkSettings, RaySettings):
    coarse_layers: int = setting(2, 1, 12, "in the coarse network's trunk")
    coarse_width: int = setting(32, 4, MAX_WIDTH, "of the coarse network")
    coarse_samples: int = setting(128, 2, MAX_SAMPLES, "evenly spaced on each ray, N_c")
    fine_samples: int = setting(5, 1, 16, "for each pivotal sample, N_s")
    most_fine_samples: int = setting(128, 1, MAX_SAMPLES, "on a ray; beyond it, each pivotal sample gets fewer")
    voxels: int = setting(128, 16, MAX_RESOLUTION, "momentum density voxels across each box, D_c", multiple=4)
    initial_density: float = setting(1.0, 1e-3, 1e3, "of those voxels, epsilon")
    momentum: float = setting(0.1, 1e-3, 1, "the share of a new density in a voxel's, beta")
    fine_momentum: float = setting(0.1, 0, 1, "the same for the fine network's densities, which keep thin parts valid")
    pivotal_threshold: float = setting(1e-4, 0, 0.5, "the weight above which a coarse sample is pivotal")

    def designs(self) -> tuple[Design, Design]:
        """The fine network's, and the coarse one's."""
        coarse = dataclasses.replace(
            self,
            layers=self.coarse_layers,
            width=self.coarse_width,
            skip=self.skip // 2,
            density_width=min(self.density_width, self.coarse_width),
            colour_width=min(self.colour_width, self.coarse_width),
        )
        return sine_design(self, harmonic=True), sine_design(coarse, harmonic=True)


class EfficientTrainer(RayTrainer):
    sampler: PivotalSampler

    def __init__(self, scene: EfficientScene, job: Job) -> None:
        self.settings, self.pivots = Settings(**scene.history.settings), 0.0
        super().__init__(scene, self.settings, job, scene.sampler.boxes)
        self.samples_per_ray = 2 * self.settings.coarse_samples
        self._impossible = ~job.bounds.possible_cells(job.space, self.settings.voxels)

    @property
    def figures(self) -> dict[str, float]:
        return {"valid samples": self.counts[0], "pivotal samples": self.pivots, "fine samples": self.counts[-1]}

    def plan(self, progress: float, steps: int) -> float:
        if _WARM_UP_STEPS <= steps < _WARM_UP_STEPS + self.burst:  # rays would take long to clear these, or never come
            self.sampler.voxels.masked_fill_(self._impossible, RULED_OUT)
        return super().plan(progress, steps)

    def remember(self, shard: Shard) -> None:
        super().remember(shard)
        for each, momentum in zip(shard.passes, (self.settings.momentum, self.settings.fine_momentum), strict=True):
            self.sampler.learn(each.tracer, momentum)

    def review(self) -> float:
        self.pivots = sum(int(shard.tracer.batch.tally[1]) for shard in self.shards) / (self.rays * len(self.shards))
        self.team.combine(self.sampler.voxels, "mean")
        return super().review()


def _defaults(job: Job) -> Settings:
    network, bounded, gpu = network_for(job), job.space.boxes == 1, devices.is_gpu(job.photos.device)
    detail = min(pixels_across(job.space, job.photos.cameras), 128 * job.effort**0.2)
    remedies = cautious_remedies(job)
    if not bounded:  # a far surface that the loss thins out gets no fine samples, and never returns
        remedies["distortion"] = 0.005
    return Settings(
        batch=3 * batch_for(job) // 2,
        coarse_layers=min(network["layers"] - 1, 4),
        coarse_width=min(network["width"], max(network["width"] // 2, 64 if gpu else 48)),
        colour_layers=0 if network["layers"] < 6 else 1,
        coarse_samples=16 * min(max(round(detail / 16), 4), 12),
        fine_samples=2 if job.effort < 4 else 3 if job.effort < 40 else 5,
        pivotal_threshold=1e-3 if job.effort > 40 else 0.01 if bounded else 3e-3,
        initial_density=1.0 if bounded else 0.1,  # what lies behind their first fog gets no fine samples
        voxels=16 * min(max(round(detail / 16 / (1 if bounded else 2)), 4), 24),
        **network,
        **remedies,
    )


def _scene(history: History, space: Space, weights: list[Tensor], device: torch.device) -> EfficientScene:
    settings = Settings(**history.settings)
    fine, coarse = (SineField(d, space, w, device) for d, w in zip(settings.designs(), weights, strict=True))
    plan = Pivoting(
        settings.coarse_samples, settings.pivotal_threshold, settings.fine_samples, settings.most_fine_samples
    )
    return VolumeScene(fine, PivotalSampler(fine, coarse, space, device, plan, settings.voxels), space, history, device)


def _create(history: History, job: Job) -> EfficientScene:
    settings, generator = Settings(**history.settings), torch.Generator().manual_seed(job.seed)
    weights = [design.initial_weights(generator) for design in settings.designs()]
    scene = _scene(history, job.space, weights, job.photos.device)
    scene.sampler.voxels.fill_(settings.initial_density)
    return scene


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> EfficientScene:
    fine, coarse = (settings := Settings(**history.settings)).designs()
    expect(tensors, "voxels", space.boxes, *[settings.voxels] * 3)  # before any are allocated
    weights = [stored_weights(tensors, fine), stored_weights(tensors, coarse, "coarse_weights")]
    scene = _scene(history, space, weights, device)
    scene.sampler.restore(tensors)
    return scene


def _stages(scene: EfficientScene, job: Job) -> list[Stage]:
    return [Stage(1, lambda: EfficientTrainer(scene, job))]


_PAPER = {"layers": 8, "width": 256, "skip": 4, "frequencies": 10, "coarse_layers": 4, "coarse_width": 128}
_PAPER |= {"density_width": 256, "colour_layers": 1, "colour_width": 256}
_PAPER |= {"coarse_samples": 128, "fine_samples": 5, "voxels": 384, "batch": 2**20, "most_rays": 4096}

METHOD = Method(
    "EfficientNeRF: valid and pivotal sampling, from momentum density voxels",
    Settings,
    _defaults,
    _create,
    _restore,
    _stages,
    paper={**_PAPER, "rate": 2e-3, "pivotal_threshold": 1e-4, "fine_momentum": 0},
)
