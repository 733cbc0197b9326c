"""ACORN (Martel et al. 2021): a large encoder runs once for each block, and gives it a small grid of features.

Points interpolate that grid, and a tiny decoder gives their values. The blocks adapt to the error.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute import devices, graphs
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    accumulate,
    clamp,
    corner_products,
    dot,
    function,
    minimum,
    to_float,
    to_int,
    zeros_like,
)
from rayloom.compute.mlp.network import MAX_WIDTH, Network, plain_network
from rayloom.scene.model_file import expect
from rayloom.signals.fitting import FitJob, FitSettings, SignalMethod, Source
from rayloom.signals.partition import Block, Matters, adapted, block_numbers, even_blocks
from rayloom.signals.regression import Decoder, Domain, Head, Pass, Regressor, Span
from rayloom.training.optimiser import Parameter
from rayloom.training.settings import setting

_DEPTHS = {2: 10, 3: 6}  # the finest level, in each number of dimensions
_OCTAVES = 8
_ADAPTING = 0.4  # the share of the budget in which blocks change
_USUAL_SAMPLES = 150e6  # half a minute on two cores
_UNDEFINED = math.nan


@dataclass(frozen=True)
class Settings(FitSettings):
    blocks: int = setting(512, 8, 2**14, "the most blocks that are not pruned")
    grid: int = setting(8, 2, 64, "vertices along a block's side")
    features: int = setting(16, 1, 64, "at each vertex")
    encoder_layers: int = setting(2, 1, 8, "the encoder's hidden layers")
    encoder_width: int = setting(256, 4, 2048, "of those")
    width: int = setting(64, 4, MAX_WIDTH, "of the decoder's hidden layer")
    adaptations: int = setting(8, 0, 1000, "how often the integer program is solved")

    def encoder(self, domain: Domain) -> Network:
        inputs, outputs = (domain.dimensions + 1) * (2 * _OCTAVES + 1) + 1, self.features * self.grid**domain.dimensions
        return plain_network((inputs,), self.encoder_layers, self.encoder_width, outputs)

    def decoder(self, domain: Domain) -> Network:
        return plain_network((self.features,), 1, self.width, domain.channels)


class Blocks(NamedTuple):
    """The blocks that are not pruned, as kernels see them."""

    numbers: Buffer  # for each cell of the finest level; -1 in a pruned block
    side: int
    cell_strides: Vector
    stretch: Vector  # takes the domain to the unit square or cube
    across: Buffer  # for each block, how many of its size lie along an axis
    cells: Buffer
    grid: int
    vertices: int
    vertex_strides: Vector
    corners: Vector  # the rows of a grid cell's corners, from its first


@function
def _around(blocks: Blocks, position: Vector) -> tuple[int, Vector, Vector]:
    """A point's block, and the rows and the weights of the vertices around it."""
    unit = clamp(position * blocks.stretch, 0.0, 1.0)
    block = blocks.numbers[dot(minimum(to_int(unit * to_float(blocks.side)), blocks.side - 1), blocks.cell_strides)]
    some = max(block, 0)
    within = clamp(unit * blocks.across[some] - blocks.cells[some], 0.0, 1.0) * to_float(blocks.grid - 1)
    lowest = minimum(to_int(within), blocks.grid - 2)
    first, share = some * blocks.vertices + dot(lowest, blocks.vertex_strides), within - lowest
    return block, first + blocks.corners, corner_products(1.0 - share, share)


@kernel
def read_blocks(row: int, blocks: Blocks, grids: Buffer, positions: Buffer, owners: Buffer, features: Buffer) -> None:
    block, rows, weights = _around(blocks, positions[row])
    total = zeros_like(grids[0])
    if block >= 0:
        for corner in range(len(rows)):
            total += weights[corner] * grids[rows[corner]]
    owners[row], features[row] = block, total


@kernel
def blank_pruned(row: int, owners: Buffer, values: Buffer) -> None:
    if owners[row] < 0:
        values[row] = _UNDEFINED


@kernel
def add_to_blocks(
    row: int, blocks: Blocks, positions: Buffer, d_features: Buffer, thread: int, threads: int, d_grids: Buffer
) -> None:
    """Each block belongs to one of the CPU's threads."""
    block, rows, weights = _around(blocks, positions[row])
    if block >= 0 and block % threads == thread:
        for corner in range(len(rows)):
            accumulate(d_grids, rows[corner], weights[corner] * d_features[row])


