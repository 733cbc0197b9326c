"""Fused networks on the CPU: a tile of samples passes through every layer while it is in the first-level cache."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from rayloom.compute import cpu, graphs, threads
from rayloom.compute.arguments import Constant, Record, Signature, pack
from rayloom.compute.emitter import FLOAT, LONG, Layout, Memory, Value
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer
from rayloom.compute.mlp.groups import Groups, Over, split
from rayloom.compute.mlp.network import EXP_RANGE, Block, Network, Output
from rayloom.compute.mlp.vector_product import Matrix, ProductEmitter, VectorUnit

_TILE = 48  # a multiple of every register block's height, and of every vector's length
_GROUPED_PARTS = 8  # for each thread, since jobs differ in length
_GROUPED_TILE = 16  # a tiny network often gets only a few rows


class _Pass(ProductEmitter):
    """Writes one entry point."""

    def __init__(self, network: Network, signature: Signature, processor: cpu.Processor) -> None:
        self.module, self.network = ir.Module(), network
        function = ir.Function(self.module, cpu.ENTRY, "entry")
        super().__init__(ir.IRBuilder(function.append_basic_block()), VectorUnit.of(processor))
        words, part, parts = function.args
        reader = (self.builder.load(self.builder.gep(words, [LONG(at)])) for at in itertools.count())
        span, self.grouped, *self.arguments = self._unpack(signature, reader)
        self.tile, self.offset = _GROUPED_TILE if self.grouped else _TILE, LONG(0)
        first, end = (self.convert(self.load(span, at), LONG) for at in (0, 1)) if isinstance(span, Memory) else span
        self.first, self.end = (
            self.apply("add", first, self.apply("sdiv", self.apply("mul", self.apply("sub", end, first), cut), parts))
            for cut in (part, self.apply("add", part, 1))
        )

    def _unpack(self, signature: Signature, words: Iterator[Value]) -> Any:
        if isinstance(signature, Record):
            return [self._unpack(field, words) for field in signature.fields]
        if isinstance(signature, Layout):
            return self.memory(next(words), signature)
        return None if signature is None else next(words)

    @contextmanager
    def tiles(self) -> Iterator[None]:
        with self._jobs() as (first, end):
            count = self.apply("sub", end, first)
            with self.loop(self.apply("sdiv", self.apply("add", count, self.tile - 1), self.tile)) as tile:
                self.top = self.apply("add", first, self.apply("mul", tile, self.tile))
                self.live = self.minimum(self.apply("sub", end, self.top), self.tile)
                yield
        self.builder.ret_void()

    @contextmanager
    def _jobs(self) -> Iterator[tuple[Value, Value]]:
        """Without groups, the span itself is the one job."""
        if not self.grouped:
            yield self.first, self.end
            return
        with self.loop(self.apply("sub", self.end, self.first)) as job:
            network, first, end = self.parts(
                self.convert(self.load(self.grouped[0], self.apply("add", self.first, job)), LONG)
            )
            self.offset = self.apply("mul", network, self.network.size)
            yield first, end

    def index(self, row: Value) -> Value:
        """Where one of the tile's rows lies in the caller's tensors."""
        place = self.apply("add", self.top, row)
        return self.load(self.grouped[1], place) if self.grouped else place

    def row_of(self, memory: Memory, index: Value) -> Value:
        return self.broadcast(self.load(memory, index), memory.layout.width or 1)

    def copy_out(self, matrix: Matrix, memory: Memory) -> None:
        with self.loop(self.live) as row:
            value = self.read(matrix, row, 0, matrix.columns)
            self.store(memory, self.index(row), value if memory.layout.width else self.parts(value)[0])

    def block(self, weights: Memory, block: Block, rows: int, columns: int) -> Matrix:
        return Matrix(self.builder.gep(weights.pointer, [self.apply("add", self.offset, block.offset)]), rows, columns)

    def values(
        self, needed: list[int], rows: Memory | None, inputs: list[Memory], flipped: Memory
    ) -> dict[int, Matrix]:
        """The tile's inputs and layer results. A short tile repeats its last sample."""
        values = {value: self.matrix(self.tile, self.network.widths[value]) for value in needed}
        with self.loop(self.tile) as row:
            index = self.index(self.minimum(row, self.apply("sub", self.live, 1)))
            index = index if rows is None else self.load(rows, index)
            for value in values.keys() & range(len(inputs)):
                self.write(values[value], row, 0, self.row_of(inputs[value], index))
        for value in needed:
            blocks = [block for block in self.network.blocks if block.target == value]
            if terms := [(values[b.source], self.block(flipped, b, b.columns, b.rows)) for b in blocks]:
                self.product(values[value], terms, relu=self.network.is_rectified(value))
        return values

    def activated(self, values: dict[int, Matrix], output: Output, *, slope: bool = False) -> Matrix:
        """The output's columns are first packed together, so that the activation fills whole vectors."""
        packed, lanes = self.matrix(self.tile, output.width), self.unit.lanes
        with self.loop(self.tile) as row:
            self.write(packed, row, 0, self.read(values[output.value], row, 0, output.width))
        flat = Matrix(packed.pointer, self.tile * output.width // lanes, lanes)
        with self.loop(flat.rows) as row:
            value = self.read(flat, row, 0, lanes)
            if output.activation == "exp":
                value = self.exp(self.minimum(self.maximum(value, EXP_RANGE[0]), EXP_RANGE[1]))
            elif output.activation == "sigmoid":
                value = self.sigmoid(value)
                value = self.apply("mul", value, self.apply("sub", 1.0, value)) if slope else value
            elif slope:
                value = self.broadcast(FLOAT(1.0), lanes)
            self.write(flat, row, 0, value)
        return packed

    def seed_gradient(self, gradient: Matrix, value: int, values: dict[int, Matrix], d_outputs: list[Memory]) -> None:
        """What the outputs that read `value` contribute to its gradient."""
        taps = [
            (self.activated(values, output, slope=True), d_output)
            for output, d_output in zip(self.network.outputs, d_outputs, strict=True)
            if output.value == value
        ]
        with self.loop(self.tile) as row:
            self.write(gradient, row, 0, ir.VectorType(FLOAT, gradient.columns)(None))
        for slope, d_output in taps:
            with self.loop(self.live) as row:
                incoming = self.row_of(d_output, self.index(row))
                change = self.apply("mul", self.read(slope, row, 0, slope.columns), incoming)
                self.write(gradient, row, 0, self.apply("add", self.read(gradient, row, 0, slope.columns), change))


def forward_module(network: Network, signature: Signature, processor: cpu.Processor) -> ir.Module:
    emit = _Pass(network, signature, processor)
    inputs, outputs, flipped = emit.arguments
    with emit.tiles():
        values = emit.values(network.needed_for(outputs), None, inputs, flipped)
        for output, memory in zip(network.outputs, outputs, strict=True):
            if memory is not None:
                emit.copy_out(emit.activated(values, output), memory)
    return emit.module


def backward_module(network: Network, signature: Signature, processor: cpu.Processor) -> ir.Module:
    emit = _Pass(network, signature, processor)
    rows, inputs, d_outputs, d_inputs, d_weights, weights, flipped = emit.arguments
    with emit.tiles():
        values = emit.values(list(range(len(network.widths))), rows, inputs, flipped)
        gradients: dict[int, Matrix] = {}
        for value in reversed(values):
            readers = [block for block in network.blocks if block.source == value]
            for block in readers:
                d_block = emit.block(d_weights, block, block.rows, block.columns)
                emit.product(d_block, [(gradients[block.target].transpose(), values[value])], add=True)
            if value < len(inputs) and d_inputs[value] is None:
                continue
            gradients[value] = gradient = emit.matrix(emit.tile, network.widths[value])
            if tapped := any(output.value == value for output in network.outputs):
                emit.seed_gradient(gradient, value, values, d_outputs)
            terms = [(gradients[b.target], emit.block(weights, b, b.rows, b.columns)) for b in readers]
            emit.product(gradient, terms, add=tapped, gate=values[value] if network.is_rectified(value) else None)
            if value < len(inputs):
                emit.copy_out(gradient, d_inputs[value])
    return emit.module


@functools.cache
def _load(write: Any, network: Network, signature: Signature, processor: cpu.Processor) -> int:
    inputs = (write, network, signature, processor)
    return cpu.load("mlp", inputs, lambda: cpu.optimised(write(network, signature, processor), cpu.host()))


@kernel
def gather(index: int, source: Buffer, order: Buffer, size: int, target: Buffer) -> None:
    within = index % size
    target[index] = source[index - within + order[within]]


@functools.cache
def _transposing_order(network: Network) -> Tensor:
    positions = torch.arange(network.size, dtype=torch.int32)
    return torch.cat([block.of(positions).T.flatten() for block in network.blocks])


class VectorUnitEvaluator:
    recordable = True

    def __init__(self, network: Network, weights: Tensor, processor: cpu.Processor | None = None) -> None:
        """`processor` chooses the register blocks, and is this machine's by default."""
        self.network, self.weights, self.processor = network, weights, processor or cpu.host()
        self._order = _transposing_order(network)
        self._flipped = torch.empty_like(weights)  # each block transposed, as the forward products read it

    def load(self) -> None:
        gather(len(self.weights), self.weights, self._order, Constant(self.network.size), self._flipped)

    def forward(self, over: Over, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]) -> None:
        self._launch(forward_module, over, 2 * threads.count(), tuple(inputs), tuple(outputs), self._flipped)

    def backward(
        self,
        over: Over,
        rows: Tensor | None,
        inputs: Sequence[Tensor],
        d_outputs: Sequence[Tensor],
        d_inputs: Sequence[Tensor | None],
        d_weights: Tensor,
    ) -> None:
        tensors = (rows, tuple(inputs), tuple(d_outputs), tuple(d_inputs), d_weights, self.weights, self._flipped)
        self._launch(
            backward_module, over, _GROUPED_PARTS * threads.count() if isinstance(over, Groups) else 1, *tensors
        )

    def _launch(self, write: Any, over: Over, parts: int, *tensors: Any) -> None:
        signature, words, device, arguments = pack("a network", *split(over), *tensors)
        code = _load(write, self.network, signature, self.processor)
        graphs.submit(graphs.Launch(device, code, words, parts, arguments))
