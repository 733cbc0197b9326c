"""What the methods have in common: an encoding of points, and small networks that decode it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.mlp.choice import evaluator
from rayloom.compute.mlp.network import Network
from rayloom.errors import RayloomError
from rayloom.scene.model_file import expect
from rayloom.training.optimiser import Parameter, drain

Span = int | Tensor

NO_DETAIL = "only a model of the method nglod has levels of detail; leave out --detail"

_CPU_POINTS, _GPU_POINTS = 2**15, 2**21


class Domain(NamedTuple):
    """A signal has `channels` values at each point from the origin up to `extent`, whose first number is 1."""

    extent: tuple[float, ...]
    channels: int

    @property
    def dimensions(self) -> int:
        return len(self.extent)


class Decoder:
    """A fused network with its weights."""

    def __init__(self, network: Network, weights: Tensor, device: torch.device) -> None:
        self.network, self.weights = network, weights.to(device, torch.float32)
        self.evaluator = evaluator(network, self.weights)
        self.evaluator.load()

    @classmethod
    def stored(cls, network: Network, tensors: Mapping[str, Tensor], name: str, device: torch.device) -> Self:
        return cls(network, expect(tensors, name, network.size), device)

    @cached_property
    def parameter(self) -> Parameter:
        return Parameter(self.weights, torch.zeros_like(self.weights))


class Head:
    """A decoder on fixed buffers. Its first input is `features`."""

    def __init__(self, decoder: Decoder, rows: int, *other_inputs: Tensor) -> None:
        device, self.decoder = decoder.weights.device, decoder
        self.features = torch.empty(rows, decoder.network.inputs[0], dtype=devices.compact_float(device), device=device)
        self.values = torch.empty(rows, decoder.network.outputs[0].width, device=device)
        self._inputs = (self.features, *other_inputs)

    @cached_property
    def d_values(self) -> Tensor:
        return torch.empty_like(self.values)

    @cached_property
    def d_features(self) -> Tensor:
        return torch.empty_like(self.features)

    @cached_property
    def _d_weights(self) -> Tensor:
        return torch.zeros_like(self.decoder.weights)

    def forward(self, over: Span) -> None:
        self.decoder.evaluator.forward(over, self._inputs, (self.values,))

    def backward(self, *, to_features: bool) -> None:
        d_inputs = (self.d_features if to_features else None, *(None for _ in self._inputs[1:]))
        self.decoder.evaluator.backward(
            len(self.values), None, self._inputs, (self.d_values,), d_inputs, self._d_weights
        )

    def hand_in(self) -> None:
        drain(self._d_weights, self.decoder.parameter.gradient)


class Pass(ABC):
    """A regressor on fixed buffers. Training fits every head to the signal; the last one's values are the result."""

    def __init__(self, positions: Tensor, heads: Sequence[Head]) -> None:
        self.positions, self.heads, self.values = positions, heads, heads[-1].values

    @abstractmethod
    def encode(self, over: Span) -> None:
        """Fills the heads' inputs."""

    def forward(self, over: Span) -> None:
        self.encode(over)
        for head in self.heads:
            head.forward(over)

    def backward(self) -> None:
        """From the heads' `d_values`, for all rows."""
        for head in self.heads:
            head.backward(to_features=True)


class Regressor(ABC):
    """A trainable function from the points of a domain to values."""

    uses_autograd = False

    def __init__(self, domain: Domain, decoders: Sequence[Decoder]) -> None:
        self.domain, self.decoders, self.device = domain, decoders, decoders[0].weights.device
        self.recordable = all(decoder.evaluator.recordable for decoder in decoders)

    @abstractmethod
    def bind(self, positions: Tensor, *, training: bool = False) -> Pass:
        """`positions` is (rows, dimensions)."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]: ...

    @property
    def size(self) -> int:
        """How many numbers it learns."""
        return sum(tensor.numel() for tensor in self.tensors().values() if tensor.is_floating_point())

    @property
    def cells(self) -> Tensor | None:
        """(side, side, side), true where it is defined; None if that is everywhere."""
        return None

    @property
    def parameters(self) -> list[Parameter]:
        return [decoder.parameter for decoder in self.decoders]

    def at_detail(self, level: float) -> "Regressor":
        raise RayloomError(NO_DETAIL)

    def collect(self, passes: Sequence[Pass]) -> None:
        """Adds what their `backward` found to the parameters' gradients."""
        for each in passes:
            for head in each.heads:
                head.hand_in()

    def after_update(self) -> None:
        for decoder in self.decoders:
            decoder.evaluator.load()

    def adapt(self, passes: Sequence[Pass], errors: Sequence[Tensor], progress: float) -> None:  # noqa: B027
        """Between bursts of steps, it sees the last one's error at each position."""

    def __call__(self, points: Tensor) -> Tensor:
        """(points, channels). A point beyond the domain is taken at its edge."""
        values = points.new_empty(len(points), self.domain.channels)
        rows = min(_GPU_POINTS if devices.is_gpu(self.device) else _CPU_POINTS, max(len(points), 1))
        bound = self.bind(points.new_empty(rows, self.domain.dimensions))
        extent = points.new_tensor(self.domain.extent)
        for part, result in zip(points.split(rows), values.split(rows), strict=True):
            torch.minimum(part, extent, out=bound.positions[: len(part)])
            bound.forward(len(part))
            result.copy_(bound.values[: len(part)])
        return values
