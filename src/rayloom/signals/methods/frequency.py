"""Instant-NGP's baseline: sines in place of the hash, and a larger network."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer
from rayloom.compute.mlp.network import MAX_LAYERS, MAX_WIDTH, Network, plain_network
from rayloom.encodings.sines import Waves, sines
from rayloom.signals.fitting import FitJob, FitSettings, SignalMethod, Source
from rayloom.signals.regression import Decoder, Domain, Head, Pass, Regressor, Span
from rayloom.training.settings import setting


@dataclass(frozen=True)
class Settings(FitSettings):
    frequencies: int = setting(8, 1, 16, "octaves of sines")
    layers: int = setting(4, 1, MAX_LAYERS - 1, "hidden layers")
    width: int = setting(64, 4, MAX_WIDTH, "of the hidden layers")

    def network(self, domain: Domain) -> Network:
        return plain_network((2 * domain.dimensions * self.frequencies,), self.layers, self.width, domain.channels)


@kernel
def encode_with_sines(row: int, waves: Waves, positions: Buffer, features: Buffer) -> None:
    features[row] = sines(waves, positions[row])


class FrequencyRegressor(Regressor):
    def __init__(self, domain: Domain, frequencies: int, decoder: Decoder) -> None:
        super().__init__(domain, [decoder])
        self.waves = Waves.of(domain.dimensions, frequencies, self.device)

    def bind(self, positions: Tensor, *, training: bool = False) -> Pass:
        return _FrequencyPass(self, positions)

    def tensors(self) -> dict[str, Tensor]:
        return {"weights": self.decoders[0].weights}


class _FrequencyPass(Pass):
    def __init__(self, regressor: FrequencyRegressor, positions: Tensor) -> None:
        super().__init__(positions, [Head(regressor.decoders[0], len(positions))])
        self.waves = regressor.waves

    def encode(self, over: Span) -> None:
        encode_with_sines(over, self.waves, self.positions, self.heads[0].features)

    def backward(self) -> None:
        self.heads[0].backward(to_features=False)


def _defaults(job: FitJob) -> dict[str, float]:
    source = job.source
    finest = math.ceil(math.log2(max(source.resolution, 2))) if source.kind == "image" else 6
    layers = 6 if devices.is_gpu(source.device) else 4
    return {
        "frequencies": min(finest, 16),
        "layers": layers,
        "batch": job.batch(2),
        "rate": 5e-3 if source.kind == "image" else 2e-3,
    }


def _create(settings: Settings, source: Source, generator: torch.Generator) -> FrequencyRegressor:
    network = settings.network(source.domain)
    decoder = Decoder(network, network.initial_weights(generator), source.device)
    return FrequencyRegressor(source.domain, settings.frequencies, decoder)


def _restore(
    settings: Settings, domain: Domain, tensors: Mapping[str, Tensor], device: torch.device
) -> FrequencyRegressor:
    decoder = Decoder.stored(settings.network(domain), tensors, "weights", device)
    return FrequencyRegressor(domain, settings.frequencies, decoder)


_PAPER = {"layers": 8, "width": 128, "frequencies": 10, "rate": 3e-4, "batch": 2**18}

METHOD = SignalMethod(
    "Sines and a larger network",
    Settings,
    _defaults,
    _create,
    _restore,
    {"image": _PAPER, "mesh": _PAPER, "volume": _PAPER},
)
