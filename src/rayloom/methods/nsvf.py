"""Neural Sparse Voxel Fields (Liu, Gu, Lin, Chua and Theobalt, 2020).

Embeddings at the corners of voxels are read by one network. Rays are sampled only in the voxels that they cross, and
end early. Training prunes the voxels and splits them. If the photographs have times, a hypernetwork changes the
network's trunk from moment to moment.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, to_int
from rayloom.compute.mlp.choice import evaluator
from rayloom.encodings.sparse_voxels import SparseVoxels
from rayloom.fields.embedding_field import EmbeddingField
from rayloom.fields.hypernetwork import Hypernetwork
from rayloom.fields.networks import Design, NetworkSettings
from rayloom.fields.sine_field import stored_weights
from rayloom.fields.voxel_table import VoxelTable
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import History
from rayloom.training.bounds import pixels_across
from rayloom.training.settings import setting
from rayloom.training.shards import Shard
from rayloom.training.stages import Job, Method, Stage
from rayloom.training.surfaces import cells_on_surfaces, has_surfaces
from rayloom.training.volume_settings import batch_for, cautious_remedies, remedies
from rayloom.training.voxel_trainer import (
    VoxelScene,
    VoxelSettings,
    VoxelTrainer,
    marcher_for,
    voxel_scene,
    voxel_stages,
)
from rayloom.volume.marcher import Marcher
from rayloom.volume.volume_scene import VolumeScene

_FIRST_DEVIATION = 0.05
_PROBED_MOMENTS = 8
_VIEWS_PER_MOMENT = 4


@dataclass(frozen=True)
class Settings(NetworkSettings, VoxelSettings):
    features: int = setting(16, 8, 32, "in each corner's embedding", multiple=8)
    transparency: float = setting(3e-3, 0, 1, "the weight of the loss that makes rays either clear or opaque")
    moments: int = setting(0, 0, 1024, "learned codes, at even times; with fewer than 2 the scene is still")
    code_features: int = setting(32, 1, 128, "in each code")
    hyper_width: int = setting(16, 1, 256, "of the hypernetwork's hidden layer")

    @property
    def design(self) -> Design:
        return Design(self, plain=self.features, encoded=self.features)

    @property
    def hyper_shape(self) -> tuple[int, int, int, int]:
        return self.moments, self.code_features, self.hyper_width, self.design.trunk_size


class MovingScene(VolumeScene[EmbeddingField, Marcher]):
    """All moments share the voxels and their embeddings. Its own field has only the weights that they start from."""

    moves = True

    def __init__(self, still: VoxelScene, hypernetwork: Hypernetwork) -> None:
        super().__init__(still.field, still.sampler, still.space, still.history, still.device)
        self.hypernetwork = hypernetwork
        self._latest: tuple[tuple[float, int], VoxelScene] | None = None

    def field_at(self, time: float) -> EmbeddingField:
        weights = self.hypernetwork.moment(time, self.field.weights).weights
        return EmbeddingField(self.field.design, self.space, weights, self.field.table)

    def at(self, time: float) -> VoxelScene:
        if self._latest is None or self._latest[0] != (time, self.history.steps):
            cameras = [dataclasses.replace(camera, time=None) for camera in self.history.cameras]
            settings = self.history.settings | {"moments": 0}
            history = dataclasses.replace(self.history, settings=settings, cameras=cameras, altered=True)
            field = self.field_at(time)
            marcher = marcher_for(field, self.sampler.occupied(), Settings(**settings), self.space)
            self._latest = (time, history.steps), VolumeScene(field, marcher, self.space, history, self.device)
        return self._latest[1]

    def trace(self, rays: Rays) -> Pixels:
        return self.at(0).trace(rays)

    def normals(self, points: Tensor, directions: Tensor) -> Tensor:
        return self.at(0).normals(points, directions)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self.hypernetwork.tensors()


class NsvfTrainer(VoxelTrainer):
    settings: Settings

    def __init__(self, scene: VoxelScene, job: Job, span: tuple[float, float]) -> None:
        super().__init__(scene, Settings(**scene.history.settings), job, span)

    def plan(self, progress: float, steps: int) -> float:
        rate = super().plan(progress, steps)
        self.source.transparency.fill_(self.settings.transparency * min(4 * self.progress, 1))  # fog must form first
        return rate


@kernel
def note_time(_: int, rays: Rays, times: Buffer, time: Buffer) -> None:
    time[0] = times[to_int(rays.condition[0])]


class MovingTrainer(NsvfTrainer):
    """Each part of a batch comes from one photograph, and runs the network of its moment."""

    scene: MovingScene
    fewest_shards, rays_per_view = 4, 2**30

    def __init__(self, scene: MovingScene, job: Job, span: tuple[float, float]) -> None:
        super().__init__(scene, job, span)
        field, self.hypernetwork = scene.field, scene.hypernetwork
        self.parameters = [*self.parameters, *self.hypernetwork.parameters]
        self._times = torch.tensor([camera.time or 0.0 for camera in job.photos.cameras], device=scene.device)
        self._moments = {shard: self.hypernetwork.moment(0, field.weights) for shard in self.shards}
        self._shaders: dict[Shard, Any] = {shard: shard.tracer.shader for shard in self.shards}
        for shard, moment in self._moments.items():
            self._shaders[shard].network = evaluator(field.design.network(), moment.weights)

    def density(self, positions: Tensor) -> Tensor:
        """The most at any of several moments."""
        times = torch.linspace(0, 1, min(self.settings.moments, _PROBED_MOMENTS)).tolist()
        return torch.stack([self.scene.field_at(time).density(positions) for time in times]).amax(0)

    def after_drawing(self, shard: Shard) -> None:
        note_time(1, shard.tracer.batch.rays, self._times, self._moments[shard].time)
        self.hypernetwork.generate(self._moments[shard], self.scene.field.weights)
        self._shaders[shard].network.load()

    def collect(self) -> None:
        for shard, moment in self._moments.items():
            self.hypernetwork.backward(moment, self._shaders[shard].d_weights)
        super().collect()


def _defaults(job: Job) -> Settings:
    bounded, gpu, photos = job.space.boxes == 1, devices.is_gpu(job.photos.device), job.photos
    share = (1 if bounded else 0.5) * (0.42 if photos.moving else 1)  # what moves fills many more voxels
    side = min(0.8 * pixels_across(job.space, photos.cameras), 192 * job.effort**0.15 * share)
    side, large = min(max(side, 32), 384 if bounded else 192), gpu or job.effort > 4
    subdivisions = 1 if has_surfaces(job) else 2 if side < 80 else 3
    times = len({camera.time for camera in photos.cameras})
    moments = max(min(times, len(photos.cameras) // _VIEWS_PER_MOMENT, 32), 2) if photos.moving else 0
    return Settings(
        batch=(2 if gpu else 3) * batch_for(job),
        voxels=4 * round(side / (4 << subdivisions)),
        subdivisions=subdivisions,
        steps_per_voxel=3.0 if large else 2.0,
        layers=2 if large or photos.moving else 1,
        width=64,
        frequencies=1,
        colour_layers=2 if large else 1,
        colour_width=64 if large else 32,
        direction_frequencies=2,
        moments=moments,
        **(cautious_remedies(job) | {"exposure": 0.0} if photos.moving else remedies(job)),
    )


def _create(history: History, job: Job) -> VoxelScene:
    (settings := Settings(**history.settings)).check(job.space)
    generator, device = torch.Generator().manual_seed(job.seed), job.photos.device
    side = settings.voxels
    cells = cells_on_surfaces(job, side) if has_surfaces(job) else job.bounds.possible_cells(job.space, side)
    voxels = SparseVoxels(cells, sky=job.space.sky)
    embeddings = _FIRST_DEVIATION * torch.randn(len(voxels.places), settings.features, generator=generator)
    weights = settings.design.initial_weights(generator)
    field = EmbeddingField(settings.design, job.space, weights, VoxelTable(voxels, embeddings))
    scene = voxel_scene(field, settings, job.space, history)
    if settings.moments < 2:
        return scene
    return MovingScene(scene, Hypernetwork.create(settings.hyper_shape, generator, device))


def _restore(history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> VoxelScene:
    settings = Settings(**history.settings)
    table = VoxelTable.restore(tensors, space, settings.features, device)
    field = EmbeddingField(settings.design, space, stored_weights(tensors, settings.design), table)
    scene = voxel_scene(field, settings, space, history)
    scene.sampler.restore(tensors)
    if settings.moments < 2:
        return scene
    return MovingScene(scene, Hypernetwork.restore(settings.hyper_shape, tensors, device))


def _stages(scene: Any, job: Job) -> list[Stage]:
    trainer = MovingTrainer if scene.moves else NsvfTrainer
    return voxel_stages(scene, Settings(**scene.history.settings), lambda span: trainer(scene, job, span))


_PAPER = {"features": 32, "frequencies": 6, "layers": 3, "width": 256, "density_width": 128, "colour_layers": 4}
_PAPER |= {"colour_width": 256, "direction_frequencies": 4, "code_features": 96, "hyper_width": 256}
_PAPER |= {"voxels": 12, "subdivisions": 3, "steps_per_voxel": 8, "probes": 16, "batch": 2**18, "most_rays": 8192}

METHOD = Method(
    "NSVF: embeddings in sparse voxels that prune and split themselves; it learns motion too",
    Settings,
    _defaults,
    _create,
    _restore,
    _stages,
    paper={**_PAPER, "rate": 1e-3, "threshold": 4.85},
    takes_surface=True,
)
