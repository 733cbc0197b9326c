"""DeRF (Rebain et al. 2021): a learned Voronoi diagram, with a small NeRF in each cell."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, exp
from rayloom.fields.many_networks import copies
from rayloom.fields.sine_field import SineField, network_for, sine_design, stored_weights
from rayloom.fields.voronoi import MAX_SITES, VoronoiField, imbalance
from rayloom.geometry.space import Space
from rayloom.methods import nerf
from rayloom.scene.model_file import expect
from rayloom.scene.scene import History
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Method, Stage, decayed, warmed
from rayloom.volume.compositing import SKY_STEP
from rayloom.volume.hierarchical import Division, HierarchicalSampler
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.painter import paint_layers
from rayloom.volume.tracer import Batch, Tracer
from rayloom.volume.volume_scene import VolumeScene

_WIDTH_SHARE = 0.45  # of the one network that the same budget could train
_LEAST_WEIGHT, _MOST_POINTS = 0.01, 4096
_SITE_RATE = 0.05  # of the content's spread, in one move


@dataclass(frozen=True)
class Settings(nerf.Settings):
    heads: int = setting(16, 2, MAX_SITES, "cells of the Voronoi diagram, each with a network")
    pilot: float = setting(0.2, 0.001, 0.999, "the share of the budget in which one network learns and the sites move")
    hardness: float = setting(30.0, 1, 1e9, "of the blend between cells at the end of that, from 1 at its start")


class PaintingSampler(HierarchicalSampler):
    """Frames are painted cell by cell. Training marches whole rays, which gives the same colours."""

    def tracer(self, *, rays: int, samples: int, unpruned: Occupancy | None = None) -> Tracer:
        tracer: Any = super().tracer(rays=rays, samples=samples, unpruned=unpruned)
        if unpruned is None:
            tracer.composite = lambda runs, _: paint_layers(runs, tracer.batch, tracer.shader.networks)
        return tracer


DerfScene = VolumeScene[VoronoiField, PaintingSampler]


@kernel
def weigh_samples(run: int, batch: Batch, weights: Buffer) -> None:
    place, light = batch.runs.place[run], 1.0
    for sample in range(place.y, place.z):
        step = batch.samples.step[sample]
        passing = light * exp(-batch.shading.density[sample] * step) if step < SKY_STEP else light
        weights[sample], light = light - passing, passing


def balanced(sites: Tensor, points: Tensor, weights: Tensor, hardness: float, rate: float) -> Tensor:
    """One move down the gradient of the imbalance. Lengths count in spreads of the content, whatever its size."""
    shares = weights / weights.sum()
    spread = float((shares @ (points - shares @ points).square().sum(1)).sqrt()) + 1e-6
    with torch.enable_grad():
        sites = sites.detach().requires_grad_()
        (slope,) = torch.autograd.grad(imbalance(points, weights, sites, hardness / spread), sites)
    return sites.detach() - rate * spread * slope / (slope.norm(dim=1, keepdim=True) + 1e-20)


class _Pilot(nerf.NerfTrainer):
    """One network learns the whole scene, while the sites move to share out what it shows. Every head is its copy."""

    burst = 4

    def __init__(self, scene: DerfScene, pilot: SineField, settings: Settings, job: Job) -> None:
        sampler = HierarchicalSampler(pilot, pilot, scene.space, scene.device, scene.sampler.division, 1.0)
        super().__init__(VolumeScene(pilot, sampler, scene.space, scene.history, scene.device), settings, job)
        self._heads, self._pilot, self._last_hardness, self._progress = scene.field, pilot, settings.hardness, 0.0

    def plan(self, progress: float, steps: int) -> float:
        self._progress = progress
        return super().plan(progress / 2, steps)  # the heads go on from where it ends, so its rate stays high

    def review(self) -> float:
        points, weights = self._visible()
        if len(points):
            hardness, rate = self._last_hardness**self._progress, _SITE_RATE * decayed(self._progress)
            self._heads.move(balanced(self._heads.sites, points, weights, hardness, rate))
        self._heads.weights.view(self._heads.count, -1).copy_(self._pilot.weights)
        self._heads.after_update()
        return super().review()

    def _visible(self) -> tuple[Tensor, Tensor]:
        """Of the last step's samples."""
        found = []
        for batch in (shard.tracer.batch for shard in self.shards):
            weights = torch.zeros_like(batch.samples.step)
            weigh_samples(batch.runs_used, batch, weights)
            seen = (weights > _LEAST_WEIGHT).nonzero().view(-1)
            found.append((batch.samples.position[seen], weights[seen]))
        points, weights = map(torch.cat, zip(*found, strict=True))
        stride = len(points) // _MOST_POINTS + 1
        return self.team.joined(points[::stride]), self.team.joined(weights[::stride])


class _Heads(nerf.NerfTrainer):
    schedule = staticmethod(warmed)


def _defaults(job: Job) -> Settings:
    """Each head sees only a part of the batch, so it has the rate of the one wide network, and twice its batch."""
    single, narrow = nerf.defaults(job), network_for(job, _WIDTH_SHARE)
    narrow |= {"batch": 2 * single.batch, "rate": single.rate}
    return Settings(**vars(single) | narrow)


def _scene(
    history: History, space: Space, sites: Tensor, heads: Tensor, pilot: Tensor, device: torch.device
) -> DerfScene:
    settings = Settings(**history.settings)
    design, division = sine_design(settings), Division(settings.coarse_samples, settings.fine_samples, blurs=False)
    field, coarse = VoronoiField(design, space, sites, heads, device), SineField(design, space, pilot, device)
    return VolumeScene(field, PaintingSampler(field, coarse, space, device, division, 1.0), space, history, device)


def _create(history: History, job: Job) -> DerfScene:
    settings, generator = Settings(**history.settings), torch.Generator().manual_seed(job.seed)
    pilot, sites = sine_design(settings).initial_weights(generator), torch.rand(settings.heads, 3, generator=generator)
    return _scene(history, job.space, 2 * sites - 1, copies(pilot, settings.heads), pilot, job.photos.device)


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> DerfScene:
    settings = Settings(**history.settings)
    sites, pilot = (
        expect(tensors, "sites", settings.heads, 3),
        stored_weights(tensors, sine_design(settings), "coarse_weights"),
    )
    return _scene(history, space, sites, expect(tensors, "weights", settings.heads * len(pilot)), pilot, device)


def _stages(scene: DerfScene, job: Job) -> list[Stage]:
    settings, pilot = Settings(**scene.history.settings), scene.sampler.coarse
    assert isinstance(pilot, SineField)
    return [
        Stage(settings.pilot, lambda: _Pilot(scene, pilot, settings, job)),
        Stage(1 - settings.pilot, lambda: _Heads(scene, settings, job), refines=True),
    ]


_PAPER = {**nerf.METHOD.paper, "frequencies": 12, "heads": 16, "pilot": 0.25, "hardness": 1e9, "rate": 1e-4}

METHOD = Method(
    "DeRF: a small NeRF in each cell of a Voronoi diagram", Settings, _defaults, _create, _restore, _stages, _PAPER
)