class Acorn(Regressor):
    """`active` are the blocks that are not pruned."""

    uses_autograd = True

    def __init__(
        self, settings: Settings, domain: Domain, active: Sequence[Block], weights: Tensor, decoder: Decoder, room: int
    ) -> None:
        super().__init__(domain, [decoder])
        self.settings, self.encoder, self.weights = settings, settings.encoder(domain), weights.to(self.device).float()
        self.depth, dimensions = _DEPTHS[domain.dimensions], domain.dimensions
        powers, zeros = np.arange(dimensions), functools.partial(torch.zeros, device=self.device)
        self.blocks = Blocks(
            numbers=zeros(2 ** (self.depth * dimensions), dtype=torch.int32),
            side=2**self.depth,
            cell_strides=(2**self.depth) ** powers[::-1],
            stretch=1 / np.array(domain.extent),
            across=zeros(room),
            cells=zeros(room, dimensions),
            grid=settings.grid,
            vertices=settings.grid**dimensions,
            vertex_strides=settings.grid**powers,
            corners=(np.arange(2**dimensions)[:, None] >> powers & 1) @ settings.grid**powers,
        )
        self.grids = zeros(room * self.blocks.vertices, settings.features)
        self.arrange(active)

    def arrange(self, active: Sequence[Block]) -> None:
        self.active, count = active, len(active)
        rows = torch.tensor([(block.level, *block.cell) for block in active], device=self.device)
        levels, cells = rows[:, :1], rows[:, 1:]
        self.blocks.numbers.copy_(torch.from_numpy(block_numbers(active, self.domain.dimensions, self.depth).ravel()))
        self.blocks.across[:count], self.blocks.cells[:count] = 2.0 ** levels[:, 0], cells
        places = torch.cat([(cells + 0.5) / 2.0**levels, levels / self.depth], 1)
        angles = (places[..., None] * math.pi * 2.0 ** torch.arange(_OCTAVES, device=self.device)).flatten(1)
        self._rows, self._inputs = rows, torch.cat([places, angles.sin(), angles.cos(), places[:, :1] ** 0], 1)
        self.run_encoder()

    def _encode(self, weights: Tensor) -> Tensor:
        """Hidden layers are normalised. Otherwise a new block can switch off all of its units, and never learn."""
        values, layers = self._inputs, self.encoder.blocks
        for layer, matrix in zip(layers, weights.split([each.rows * each.columns for each in layers]), strict=True):
            values = values @ matrix.view(layer.rows, layer.columns).T
            if layer is not layers[-1]:
                values = torch.nn.functional.layer_norm(values, [layer.rows]).relu()
        return values.view(-1, self.settings.features)

    def run_encoder(self) -> None:
        self.grids[: len(self.active) * self.blocks.vertices] = self._encode(self.weights)

    @property
    def cells(self) -> Tensor | None:
        side = self.blocks.side
        return self.blocks.numbers.view(side, side, side) >= 0 if self.domain.dimensions == 3 else None

    def bind(self, positions: Tensor, *, training: bool = False) -> Pass:
        return _AcornPass(self, positions)

    def tensors(self) -> dict[str, Tensor]:
        return {"blocks": self._rows.int(), "encoder": self.weights, "weights": self.decoders[0].weights}


