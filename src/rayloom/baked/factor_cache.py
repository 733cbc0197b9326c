"""FastNeRF's two caches: sparse voxels with a density and colour components, and their weights for each direction.

Its rows and its walk are a NerfTree's, with the learned weights in place of harmonics 1 to 8 and no constant one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from rayloom.baked import harmonic_voxels, nerftree, volume
from rayloom.baked.cells import Cells
from rayloom.baked.direction_tables import DirectionTable, look_up, side_setting
from rayloom.baked.harmonic_voxels import DENSITY, ZERO
from rayloom.baked.survey import place_centres
from rayloom.baked.walking import DENSEST, Form
from rayloom.compute import devices
from rayloom.compute.language import Vector, function, spread, vector
from rayloom.geometry.rays import camera_rays
from rayloom.scene.scene import Scene
from rayloom.volume.volume_scene import VolumeScene

MAX_COMPONENTS = 8

_EXAMPLE_BLOCKS, _EXAMPLE_VIEWS, _EXAMPLE_PIXELS = 2048, 64, 8
_CLIPPED_SHARE, _FINEST_STEP, _RIDGE = 1e-3, 0.015, 1e-4


@runtime_checkable
class Factored(Protocol):
    def components(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The density (points,), and the components (points, basis, 3)."""

    def basis(self, directions: Tensor) -> Tensor:
        """(directions, basis) the weights whose product with the components is the logit of the colour."""


@dataclass(frozen=True)
class Settings(volume.Settings):
    directions: int = side_setting()


@function
def basis(form: Form, direction: Vector) -> Vector:
    weights = look_up(form.directions, direction)
    return spread(weights, vector(weights, weights, weights))


def _at_centres(field: Factored, cells: Cells, blocks: slice) -> tuple[Tensor, Tensor]:
    """The density for each voxel's length, and the components."""
    voxels = cells.voxels(blocks)
    positions = torch.empty(len(voxels), 3, device=cells.device)
    place_centres(len(voxels), voxels, cells.side, positions)
    density, components = field.components(positions)
    return density * ((2 << voxels[:, 0]) / cells.side), components


def _byte_basis(scene: VolumeScene[Any, Any], cells: Cells) -> Tensor:
    """The matrix that takes learned components to bytes about zero. Learned weights may nearly cancel, which would
    magnify rounding, so they are first made orthonormal over the directions that the cameras look in."""
    cameras = scene.history.viewpoints[:: -(-len(scene.history.viewpoints) // _EXAMPLE_VIEWS)]
    seen = [camera_rays(each.resized(_EXAMPLE_PIXELS, _EXAMPLE_PIXELS), scene.device).direction for each in cameras]
    weights = scene.field.basis(torch.cat(seen))
    variances, axes = torch.linalg.eigh((weights.T @ weights / len(weights)).cpu())
    whitening = (axes * (variances.clamp(min=0) + _RIDGE * variances[-1] + 1e-12).sqrt()).T.to(scene.device)
    stride = -(-len(cells.masks) // _EXAMPLE_BLOCKS)
    some = Cells(cells.side, cells.boxes, cells.places[::stride], cells.masks[::stride])
    sizes = (whitening @ _at_centres(scene.field, some, slice(None))[1]).abs().amax(2).quantile(1 - _CLIPPED_SHARE, 0)
    return whitening / (sizes / (ZERO - 1)).clamp(min=_FINEST_STEP)[:, None]


class FactorCache(volume.BakedVolume):
    summary = "FastNeRF: a cache of positions and one of directions, for a scene of that method"
    settings = Settings
    width, interpolated = harmonic_voxels.WIDTH, False
    rates = np.where(np.arange(width) // 4 == 3 * MAX_COMPONENTS // 4, 0, harmonic_voxels.RATES)
    table: DirectionTable

    @staticmethod
    def takes(scene: Scene) -> bool:
        return isinstance(scene, VolumeScene) and isinstance(scene.field, Factored)

    @staticmethod
    def filling(source: volume.Source) -> volume.Filling:
        scene, cells, side = source.scene, source.cells, Settings(**source.settings).directions
        to_bytes, at_once = _byte_basis(scene, cells), 2**13 if devices.is_gpu(scene.device) else 2**10
        from_bytes, unused = torch.linalg.inv(to_bytes.cpu()).to(scene.device), MAX_COMPONENTS - len(to_bytes)

        def parts() -> Iterator[Tensor]:
            for first in range(0, len(cells.masks), at_once):
                density, components = _at_centres(scene.field, cells, slice(first, first + at_once))
                rows = density.new_full((len(density), FactorCache.width), ZERO)
                rows[:, : 3 * len(to_bytes)] += (to_bytes @ components).flatten(1)
                rows[:, DENSITY] = 255 * (density / DENSEST) ** (1 / 8)
                yield rows.clamp_(0, 255)

        def weights(directions: Tensor) -> Tensor:
            return torch.nn.functional.pad(scene.field.basis(directions) @ from_bytes, (0, unused))

        return volume.Filling(parts(), DirectionTable.of(weights, side, scene.device).tensors())

    def adopt(self, tensors: Mapping[str, Tensor]) -> None:
        self.table = DirectionTable.restore(tensors, MAX_COMPONENTS, self.device)
        self.weights = self.table.tensors()

    def form_over(self, rows: Tensor) -> harmonic_voxels.Tree:
        walk, locate = nerftree.walk, nerftree.locate
        return harmonic_voxels.Tree(self.lattice, self.sky, rows, walk, locate, directions=self.table, basis=basis)
