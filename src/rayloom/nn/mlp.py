"""A small network as one kernel."""

from collections.abc import Collection
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rayloom.compute import devices, graphs
from rayloom.compute.mlp.choice import evaluator
from rayloom.compute.mlp.network import MAX_LAYERS, MAX_WIDTH, Activation, Layer, Network, Output
from rayloom.nn.inputs import rows_of

_LARGEST_GRADIENT = 16.0  # a GPU multiplies in float16, where a mean's tiny gradients would vanish


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: Network, weights: Tensor, inputs: Tensor) -> Tensor:
        ctx.evaluator = evaluator(network, weights)
        ctx.evaluator.load()
        outputs = inputs.new_empty(len(inputs), network.outputs[0].width)
        ctx.evaluator.forward(len(inputs), (inputs,), (outputs,))
        ctx.save_for_backward(weights, inputs)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (weights, inputs), workers = ctx.saved_tensors, devices.workers(d_outputs.device)
        scale = d_outputs.abs().max().clamp(min=1e-30) / _LARGEST_GRADIENT if len(inputs) else 1.0
        d_inputs = torch.empty_like(inputs) if ctx.needs_input_grad[2] else None
        d_weights = [torch.zeros_like(weights) for _ in range(workers)]
        scaled, size = (d_outputs / scale).contiguous(), -(-len(inputs) // workers)

        def backward_part(worker: int) -> None:
            rows = slice(worker * size, (worker + 1) * size)
            d_rows = None if d_inputs is None else d_inputs[rows]
            ctx.evaluator.backward(
                len(inputs[rows]), None, (inputs[rows],), (scaled[rows],), (d_rows,), d_weights[worker]
            )

        graphs.each(range(workers), backward_part)
        return None, torch.stack(d_weights).sum(0) * scale, None if d_inputs is None else d_inputs.mul_(scale)


class FusedMLP(nn.Module):
    """`depth` hidden ReLU layers of `width`, with no biases: (..., inputs) → (..., outputs).

    Args:
        skips: the hidden layers, counted from 0, that read the inputs again.
        activation: of the outputs; "exp" suits a density, and "sigmoid" a colour.

    >>> FusedMLP(32, 3, width=64, depth=2, activation="sigmoid")(torch.rand(100, 32)).shape
    torch.Size([100, 3])
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        width: int = 64,
        depth: int = 1,
        skips: Collection[int] = (),
        activation: Activation = "none",
    ) -> None:
        super().__init__()
        if not all(1 <= each <= MAX_WIDTH for each in (inputs, outputs, width)) or not 0 <= depth < MAX_LAYERS:
            raise ValueError(f"a fused network has up to {MAX_LAYERS} layers of 1 to {MAX_WIDTH}; use torch.nn beyond")
        if not set(skips) <= set(range(1, depth)) or activation not in get_args(Activation):
            raise ValueError(f"skips are from 1 to depth - 1, and the activation is one of {get_args(Activation)}")
        hidden = [Layer((layer, 0) if layer in skips else (layer,), width) for layer in range(depth)]
        layers = (*hidden, Layer((depth,), outputs, relu=False))
        self.network = Network((inputs,), layers, (Output(depth + 1, outputs, activation),))
        self.weights = nn.Parameter(self.network.initial_weights())

    def forward(self, inputs: Tensor) -> Tensor:
        if self.weights.shape != (self.network.size,) or inputs.device != self.weights.device:
            raise ValueError(f"the {self.network.size} weights must keep their shape, and be on the inputs' device")
        outputs = _Evaluate.apply(self.network, self.weights.float(), rows_of("inputs", inputs, self.network.inputs[0]))
        return outputs.view(*inputs.shape[:-1], outputs.shape[1])
