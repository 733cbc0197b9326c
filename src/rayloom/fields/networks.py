"""Fields whose density and colour come from one network, which reads some values and their sines."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, absolute, exp, function, largest, vector
from rayloom.compute.mlp.choice import evaluator
from rayloom.compute.mlp.groups import Over
from rayloom.compute.mlp.network import MAX_WIDTH, Activation, Layer, Network, Output
from rayloom.encodings.sines import Waves, sines
from rayloom.geometry.harmonics import COLOUR_COEFFICIENTS, harmonic_sum, harmonic_sum_backward
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Samples, Shading
from rayloom.training.optimiser import Parameter, drain
from rayloom.training.settings import setting
from rayloom.volume.tracer_gradient import SampleGradients

NESTED_UNIT = 0.15  # at a density of one, the fog around a camera would hide a large scene


@dataclass(frozen=True)
class NetworkSettings:
    layers: int = setting(4, 1, 12, "in the trunk")
    width: int = setting(64, 4, MAX_WIDTH, "of the trunk")
    skip: int = setting(0, 0, 11, "the input enters the trunk again after so many layers; 0 for never")
    frequencies: int = setting(8, 1, 16, "in the encoding of the trunk's input")
    density_width: int = setting(0, 0, MAX_WIDTH, "of the density's own hidden layer; 0 for none")
    colour_layers: int = setting(1, 0, 5, "hidden layers between the trunk and the colour")
    colour_width: int = setting(32, 4, MAX_WIDTH, "of those")
    direction_frequencies: int = setting(4, 1, 8, "in the encoding of the direction")


class Design(NamedTuple):
    """A network that reads `plain` values, and the sines of the first `encoded` of them.

    A `harmonic` one gives the coefficients of its colour, and does not see the direction. One with a `basis` gives so
    many red, green and blue components, and its colour layers see only the direction and give as many weights;
    `squashed` puts a sigmoid on all of those.
    """

    settings: NetworkSettings
    plain: int
    encoded: int
    harmonic: bool = False
    basis: int = 0
    squashed: bool = False
    densities: int = 1

    def network(self) -> Network:
        """The trunk's weights come first."""
        settings, layers = self.settings, list[Layer]()
        inputs = [self.plain, 2 * settings.frequencies * self.encoded]
        direction = () if self.harmonic else (len(inputs),)
        inputs += [4 + 6 * settings.direction_frequencies] * len(direction)

        def add(sources: tuple[int, ...], width: int, *, relu: bool = True) -> tuple[int, ...]:
            layers.append(Layer(sources, width, relu))
            return (len(inputs) + len(layers) - 1,)

        trunk = add((0, 1), settings.width)
        for layer in range(1, settings.layers):
            trunk = add((*trunk, 0, 1) if layer == settings.skip else trunk, settings.width)

        def output(sources: tuple[int, ...], width: int, activation: Activation) -> Output:
            return Output(add(sources, width, relu=False)[0], width, activation)

        density = output(add(trunk, settings.density_width) if settings.density_width else trunk, self.densities, "exp")
        hidden = direction if self.basis else (*trunk, *direction)
        for _ in range(settings.colour_layers):
            hidden = add(hidden, settings.colour_width)
        if self.basis:
            activation: Activation = "sigmoid" if self.squashed else "none"
            colour = [output(sources, self.basis, activation) for sources in (trunk, trunk, trunk, hidden)]
        else:
            colour = [output(hidden, COLOUR_COEFFICIENTS, "none") if self.harmonic else output(hidden, 3, "sigmoid")]
        return Network(tuple(inputs), tuple(layers), (density, *colour))

    @property
    def trunk_size(self) -> int:
        network = self.network()
        return next(b.offset for b in network.blocks if b.target == len(network.inputs) + self.settings.layers)

    def initial_weights(self, generator: torch.Generator) -> Tensor:
        return self.network().initial_weights(generator, deep=True)


class Encoded(NamedTuple):
    """For each sample: the trunk's two inputs, and what its density is multiplied by."""

    plain: Buffer
    sines: Buffer
    unit: Buffer


@function
def density_unit(position: Vector, nested: bool) -> float:
    """Densities fall as the boxes grow, as steps and voxels widen."""
    return NESTED_UNIT / max(largest(absolute(position)), 1.0) if nested else 1.0


@kernel
def encode_ray_directions(sample: int, waves: Waves, directions: Buffer, rays: Buffer, encoded: Buffer) -> None:
    direction = directions[sample if rays is None else rays[sample]]
    encoded[sample] = vector(direction, 1.0, sines(waves, direction))


@kernel
def scale_density(sample: int, unit: Buffer, density: Buffer) -> None:
    density[sample] *= unit[sample]


@kernel
def scale_density_gradient(row: int, unit: Buffer, gradients: SampleGradients) -> None:
    gradients.shading.density[row] *= unit[gradients.sample[row]]


@kernel
def sum_harmonics(sample: int, coefficients: Buffer, directions: Buffer, samples: Samples, colour: Buffer) -> None:
    colour[sample] = 1.0 / (1.0 + exp(-harmonic_sum(coefficients[sample], directions[samples.ray[sample]])))


