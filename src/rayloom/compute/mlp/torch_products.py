"""Networks on PyTorch's own products, for the GPUs and the networks that have no fused kernel."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute.mlp.groups import Groups, Over, split
from rayloom.compute.mlp.network import Block, Network, Output

_VALUES_AT_ONCE = 2**28  # over all layers; with fewer, a fast GPU would wait for Python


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


def _factor(lefts: Sequence[Tensor], rights: Sequence[Tensor], *, relu: bool = False) -> Tensor:
    """A sum of products, as the next one's factor. Memory bounds the speed, so it is never written in float32."""
    left, right = _joined(lefts, -1), _joined(rights, -2)
    largest = torch.finfo(left.dtype).max
    result = left @ right if left.is_cuda else _product(left, right).to(left.dtype)
    return result.clamp_(0 if relu else -largest, largest)


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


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
            d_values: dict[int, Tensor] = {}
            for value in reversed(values):
                if value < len(inputs) and d_inputs[value] is None:
                    continue
                later = [(block, matrix) for block, matrix in matrices if block.source == value]
                terms = [d_values[block.target] for block, _ in later], [matrix for _, matrix in later]
                if later and value >= len(inputs) and value not in sums:
                    d_value = _factor(*terms)
                else:
                    d_sum = torch.zeros_like(values[value], dtype=torch.float32)
                    d_value = self._own_gradient(value, sum(map(_product, *terms), d_sum), sums, d_outputs, part)
                if value < len(inputs) and (d_input := d_inputs[value]) is not None:
                    part.write(d_input, _saturated(d_value, d_input.dtype))
                    continue
                d_values[value] = _saturated(d_value, self.dtype)
                if network.is_rectified(value):
                    d_values[value] = torch.ops.aten.threshold_backward(d_values[value], values[value], 0)
            for block, _ in matrices:
                d_block = _product(d_values[block.target].mT, values[block.source])
                if part.networks is None:
                    block.of(d_weights).add_(d_block)
                else:
                    block.of(d_weights.view(-1, network.size)).index_add_(0, part.networks, d_block)

    def _own_gradient(
        self, value: int, d_sum: Tensor, sums: dict[int, Tensor], d_outputs: Sequence[Tensor], part: _Part
    ) -> Tensor:
        """Adds that of the outputs which read this value."""
        for output, d_output in zip(self.network.outputs, d_outputs, strict=True):
            if output.value == value:
                own = _as_rows(d_output)[part.rows] * _slope(output, sums)
                d_sum[..., : output.width] += own if part.live is None else own * part.live[..., None]
        return d_sum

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
            earlier = [(block, matrix) for block, matrix in matrices if block.target == value]
            terms = [values[block.source] for block, _ in earlier], [matrix.mT for _, matrix in earlier]
            relu = self.network.is_rectified(value)
            if any(output.value == value for output in self.network.outputs):
                total, *others = map(_product, *terms)
                sums[value] = sum(others, total).relu_() if relu else sum(others, total)
                values[value] = _saturated(sums[value], self.dtype)
            else:
                values[value] = _factor(*terms, relu=relu)
        return values, sums
