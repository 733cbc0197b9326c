"""SNeRG's tiny network, which turns a pixel's composited channels and its direction into view-dependent colour.

A frame runs it within its own kernel. Tuning runs the same weights through the fused MLP, which has a backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, clamp, dot, exp, function, maximum, vector, xyz, zeros_like
from rayloom.compute.mlp.network import Evaluator, plain_network
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.geometry.rays import Rays
from rayloom.scene.protocols import Pixels
from rayloom.training.optimiser import drain
from rayloom.volume.compositing import Blend
from rayloom.volume.tracer import DROPPED

CHANNELS, HIDDEN = 8, 16  # the channels are a diffuse colour, four features, and the voxels' opacity
OPACITY = CHANNELS - 1
NETWORK = plain_network((CHANNELS, HARMONICS), 2, HIDDEN, 3, "sigmoid")


def columns_of(weights: Tensor) -> Tensor:
    """(rows, HIDDEN): what each input of the first two layers adds to its results, then each output's weights."""
    *hidden, last = (block.of(weights) for block in NETWORK.blocks)
    return torch.cat([*(block.T for block in hidden), last])


@function
def _product(columns: Buffer, first: int, inputs: Vector) -> Vector:
    """In four sums, which a CPU works on side by side."""
    a = b = c = d = zeros_like(columns[first])
    for lane in range(0, len(inputs), 4):
        a, b = a + columns[first + lane] * inputs[lane], b + columns[first + lane + 1] * inputs[lane + 1]
        c, d = c + columns[first + lane + 2] * inputs[lane + 2], d + columns[first + lane + 3] * inputs[lane + 3]
    return a + b + c + d


@function
def _shaded(channels: Vector, output: Vector) -> Vector:
    """The paper adds the network's sigmoid as it is. Centred and times the opacity, it leaves empty space alone."""
    return xyz(channels) + channels[OPACITY] * (output - 0.5)


@function
def finish(form: Any, channels: Vector, direction: Vector) -> Vector:
    if channels[OPACITY] == 0.0:
        return xyz(channels)
    columns, second = form.columns, CHANNELS + HARMONICS
    hidden = maximum(_product(columns, 0, channels) + _product(columns, CHANNELS, harmonics(direction)), 0.0)
    hidden, last = maximum(_product(columns, second, hidden), 0.0), second + HIDDEN
    logits = vector(dot(columns[last], hidden), dot(columns[last + 1], hidden), dot(columns[last + 2], hidden))
    return clamp(_shaded(channels, 1.0 / (1.0 + exp(-logits))), 0.0, 1.0 if form.sky.side else channels[OPACITY])


@kernel
def encode_directions(ray: int, directions: Buffer, encoded: Buffer) -> None:
    encoded[ray] = harmonics(directions[ray])


@kernel
def add_shading(ray: int, channels: Buffer, outputs: Buffer, colour: Buffer) -> None:
    colour[ray] = _shaded(channels[ray], outputs[ray])


@kernel
def output_gradient(ray: int, channels: Pixels, d_colour: Buffer, d_outputs: Buffer) -> None:
    d_output = d_colour[ray] * channels.colour[ray, OPACITY]
    d_outputs[ray] = zeros_like(d_output) if channels.transmittance[ray] == DROPPED else d_output


@kernel
def add_direct_gradient(ray: int, outputs: Buffer, d_colour: Buffer, d_channels: Buffer) -> None:
    d_channels[ray] += vector(d_colour[ray], 0.0, 0.0, 0.0, 0.0, dot(d_colour[ray], outputs[ray] - 0.5))


class DeferredFinisher:
    def __init__(self, network: Evaluator, d_weights: Tensor, rays: Rays) -> None:
        count, device = len(rays.origin), d_weights.device
        self.network, self.rays, self._total, self._d_weights = network, rays, d_weights, torch.zeros_like(d_weights)
        self.channels = Pixels.empty(count, CHANNELS, device)
        self.pixels = self.channels._replace(colour=torch.empty(count, 3, device=device))
        self.d_pixels = Blend._make(torch.zeros_like(each) for each in self.pixels[:2])
        self.d_channels = self.d_pixels._replace(colour=torch.zeros_like(self.channels.colour))
        self._inputs = self.channels.colour, torch.empty(count, HARMONICS, device=device)
        self._outputs, self._d_outputs = torch.empty(2, count, 3, device=device)

    def forward(self) -> None:
        count = len(self._outputs)
        encode_directions(count, self.rays.direction, self._inputs[1])
        self.network.forward(count, self._inputs, (self._outputs,))
        add_shading(count, self.channels.colour, self._outputs, self.pixels.colour)

    def backward(self) -> None:
        count, d_colour, d_channels = len(self._outputs), self.d_pixels.colour, self.d_channels.colour
        output_gradient(count, self.channels, d_colour, self._d_outputs)
        self.network.backward(count, None, self._inputs, (self._d_outputs,), (d_channels, None), self._d_weights)
        add_direct_gradient(count, self._outputs, d_colour, d_channels)

    def collect(self) -> None:
        drain(self._d_weights, self._total)