class LearningAcorn(Acorn):
    """Its `partition` is all the blocks, pruned ones too, and tiles the domain."""

    def __init__(self, settings: Settings, source: Source, weights: Tensor, decoder: Decoder) -> None:
        domain, depth = source.domain, _DEPTHS[source.domain.dimensions]
        wanted = source.cells(2**depth)
        cells = None if wanted is None else wanted.cpu().numpy()
        self.matters: Matters = functools.cache(lambda block: cells is None or bool(cells[block.within(depth)].any()))
        self.partition = even_blocks(domain.dimensions, depth, settings.blocks, self.matters)
        self._errors, self._adaptations = torch.zeros(settings.blocks + 1, device=source.device), 0
        super().__init__(
            settings, domain, list(filter(self.matters, self.partition)), weights, decoder, settings.blocks
        )

    def run_encoder(self) -> None:
        with torch.enable_grad():
            self._leaf = self.weights.detach().requires_grad_()
            self._encoded = self._encode(self._leaf)
        self.grids[: len(self._encoded)] = self._encoded.detach()

    @cached_property
    def _d_weights(self) -> Tensor:
        return torch.zeros_like(self.weights)

    @property
    def parameters(self) -> list[Parameter]:
        return [Parameter(self.weights, self._d_weights), *super().parameters]

    def collect(self, passes: Sequence[Pass]) -> None:
        d_grids, threads = torch.zeros_like(self._encoded), devices.workers(self.device)

        def add(thread: int) -> None:
            for each in passes:
                d_features = each.heads[0].d_features
                add_to_blocks(len(d_features), self.blocks, each.positions, d_features, thread, threads, d_grids)

        graphs.each(range(threads), add)
        self._d_weights += torch.autograd.grad(self._encoded, self._leaf, d_grids)[0]
        super().collect(passes)

    def after_update(self) -> None:
        super().after_update()
        self.run_encoder()

    def adapt(self, passes: Sequence["_AcornPass"], errors: Sequence[Tensor], progress: float) -> None:  # type: ignore[override]
        self._errors *= 0.75  # a block that is new must first be learnt
        for each, error in zip(passes, errors, strict=True):
            self._errors.index_add_(0, each.owners + 1, error)
        due = min(math.floor(progress / _ADAPTING * self.settings.adaptations), self.settings.adaptations)
        if due > self._adaptations:
            sums, self._adaptations = dict(zip(self.active, self._errors[1:].tolist(), strict=False)), due
            self.partition = adapted(self.partition, sums, self.depth, self.settings.blocks, self.matters)
            self.arrange(list(filter(self.matters, self.partition)))
            self._errors.zero_()


class _AcornPass(Pass):
    def __init__(self, acorn: Acorn, positions: Tensor) -> None:
        super().__init__(positions, [Head(acorn.decoders[0], len(positions))])
        self.acorn, self.owners = acorn, torch.zeros(len(positions), dtype=torch.int32, device=positions.device)

    def encode(self, over: Span) -> None:
        read_blocks(over, self.acorn.blocks, self.acorn.grids, self.positions, self.owners, self.heads[0].features)

    def forward(self, over: Span) -> None:
        super().forward(over)
        blank_pruned(over, self.owners, self.values)


def _defaults(job: FitJob) -> dict[str, float]:
    """The encoder is most of a step, and must learn every block: a small budget gets few, and few changes to them."""
    source, length = job.source, job.samples / _USUAL_SAMPLES
    blocks = min(max(round(256 * length**0.5), 64), 2048)
    common = {"rate": 4e-3, "encoder_width": 128 if length < 8 else 256, "adaptations": 3 if length < 8 else 8}
    if source.kind != "image":
        return common | {"batch": job.batch(2), "blocks": blocks, "grid": 5 if length < 8 else 8, "features": 8}
    grid = min(max(source.resolution // 16, 4), 32)
    return common | {"batch": job.batch(), "blocks": blocks // 2, "grid": grid, "features": 4 if length < 8 else 8}


def _create(settings: Settings, source: Source, generator: torch.Generator) -> LearningAcorn:
    encoder, decoder = settings.encoder(source.domain), settings.decoder(source.domain)
    weights = encoder.initial_weights(generator)
    return LearningAcorn(settings, source, weights, Decoder(decoder, decoder.initial_weights(generator), source.device))


def _restore(settings: Settings, domain: Domain, tensors: Mapping[str, Tensor], device: torch.device) -> Acorn:
    rows = expect(tensors, "blocks", len(tensors["blocks"]), domain.dimensions + 1).long().tolist()
    active = [Block(level, tuple(cell)) for level, *cell in rows]
    levels = range(_DEPTHS[domain.dimensions] + 1)
    if not 0 < len(active) <= settings.blocks or any(block.level not in levels for block in active):
        raise ValueError("its blocks are out of range")
    weights = expect(tensors, "encoder", settings.encoder(domain).size)
    decoder = Decoder.stored(settings.decoder(domain), tensors, "weights", device)
    return Acorn(settings, domain, active, weights, decoder, len(active))


_PAPER = {"encoder_layers": 4, "width": 64, "rate": 1e-3}
_SPACE = {**_PAPER, "encoder_width": 512, "features": 18, "grid": 12, "blocks": 1024, "adaptations": 100}

METHOD = SignalMethod(
    "ACORN: adaptive blocks, each with a grid that an encoder makes",
    Settings,
    _defaults,
    _create,
    _restore,
    {
        "image": {**_PAPER, "encoder_width": 256, "features": 16, "grid": 8, "blocks": 512, "adaptations": 200},
        "mesh": _SPACE,
        "volume": _SPACE,
    },
)
