"""Networks on PyTorch's own products, for the GPUs and the networks that have no fused kernel."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute.mlp.groups import Groups, Over, split
from rayloom.compute.mlp.network import Block, Network, Output

_VALUES_AT_ONCE = 2**25  # over all layers; bounds the memory of a pass


def _saturated(value: Tensor, dtype: torch.dtype) -> Tensor:
    if value.dtype == dtype:
        return value
    largest = torch.finfo(dtype).max
    return value.to(dtype).clamp_(-largest, largest)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In float32, since a sum over many rows overflows float16."""
    if left.is_cuda and left.dtype == torch.float16:
        return (torch.mm if left.dim() == 2 else torch.bmm)(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor[:, None] if tensor.dim() == 1 else tensor


def _slope(output: Output, sums: dict[int, Tensor]) -> Tensor | float:
    if output.activation == "none":
        return 1.0
    result = output.activated(sums[output.value])
    return result if output.activation == "exp" else result * (1 - result)


class _Part(NamedTuple):
    """Some rows. With groups they are (jobs, rows): a short job repeats its last row, where it is not `live`."""

    rows: slice | Tensor
    live: Tensor | None = None
    networks: Tensor | None = None

    def write(self, target: Tensor, values: Tensor) -> None:
        if isinstance(self.rows, slice):
            _as_rows(target)[self.rows] = values
        else:
            _as_rows(target)[self.rows[self.live]] = values[self.live]


class TorchProductEvaluator:
    """Reads spans on the host, and so waits for the device. Groups become batched products."""

    recordable = False

    def __init__(self, network: Network, weights: Tensor, dtype: torch.dtype = torch.float16) -> None:
        """The products' factors have `dtype`, and saturate beyond its range."""
        self.network, self.weights, self.dtype = network, weights, dtype
        self.rows_at_once = _VALUES_AT_ONCE // sum(network.widths)
        self._factors = torch.empty_like(weights, dtype=dtype).view(-1, network.size)
        self._blocks = [(block, block.of(self._factors)) for block in network.blocks]

    @torch.no_grad()
    def load(self) -> None:
        self._factors.view(-1).copy_(_saturated(self.weights, self.dtype))

    @torch.no_grad()
    def forward(self, over: Over, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]) -> None:
        for part in self._parts(over):
            _, sums = self._values(self.network.needed_for(outputs), inputs, part.rows, self._matrices(part))
            for output, tensor in zip(self.network.outputs, outputs, strict=True):
                if tensor is not None:
                    part.write(tensor, output.activated(sums[output.value]))

    @torch.no_grad()
    def backward(
        self,
        over: Over,
        rows: Tensor | None,
        inputs: Sequence[Tensor],
        d_outputs: Sequence[Tensor],
        d_inputs: Sequence[Tensor | None],
        d_weights: Tensor,
    ) -> None:
        network = self.network
        for part in self._parts(over):
            matrices, chosen = self._matrices(part), part.rows if rows is None else rows[part.rows]
            values, sums = self._values(range(len(network.widths)), inputs, chosen, matrices)
            d_sums = [torch.zeros_like(value, dtype=torch.float32) for value in values.values()]
            for output, d_output in zip(network.outputs, d_outputs, strict=True):
                d_sum = _as_rows(d_output)[part.rows] * _slope(output, sums)
                d_sums[output.value][..., : output.width] += (
                    d_sum if part.live is None else d_sum * part.live[..., None]
                )
            for block, matrix in reversed(matrices):
                d_value = _saturated(d_sums[block.target], self.dtype)
                if network.is_rectified(block.target):
                    d_value = d_value * (values[block.target] > 0)
                d_block = _product(d_value.mT, values[block.source])
                if part.networks is None:
                    block.of(d_weights).add_(d_block)
                else:
                    block.of(d_weights.view(-1, network.size)).index_add_(0, part.networks, d_block)
                if block.source >= len(inputs) or d_inputs[block.source] is not None:
                    d_sums[block.source] += _product(d_value, matrix)
            for d_input, d_sum in zip(d_inputs, d_sums, strict=False):
                if d_input is not None:
                    part.write(d_input, _saturated(d_sum, d_input.dtype))

    def _parts(self, over: Over) -> Iterator[_Part]:
        span, _ = split(over)
        first, end = span[:2].tolist() if isinstance(span, Tensor) else (0, span)
        if not isinstance(over, Groups):
            for top in range(first, end, self.rows_at_once):
                yield _Part(slice(top, min(top + self.rows_at_once, end)))
        elif end > first:
            jobs = over.jobs[first:end]
            steps = torch.arange(int((jobs[:, 2] - jobs[:, 1]).max()), device=jobs.device)
            for some in jobs.split(max(self.rows_at_once // len(steps), 1)):
                places, ends = some[:, 1:2] + steps, some[:, 2:]
                yield _Part(over.order[places.minimum(ends - 1)], places < ends, some[:, 0])

    def _matrices(self, part: _Part) -> list[tuple[Block, Tensor]]:
        return [(block, every[0 if part.networks is None else part.networks]) for block, every in self._blocks]

    def _values(
        self,
        needed: Sequence[int],
        inputs: Sequence[Tensor | None],
        chosen: slice | Tensor,
        matrices: list[tuple[Block, Tensor]],
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """Every value as a factor, and in float32 those that outputs read."""
        given = {value: tensor for value, tensor in enumerate(inputs) if tensor is not None and value in needed}
        values = {value: _saturated(_as_rows(tensor)[chosen], self.dtype) for value, tensor in given.items()}
        sums = {}
        for value in needed[len(values) :]:
            total, *others = (_product(values[b.source], matrix.mT) for b, matrix in matrices if b.target == value)
            total = sum(others, total)
            if self.network.is_rectified(value):
                total.relu_()
            values[value] = _saturated(total, self.dtype)
            if any(output.value == value for output in self.network.outputs):
                sums[value] = total
        return values, sums
