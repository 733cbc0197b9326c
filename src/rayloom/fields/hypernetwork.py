"""A hypernetwork: a learned code for each moment, from which one hidden layer gives a change to a network's weights."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rayloom.compute import graphs
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, accumulate, clamp, dot, function, to_float, to_int, zeros_like
from rayloom.scene.model_file import expect
from rayloom.training.optimiser import Parameter

_CHUNKS = 256  # of the weights, whose gradients are summed side by side
_RATES = 1.0, 0.3, 0.2


class Layers(NamedTuple):
    """Or their gradients.

    Attributes:
        codes: (moments, features) at even times from 0 to 1; between two, they are mixed.
        first: (hidden, features).
        second: (weights, hidden).
    """

    codes: Buffer
    first: Buffer
    second: Buffer


class Moment(NamedTuple):
    """One pass through it. `time` is (1,), and `hidden` holds one row, which `units` gives one by one."""

    time: Buffer
    hidden: Buffer
    units: Buffer
    weights: Buffer


@function
def _between(time: float, moments: int) -> tuple[int, float]:
    place = clamp(time, 0.0, 1.0) * to_float(moments - 1)
    earlier = min(to_int(place), moments - 2)
    return earlier, place - to_float(earlier)


@function
def _code(layers: Layers, moments: int, time: float) -> Vector:
    earlier, share = _between(time, moments)
    return layers.codes[earlier] * (1.0 - share) + layers.codes[earlier + 1] * share


@kernel
def find_hidden(unit: int, layers: Layers, moments: int, moment: Moment) -> None:
    moment.units[unit] = max(dot(layers.first[unit], _code(layers, moments, moment.time[0])), 0.0)


@kernel
def generate_weights(index: int, layers: Layers, generated: int, base: Buffer, moment: Moment) -> None:
    moment.weights[index] = base[index] + (dot(layers.second[index], moment.hidden[0]) if index < generated else 0.0)


@kernel
def through_second(
    chunk: int, layers: Layers, generated: int, moment: Moment, d_weights: Buffer, d_second: Buffer, d_hidden: Buffer
) -> None:
    hidden = moment.hidden[0]
    summed = zeros_like(hidden)
    for index in range(chunk * generated // _CHUNKS, (chunk + 1) * generated // _CHUNKS):
        d_second[index] += d_weights[index] * hidden
        summed += d_weights[index] * layers.second[index]
    d_hidden[chunk] = summed


@kernel
def through_first(unit: int, layers: Layers, moments: int, moment: Moment, d_hidden: Buffer, d_layers: Layers) -> None:
    if moment.units[unit] > 0.0:
        slope, (earlier, share) = 0.0, _between(moment.time[0], moments)
        for chunk in range(_CHUNKS):
            slope += d_hidden[chunk, unit]
        d_layers.first[unit] += slope * _code(layers, moments, moment.time[0])
        accumulate(d_layers.codes, earlier, slope * (1.0 - share) * layers.first[unit])
        accumulate(d_layers.codes, earlier + 1, slope * share * layers.first[unit])


class Hypernetwork:
    """It changes the first `len(layers.second)` of a network's weights."""

    def __init__(self, layers: Layers, device: torch.device) -> None:
        self.layers = Layers._make(each.to(device, torch.float32) for each in layers)

    @classmethod
    def create(cls, shape: tuple[int, int, int, int], generator: torch.Generator, device: torch.device) -> Self:
        """`shape` is (moments, features, hidden, weights). Codes start as waves, so near times start alike."""
        moments, features, hidden, weights = shape
        turns = torch.rand(features, generator=generator) * moments / 6
        phases = torch.linspace(0, 1, moments)[:, None] * turns + torch.rand(features, generator=generator)
        first = torch.randn(hidden, features, generator=generator) * (4 / (features * hidden)) ** 0.5
        return cls(Layers(torch.sin(2 * torch.pi * phases), first, torch.zeros(weights, hidden)), device)

    @classmethod
    def restore(cls, shape: tuple[int, int, int, int], tensors: Mapping[str, Tensor], device: torch.device) -> Self:
        moments, features, hidden, weights = shape
        shapes = zip(Layers._fields, ((moments, features), (hidden, features), (weights, hidden)), strict=True)
        return cls(Layers._make(expect(tensors, f"hyper_{name}", *shape) for name, shape in shapes), device)

    def tensors(self) -> dict[str, Tensor]:
        return {f"hyper_{name}": tensor for name, tensor in self.layers._asdict().items()}

    def moment(self, time: float, base: Tensor) -> Moment:
        units = base.new_zeros(len(self.layers.first))
        moment = Moment(base.new_full((1,), time), units.view(1, -1), units, torch.empty_like(base))
        self.generate(moment, base)
        return moment

    def generate(self, moment: Moment, base: Tensor) -> None:
        """Fills the moment's weights, for its time."""
        find_hidden(len(moment.units), self.layers, len(self.layers.codes), moment)
        generate_weights(len(base), self.layers, len(self.layers.second), base, moment)

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [Parameter(each, torch.zeros_like(each), rate) for each, rate in zip(self.layers, _RATES, strict=True)]

    def backward(self, moment: Moment, d_weights: Tensor) -> None:
        """Adds to the parameters' gradients."""
        layers, d_layers = self.layers, Layers._make(parameter.gradient for parameter in self.parameters)
        d_hidden = d_weights.new_empty(_CHUNKS, len(moment.units))
        through_second(_CHUNKS, layers, len(layers.second), moment, d_weights, d_layers.second, d_hidden)
        arguments = layers, len(layers.codes), moment, d_hidden, d_layers
        graphs.each([arguments], lambda arguments: through_first(len(moment.units), *arguments))
