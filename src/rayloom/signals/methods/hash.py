"""Instant-NGP for other signals (Müller et al. 2022, sections 5.1 to 5.3): the hash encoding and one tiny network."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.mlp.network import MAX_WIDTH, Network, plain_network
from rayloom.encodings.hash_grid import HashGrid
from rayloom.scene.model_file import expect
from rayloom.signals.fitting import FitJob, FitSettings, SignalMethod, Source
from rayloom.signals.regression import Decoder, Domain, Head, Pass, Regressor, Span
from rayloom.training.optimiser import Parameter
from rayloom.training.settings import setting

_SAMPLES_PER_PARAMETER, _PARAMETERS_PER_BATCH_SAMPLE = 12, 256
_FEW_PARAMETERS = 2**17  # not worth saving on
_LONG_RUN = 50e6  # samples: ten seconds on two cores


@dataclass(frozen=True)
class Settings(FitSettings):
    levels: int = setting(8, 1, 32, "hash levels, L")
    features: int = setting(2, 1, 8, "features in each level, F")
    log2_entries: int = setting(16, 3, 25, "table rows for each level, as a power of two, T")
    coarsest: int = setting(16, 2, 2**20, "vertices across the coarsest level")
    finest: int = setting(512, 2, 2**20, "vertices across the finest level")
    layers: int = setting(2, 1, 8, "hidden layers")
    width: int = setting(32, 4, MAX_WIDTH, "of the hidden layers")

    def hash_grid(self, domain: Domain) -> HashGrid:
        names = ("levels", "features", "log2_entries", "coarsest", "finest")
        return HashGrid(domain.dimensions, height=domain.extent[-1], **{name: getattr(self, name) for name in names})

    def network(self, domain: Domain) -> Network:
        return plain_network((self.levels * self.features,), self.layers, self.width, domain.channels)

    def size(self, domain: Domain) -> int:
        return self.hash_grid(domain).shape[0] * self.features + self.network(domain).size


class HashRegressor(Regressor):
    def __init__(self, domain: Domain, grid: HashGrid, table: Tensor, decoder: Decoder) -> None:
        super().__init__(domain, [decoder])
        self.grid, self.table = grid, self._zeros(table, devices.compact_float(self.device)).copy_(table)

    def _zeros(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        return devices.large_zeros(*like.shape, dtype=dtype, device=self.device)

    def bind(self, positions: Tensor, *, training: bool = False) -> Pass:
        return _HashPass(self, positions)

    def tensors(self) -> dict[str, Tensor]:
        return {"table": self.table, "weights": self.decoders[0].weights}

    @cached_property
    def _d_table(self) -> Tensor:
        return self._zeros(self.table, devices.gradient_float(self.device))

    @property
    def parameters(self) -> list[Parameter]:
        return [Parameter(self.table, self._d_table, is_table=True), *super().parameters]

    def collect(self, passes: Sequence[Pass]) -> None:
        batches = [(len(each.positions), each.positions, None, each.heads[0].d_features) for each in passes]
        self.grid.add_table_gradient(batches, self._d_table)
        super().collect(passes)


class _HashPass(Pass):
    def __init__(self, regressor: HashRegressor, positions: Tensor) -> None:
        super().__init__(positions, [Head(regressor.decoders[0], len(positions))])
        self.regressor = regressor

    def encode(self, over: Span) -> None:
        self.regressor.grid.encode(over, self.regressor.table, self.positions, self.heads[0].features)


def _for_an_image(job: FitJob, settings: Settings) -> Settings:
    """The largest table that is at most half of the picture, and that the budget can fill."""
    side, domain = job.source.resolution, job.source.domain
    most = min(side**2 * domain.extent[1] * domain.channels / 2, job.samples / _SAMPLES_PER_PARAMETER)
    most = max(most, _FEW_PARAMETERS)
    for log2_entries in range(24, 4, -1):
        dense = math.sqrt(2**log2_entries / domain.extent[1])  # the finest level that has no collisions
        coarsest, finest = (min(max(round(each), 2), 2**20) for each in (min(side / 8, dense), min(side, 16 * dense)))
        settings = replace(settings, log2_entries=log2_entries, coarsest=coarsest, finest=finest)
        if settings.size(domain) <= most:
            break
    return settings


def _defaults(job: FitJob) -> dict[str, float]:
    source, gpu = job.source, devices.is_gpu(job.source.device)
    settings = Settings(width=64 if gpu else 32, rate=0.005 if source.kind == "mesh" else 0.01)
    if source.kind == "image":
        settings = _for_an_image(job, settings)
    else:
        finest, log2_entries = (1024, 19) if gpu else (512, 18 if job.samples > _LONG_RUN else 16)
        settings = replace(settings, finest=max(min(source.resolution, finest), 16), log2_entries=log2_entries)
    # Every step sweeps the whole table, which must not take longer than the samples do.
    batch = max(job.batch(), min(settings.size(source.domain) // _PARAMETERS_PER_BATCH_SAMPLE, 2**22))
    return vars(replace(settings, batch=batch))


def _create(settings: Settings, source: Source, generator: torch.Generator) -> HashRegressor:
    grid, network = settings.hash_grid(source.domain), settings.network(source.domain)
    decoder = Decoder(network, network.initial_weights(generator), source.device)
    return HashRegressor(source.domain, grid, grid.initial_table(generator), decoder)


def _restore(settings: Settings, domain: Domain, tensors: Mapping[str, Tensor], device: torch.device) -> HashRegressor:
    grid, decoder = settings.hash_grid(domain), Decoder.stored(settings.network(domain), tensors, "weights", device)
    return HashRegressor(domain, grid, expect(tensors, "table", *grid.shape), decoder)


_PAPER = {"levels": 16, "features": 2, "coarsest": 16, "layers": 2, "width": 64, "batch": 2**18}
_SPACE = {**_PAPER, "log2_entries": 19, "finest": 2048, "rate": 1e-4}

METHOD = SignalMethod(
    "Instant-NGP: a hash grid and a tiny network",
    Settings,
    _defaults,
    _create,
    _restore,
    {"image": {**_PAPER, "log2_entries": 24, "rate": 1e-2}, "mesh": _SPACE, "volume": _SPACE},
)
