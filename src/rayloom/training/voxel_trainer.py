"""Progressive training of sparse voxels: they are pruned within each stage, and split in eight between two."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.team import Team
from rayloom.errors import RayloomError
from rayloom.geometry.space import Space
from rayloom.progress import log
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Field
from rayloom.scene.scene import History
from rayloom.training.ray_trainer import RayTrainer
from rayloom.training.settings import setting
from rayloom.training.stages import Job, Stage
from rayloom.training.volume_settings import RaySettings
from rayloom.volume.marcher import CUTOFF, Marcher
from rayloom.volume.marching import MAX_STEPS_ACROSS
from rayloom.volume.occupancy import MAX_RESOLUTION, Occupancy
from rayloom.volume.pruning import dense_cells
from rayloom.volume.volume_scene import VolumeScene

VoxelScene = VolumeScene[Any, Marcher]  # its field has a `table`, and can be `subdivided`

MOST_VOXEL_PLACES = 2**28

_BYTES_PER_VALUE, _MEMORY_SHARE = 10, 0.5  # with its gradient and the optimiser's state
_PRUNINGS = 3  # in each stage, the last at its end
_FIRST_PRUNING = 200  # steps


@dataclass(frozen=True)
class VoxelSettings(RaySettings):
    voxels: int = setting(12, 4, MAX_RESOLUTION, "across each box, at first", multiple=4)
    subdivisions: int = setting(3, 0, 6, "how often each voxel is split in eight")
    steps_per_voxel: float = setting(4.0, 0.5, 16, "samples along a voxel's width")
    threshold: float = setting(2.0, 0, 1e3, "a voxel is pruned if its density stays below this")
    probes: int = setting(3, 2, 16, "points along each side of a voxel, at which its density is looked at")
    cutoff: float = setting(
        CUTOFF, 0, 0.5, "a ray ends when less than this share of its light is left; 0 never ends one"
    )

    def check(self, space: Space) -> None:
        most = min(MAX_RESOLUTION, int((MOST_VOXEL_PLACES / (space.boxes + space.sky)) ** (1 / 3)))
        if (side := self.voxels << self.subdivisions) > most:
            fitting = (most >> self.subdivisions) // 4 * 4
            raise RayloomError(f"{side} voxels across are too many for this space; add --set voxels={fitting}")


def marcher_for(field: Field, cells: Tensor, settings: VoxelSettings, space: Space) -> Marcher:
    """Its cells are the voxels, so a ray is sampled evenly in those that it crosses, and nowhere else."""
    side = cells.shape[1]
    step = 2 / min(side * settings.steps_per_voxel, MAX_STEPS_ACROSS)
    marcher = Marcher(field, space, cells.device, resolution=side, step=step, cutoff=settings.cutoff)
    marcher.occupancy.assign(cells)
    return marcher


def voxel_scene(field: Any, settings: VoxelSettings, space: Space, history: History) -> VoxelScene:
    cells = field.table.voxels.cells
    return VolumeScene(field, marcher_for(field, cells, settings, space), space, history, cells.device)


class VoxelTrainer(RayTrainer):
    """One stage, which covers the shares from `span[0]` to `span[1]` of the budget.

    A pruned voxel keeps its values until the stage ends, so scouts can bring it back.
    """

    def __init__(self, scene: VoxelScene, settings: VoxelSettings, job: Job, span: tuple[float, float]) -> None:
        self.scene, self.settings, self.span, self.cells = scene, settings, span, scene.field.table.voxels.cells
        unpruned = Occupancy(self.cells.shape[1], job.space.boxes, scene.device)
        unpruned.assign(self.cells)
        super().__init__(scene, settings, job, unpruned, torch.zeros_like(self.cells, dtype=torch.uint8).view(-1))
        self._prunings, self.progress = 0, span[0]
        self.samples_per_ray = (1 + job.space.boxes / 2) * 2 / scene.sampler.spacing  # while none of them ends early
        rehearsal = self.cells.new_ones(1, 4, 4, 4)  # compiles pruning's kernels before the clock starts
        dense_cells(self.density, rehearsal, 2, settings.threshold)

    def density(self, positions: Tensor) -> Tensor:
        return self.scene.field.density(positions)

    @property
    def hit(self) -> Tensor:
        """The voxels in which a sample has stopped light since the last pruning."""
        return self.shaping.hits.view(self.cells.shape) > 0

    def plan(self, progress: float, steps: int) -> float:
        if self._prunings < int(progress * _PRUNINGS) < _PRUNINGS and steps >= _FIRST_PRUNING:
            self._prunings = int(progress * _PRUNINGS)
            self.scene.sampler.occupancy.assign(self.pruned())
            self.shaping.hits.zero_()
        first, end = self.span
        self.progress = first + min(progress, 1) * (end - first)
        return super().plan(self.progress, steps)

    def pruned(self) -> Tensor:
        """Probes miss thin parts, which training's own samples do not."""
        occupied, hit = self.scene.sampler.occupied() & self.cells, self.hit & self.cells
        if not (doubtful := occupied & ~hit).any():
            return occupied | hit
        return hit | dense_cells(self.density, doubtful, self.settings.probes, self.settings.threshold)

    def survivors(self) -> Tensor:
        """The voxels that the next stage splits."""
        return self.pruned() if self._steps >= _FIRST_PRUNING else self.cells

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"prunings": torch.tensor([self._prunings])}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self._prunings = int(expect(state, "prunings", 1))


def _subdivide(scene: VoxelScene, team: Team, kept: Tensor, settings: VoxelSettings) -> None:
    kept = team.combine(kept.clone(), "max")  # unlike processors round differently
    needed = 8 * int(kept.sum()) * scene.field.table.values.shape[1] * _BYTES_PER_VALUE
    if any(team.numbers(needed > _MEMORY_SHARE * devices.memory(scene.device))):
        log.warning("the voxels stay %d across, since finer ones would take %.1f GB", kept.shape[1], needed / 1e9)
        return
    scene.field = scene.field.subdivided(kept)
    scene.sampler = marcher_for(scene.field, scene.field.table.voxels.cells, settings, scene.space)


def voxel_stages(
    scene: VoxelScene, settings: VoxelSettings, trainer: Callable[[tuple[float, float]], VoxelTrainer]
) -> list[Stage]:
    """Their shares grow as squares, which gives NSVF's 5,000, 25,000 and 75,000 of 150,000 steps."""
    shares = [(level + 1) ** 2 for level in range(settings.subdivisions + 1)]
    marks = [share / sum(shares) for share in itertools.accumulate(shares, initial=0)]
    latest: list[VoxelTrainer] = []

    def start(level: int) -> VoxelTrainer:
        learned = latest[0].state() if latest else None
        if latest:  # otherwise training begins or resumes here
            _subdivide(scene, latest[0].team, latest.pop().survivors(), settings)
        latest.append(trainer((marks[level], marks[level + 1])))
        if learned:
            latest[0].take_over(learned)
        return latest[0]

    return [Stage(share, functools.partial(start, level), refines=level > 0) for level, share in enumerate(shares)]
