"""NGLOD (Takikawa et al. 2021): features at the corners of a sparse octree, summed over its levels.

Each level has a decoder of its own, and all are trained together.
"""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, clamp, vector
from rayloom.compute.mlp.network import MAX_WIDTH, Network, plain_network
from rayloom.encodings.sparse_voxels import NO_ROW, Corners, Gradients, SparseVoxels, Spots, interpolated, spot_of
from rayloom.errors import RayloomError
from rayloom.scene.model_file import expect
from rayloom.signals.fitting import FitJob, FitSettings, SignalMethod, Source
from rayloom.signals.regression import Decoder, Domain, Head, Pass, Regressor, Span
from rayloom.training.optimiser import Parameter, no_marks
from rayloom.training.settings import setting
from rayloom.volume.occupancy import halved, packed, unpacked

_INITIAL_DEVIATION = 0.01


@dataclass(frozen=True)
class Settings(FitSettings):
    levels: int = setting(5, 1, 7, "levels of detail; the first has 4 cells a side, and each next one twice as many")
    features: int = setting(16, 1, 64, "at each corner")
    width: int = setting(64, 4, MAX_WIDTH, "of each decoder's hidden layer")

    @property
    def side(self) -> int:
        return 2 << self.levels

    def network(self, domain: Domain) -> Network:
        """It reads the features, and the position with a 1 that stands in for biases."""
        return plain_network((self.features, 4), 1, self.width, domain.channels)


@kernel
def centre_positions(row: int, positions: Buffer, centred: Buffer) -> None:
    centred[row] = vector(2.0 * positions[row] - 1.0, 1.0)


@kernel
def add_level(
    row: int, corners: Corners, table: Buffer, positions: Buffer, spots: Spots, coarser: Buffer, sums: Buffer
) -> None:
    spots.corner[row], spots.share[row] = spot = spot_of(corners, clamp(2.0 * positions[row] - 1.0, -1.0, 1.0))
    features = interpolated(corners, table, spot)
    sums[row] = features if coarser is None else features + coarser[row]


@kernel
def mix_rows(row: int, first: Buffer, first_share: float, second: Buffer, second_share: float) -> None:
    first[row] = first_share * first[row] + second_share * second[row]


def _octree(cells: Tensor, levels: int) -> list[SparseVoxels]:
    grids = itertools.accumulate(range(levels - 1), lambda finer, _: halved(finer), initial=cells[None])
    return [SparseVoxels(grid.contiguous(), sky=False) for grid in grids][::-1]


class Octree(Regressor):
    """Its values are those of the level `detail`, counted from 1. A fraction blends two levels' values."""

    def __init__(
        self, domain: Domain, levels: Sequence[SparseVoxels], tables: Sequence[Tensor], decoders: Sequence[Decoder]
    ) -> None:
        super().__init__(domain, decoders)
        self.levels, self.detail = levels, float(len(levels))
        self.tables = [table.to(self.device, devices.compact_float(self.device)) for table in tables]

    def at_detail(self, level: float) -> "Octree":
        if not 1 <= level <= len(self.levels):
            raise RayloomError(f"there is no level of detail {level}; choose from 1 to {len(self.levels)}")
        coarser = copy.copy(self)
        coarser.detail = float(level)
        return coarser

    @property
    def cells(self) -> Tensor:
        return self.levels[math.floor(self.detail) - 1].cells[0]

    def bind(self, positions: Tensor, *, training: bool = False) -> Pass:
        return _OctreePass(self, positions, training=training)

    def tensors(self) -> dict[str, Tensor]:
        tables = {f"table{level}": table for level, table in enumerate(self.tables)}
        weights = {f"weights{level}": decoder.weights for level, decoder in enumerate(self.decoders)}
        return {"voxels": packed(self.levels[-1].cells)} | tables | weights

    @cached_property
    def _gradients(self) -> list[tuple[Tensor, Tensor]]:
        dtype = devices.gradient_float(self.device)
        return [(torch.zeros_like(table, dtype=dtype), no_marks(table)) for table in self.tables]

    @property
    def parameters(self) -> list[Parameter]:
        pairs = zip(self.tables, self._gradients, strict=True)
        return [*(Parameter(table, gradient, is_table=True) for table, (gradient, _) in pairs), *super().parameters]

    def collect(self, passes: Sequence["_OctreePass"]) -> None:  # type: ignore[override]
        for level, voxels in enumerate(self.levels):
            voxels.add_gradient([each.gradients(level) for each in passes], *self._gradients[level])
        super().collect(passes)