@kernel
def spread_over_harmonics(
    row: int, gradients: SampleGradients, directions: Buffer, samples: Samples, colour: Buffer, d_coefficients: Buffer
) -> None:
    sample = gradients.sample[row]
    d_sum = gradients.shading.colour[row] * colour[sample] * (1.0 - colour[sample])
    d_coefficients[row] = harmonic_sum_backward(d_sum, directions[samples.ray[sample]])


class NetworkMedium(ABC):
    channels = 3

    def __init__(self, design: Design, space: Space, weights: Tensor, device: torch.device) -> None:
        self.design, self.space, self.device, self.weights = design, space, device, weights.to(device, torch.float32)
        self.waves = Waves.of(design.encoded, design.settings.frequencies, device)
        self.direction_waves = Waves.of(3, design.settings.direction_frequencies, device)
        self.network = evaluator(design.network(), self.weights)
        self.network.load()
        self.recordable = self.network.recordable

    @abstractmethod
    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "NetworkShader": ...

    def basis(self, directions: Tensor) -> Tensor:
        """(directions, basis) from the direction's network alone, if the design has one."""
        network, count = self.design.network(), len(directions)
        encoded, basis = directions.new_empty(count, network.inputs[2]), directions.new_empty(count, self.design.basis)
        encode_ray_directions(count, self.direction_waves, directions.contiguous(), None, encoded)
        self.network.forward(count, (None, None, encoded), (*[None] * (len(network.outputs) - 1), basis))
        return basis

    def tensors(self) -> dict[str, Tensor]:
        return {"weights": self.weights}

    @cached_property
    def _own_weights(self) -> Parameter:
        return Parameter(self.weights, torch.zeros_like(self.weights))

    @property
    def parameters(self) -> list[Parameter]:
        return [self._own_weights]

    def collect(self, parts: Sequence[tuple[Any, SampleGradients]]) -> None:
        for shader, _ in parts:
            drain(shader.d_weights, self._own_weights.gradient)

    def after_update(self) -> None:
        self.network.load()


def density_at(field: Any, positions: Tensor) -> Tensor:
    """Of a field whose shaders have `evaluate`."""
    density, size = positions.new_empty(len(positions)), 2**19 if devices.is_gpu(field.device) else 2**14
    samples = Samples.zeros(min(len(positions), size), field.device)
    rays = Rays(*(column.zero_() for column in Rays.empty(1, field.device)[:-1]))
    shader = field.shader(rays, samples, Shading(None, None))
    for points, result in zip(positions.split(size), density.split(size), strict=True):
        samples.position[: len(points)] = points
        shader.evaluate(len(points), result)
    return density


class NetworkField(NetworkMedium, ABC):
    def density(self, positions: Tensor) -> Tensor:
        return density_at(self, positions)


class NetworkShader(ABC):
    def __init__(self, field: NetworkMedium, rays: Rays, samples: Samples, shading: Shading) -> None:
        self.field, self.network, self.rays, self.samples, self.shading = field, field.network, rays, samples, shading
        count, kind, harmonic = len(samples.ray), devices.compact_float(field.device), field.design.harmonic
        widths, _, self._outputs = field.design.network()
        self.inputs = [torch.empty(count, width, dtype=kind, device=field.device) for width in widths]
        self.encoded = Encoded(self.inputs[0], self.inputs[1], torch.empty_like(samples.step))
        self._coefficients = torch.empty(count, COLOUR_COEFFICIENTS, device=field.device) if harmonic else None

    @abstractmethod
    def encode(self, over: int | Tensor) -> None:
        """Fills `encoded`."""

    def arranged(self, over: int | Tensor) -> Over:
        """The encoded samples, as the network is to take them."""
        return over

    def evaluate(self, over: int | Tensor, density: Tensor, *others: Tensor) -> None:
        """The network's first outputs."""
        self.encode(over)
        unwanted = [None] * (len(self._outputs) - 1 - len(others))
        self.network.forward(self.arranged(over), self.inputs, (density, *others, *unwanted))
        scale_density(over, self.encoded.unit, density)

    def encode_directions(self, over: int | Tensor) -> None:
        encode_ray_directions(over, self.field.direction_waves, self.rays.direction, self.samples.ray, self.inputs[2])

    def new_outputs(self) -> list[Tensor]:
        return [self.samples.step.new_empty(len(self.samples.ray), output.width) for output in self._outputs]

    @cached_property
    def d_outputs(self) -> list[Tensor]:
        return self.new_outputs()

    def shade(self, span: Tensor) -> None:
        directions, (density, colour) = self.rays.direction, self.shading
        if self._coefficients is None:
            self.encode_directions(span)
            self.evaluate(span, density, colour)
        else:
            self.evaluate(span, density, self._coefficients)
            sum_harmonics(span, self._coefficients, directions, self.samples, colour)

    @cached_property
    def d_weights(self) -> Tensor:
        return torch.zeros_like(self.field.weights)

    @cached_property
    def d_inputs(self) -> list[Tensor | None]:
        return [None] * len(self.inputs)

    def backward(self, gradients: SampleGradients) -> None:
        span, rows, (d_density, d_colour) = gradients
        scale_density_gradient(span, self.encoded.unit, gradients)
        if (spent := self._coefficients) is not None:  # their gradients take their place
            spread_over_harmonics(span, gradients, self.rays.direction, self.samples, self.shading.colour, spent)
            d_colour = spent
        self.network.backward(span, rows, self.inputs, (d_density, d_colour), self.d_inputs, self.d_weights)
