"""Tensors whose gradients PyTorch finds, under the loop's own optimiser."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from rayloom.training.optimiser import Parameter

Tensors = Mapping[str, Tensor]


class Learned:
    """Those of `tensors` that have a rate, which is relative to the stage's."""

    def __init__(self, tensors: Tensors, rates: Mapping[str, float]) -> None:
        self._tensors = tensors
        self._gradients = {name: torch.zeros_like(tensors[name]) for name, rate in rates.items() if rate}
        self.parameters: Sequence[Parameter] = [
            Parameter(tensors[name].view(-1), gradient.view(-1), float(rates[name]))
            for name, gradient in self._gradients.items()
            if gradient.numel()
        ]

    def traced(
        self, function: Callable[[Tensors], Sequence[Tensor]]
    ) -> tuple[Sequence[Tensor], Callable[..., Sequence[Tensor]]]:
        """The results of `function`, and what takes their gradients to those for `add`. Any thread may call either."""
        leaves = {name: self._tensors[name].detach().requires_grad_() for name in self._gradients}
        with torch.enable_grad():
            results = function({**self._tensors, **leaves})

        def backward(*d_results: Tensor) -> Sequence[Tensor]:
            return torch.autograd.grad(results, list(leaves.values()), d_results, materialize_grads=True)

        return [result.detach() for result in results], backward

    def add(self, gradients: Sequence[Tensor]) -> None:
        for total, gradient in zip(self._gradients.values(), gradients, strict=True):
            total.add_(gradient)