class _OctreePass(Pass):
    def __init__(self, octree: Octree, positions: Tensor, *, training: bool) -> None:
        rows, depth = len(positions), math.ceil(octree.detail)
        self.octree, self._centred = octree, positions.new_empty(rows, 4)
        super().__init__(positions, [Head(decoder, rows, self._centred) for decoder in octree.decoders[:depth]])
        self._spots = [Spots.zeros(rows, positions.device) for _ in range(depth)]
        self._decoded = self.heads if training else self.heads[math.floor(octree.detail) - 1 :]

    def encode(self, over: Span) -> None:
        centre_positions(over, self.positions, self._centred)
        coarser = None
        for voxels, table, spots, head in zip(
            self.octree.levels, self.octree.tables, self._spots, self.heads, strict=False
        ):
            add_level(over, voxels.corners, table, self.positions, spots, coarser, head.features)
            coarser = head.features

    def forward(self, over: Span) -> None:
        self.encode(over)
        for head in self._decoded:
            head.forward(over)
        if fraction := self.octree.detail % 1:
            mix_rows(over, self.values, fraction, self.heads[-2].values, 1 - fraction)

    def backward(self) -> None:
        """A level's features are part of every finer level's sum."""
        super().backward()
        for finer, head in itertools.pairwise(reversed(self.heads)):
            mix_rows(len(self.positions), head.d_features, 1.0, finer.d_features, 1.0)

    @cached_property
    def _rows(self) -> Tensor:
        return torch.arange(len(self.positions), dtype=torch.int32, device=self.positions.device)

    def gradients(self, level: int) -> Gradients:
        return Gradients(len(self._rows), self._rows, self._spots[level], self.heads[level].d_features)


def _defaults(job: FitJob) -> dict[str, float]:
    levels = min(6 if devices.is_gpu(job.source.device) else 5, max(job.source.resolution.bit_length() - 2, 1))
    return {"levels": levels, "batch": job.batch(), "rate": 4e-3}


def _create(settings: Settings, source: Source, generator: torch.Generator) -> Octree:
    cells, network = source.cells(settings.side), settings.network(source.domain)
    assert cells is not None
    levels = _octree(cells, settings.levels)
    tables = [_INITIAL_DEVIATION * torch.randn(len(v.places), settings.features, generator=generator) for v in levels]
    for table in tables:
        table[NO_ROW] = 0
    decoders = [Decoder(network, network.initial_weights(generator), source.device) for _ in levels]
    return Octree(source.domain, levels, tables, decoders)


def _restore(settings: Settings, domain: Domain, tensors: Mapping[str, Tensor], device: torch.device) -> Octree:
    cells, network = unpacked(tensors, "voxels", 1)[0], settings.network(domain)
    if len(cells) != settings.side:
        raise ValueError("its octree has the wrong depth")
    levels = _octree(cells.to(device), settings.levels)
    tables = [expect(tensors, f"table{n}", len(each.places), settings.features) for n, each in enumerate(levels)]
    decoders = [Decoder.stored(network, tensors, f"weights{level}", device) for level in range(len(levels))]
    return Octree(domain, levels, tables, decoders)


_PAPER = {"levels": 5, "features": 32, "width": 128, "batch": 512, "rate": 1e-3}

METHOD = SignalMethod(
    "NGLOD: a sparse octree of features, with levels of detail",
    Settings,
    _defaults,
    _create,
    _restore,
    {"mesh": _PAPER, "volume": _PAPER},
)
