"""What a fused network is, and what each device must do with it."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from rayloom.compute.mlp.groups import Over

Activation = Literal["none", "exp", "sigmoid"]

# "exp" clamps its argument to this range, but its slope stays its value, so that a clamped density can return.
EXP_RANGE = (-30.0, 15.0)
MAX_WIDTH, MAX_LAYERS = 512, 16


class Layer(NamedTuple):
    """A product without bias. It reads the values numbered `sources`: first the inputs, then each layer's result."""

    sources: tuple[int, ...]
    width: int
    relu: bool = True


class Output(NamedTuple):
    """The first `width` columns of the layer result numbered `value`."""

    value: int
    width: int
    activation: Activation = "none"

    def activated(self, result: Tensor) -> Tensor:
        value = result[..., : self.width]
        if self.activation == "exp":
            return value.clamp(*EXP_RANGE).exp()
        return value.sigmoid() if self.activation == "sigmoid" else value


class Block(NamedTuple):
    """The (rows, columns) matrix that takes value `source` to value `target`, row-major at `offset` in the weights."""

    target: int
    source: int
    rows: int
    columns: int
    offset: int

    def of(self, weights: Tensor) -> Tensor:
        """From one network's weights, or from a row of them for each of several."""
        return weights[..., self.offset : self.offset + self.rows * self.columns].unflatten(
            -1, (self.rows, self.columns)
        )


class Network(NamedTuple):
    """Layers that may read any earlier values, which covers skip connections, side inputs and several heads."""

    inputs: tuple[int, ...]
    layers: tuple[Layer, ...]
    outputs: tuple[Output, ...]

    @property
    def widths(self) -> tuple[int, ...]:
        """Of every value."""
        return (*self.inputs, *(layer.width for layer in self.layers))

    @property
    def blocks(self) -> list[Block]:
        blocks, offset = [], 0
        for target, layer in enumerate(self.layers, len(self.inputs)):
            for source in layer.sources:
                blocks.append(Block(target, source, layer.width, self.widths[source], offset))
                offset += layer.width * self.widths[source]
        return blocks

    @property
    def size(self) -> int:
        return sum(block.rows * block.columns for block in self.blocks)

    def is_rectified(self, value: int) -> bool:
        return value >= len(self.inputs) and self.layers[value - len(self.inputs)].relu

    def needed_for(self, outputs: Sequence[object | None]) -> list[int]:
        """The values, in order, that the outputs which are not None depend on."""
        needed = {output.value for output, wanted in zip(self.outputs, outputs, strict=True) if wanted is not None}
        for block in reversed(self.blocks):
            if block.target in needed:
                needed.add(block.source)
        return sorted(needed)

    def evaluate(self, weights: Tensor, *inputs: Tensor) -> list[Tensor]:
        """The outputs, in plain PyTorch and so with autograd."""
        values = list(inputs)
        for target, layer in enumerate(self.layers, len(inputs)):
            first, *others = (values[b.source] @ b.of(weights).T for b in self.blocks if b.target == target)
            values.append(sum(others, first).relu() if layer.relu else sum(others, first))
        return [output.activated(values[output.value]) for output in self.outputs]

    def initial_weights(self, generator: torch.Generator | None = None, *, deep: bool = False) -> Tensor:
        """Glorot's uniform initialisation. If `deep`, hidden layers have He's gain, so that values do not fade."""
        weights = torch.empty(self.size)
        for block in self.blocks:
            fan_in = sum(other.columns for other in self.blocks if other.target == block.target)
            limit = math.sqrt(6 / (fan_in + block.rows))
            block.of(weights).uniform_(-limit, limit, generator=generator)
            if deep:
                block.of(weights).mul_(2**0.5 if self.is_rectified(block.target) else 0.5)
        return weights


def plain_network(
    inputs: tuple[int, ...], layers: int, width: int, outputs: int, activation: Activation = "none"
) -> Network:
    """A chain of hidden layers, of which the first reads all inputs."""
    first = len(inputs)
    hidden = [Layer(tuple(range(first)), width), *(Layer((first + n,), width) for n in range(layers - 1))]
    last = Layer((first + layers - 1,), outputs, relu=False)
    return Network(inputs, (*hidden, last), (Output(first + layers, outputs, activation),))


class Evaluator(Protocol):
    """Runs one network on one device; or many of one shape, whose weights lie end to end.

    `over` is a count or a span of rows, as for kernels, or `Groups`, which give each row its own network.
    Tensors are (rows, width), or (rows,) for a width of one.
    Inputs and their gradients are float32 or float16; all else is float32. A GPU multiplies in float16.
    """

    recordable: bool  # whether its methods only launch kernels, and so can be part of a graph

    def load(self) -> None:
        """Call after the weights have changed."""

    def forward(self, over: Over, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]) -> None:
        """Outputs that are None are not computed, and inputs that only they need may be None."""

    def backward(
        self,
        over: Over,
        rows: Tensor | None,
        inputs: Sequence[Tensor],
        d_outputs: Sequence[Tensor],
        d_inputs: Sequence[Tensor | None],
        d_weights: Tensor,
    ) -> None:
        """Writes `d_inputs` and adds to `d_weights`; on the CPU it uses one thread for each network.

        Row i of `d_outputs` and `d_inputs` belongs to row `rows[i]` (int32) of `inputs`, or without `rows` to row i.
        """
