"""Writes a network's Triton kernels as text: each block carries tiles of rows through every layer, on the chip."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rayloom.compute.arguments import Signature
from rayloom.compute.emitter import LARGEST_HALF, Layout
from rayloom.compute.mlp.network import EXP_RANGE, Block, Network, Output

_SMALLEST_SIDE = 16  # of a tensor core's matrices
_FEW_COLUMNS = 4
_MOST_RESIDENT_WEIGHTS = 2**15  # their gradients then fill half of a multiprocessor's registers


class Parameter(NamedTuple):
    """One 64-bit word: a tensor's address or, with no layout, an integer."""

    name: str
    layout: Layout | None


class Source(NamedTuple):
    """The function `entry`, which names Triton's language `tl`. Its parameters are in the order of `flatten`."""

    text: str
    parameters: tuple[Parameter, ...]


def padded(network: Network) -> Network:
    """The network as the kernels see it. Its added weights are zero, and so its added columns stay zero."""

    def side(width: int) -> int:
        return max(_SMALLEST_SIDE, 2 ** math.ceil(math.log2(width)))

    layers = tuple(layer._replace(width=side(layer.width)) for layer in network.layers)
    return Network(tuple(map(side, network.inputs)), layers, network.outputs)


def streams(network: Network) -> bool:
    """Whether it is too large to stay on the chip, so that each tile loads the weights and adds to their gradients."""
    return padded(network).size > _MOST_RESIDENT_WEIGHTS


def _halved(value: str, floor: str = "-largest") -> str:
    """Saturates where float16 would overflow. Clamping after the conversion takes two lanes an instruction."""
    return f"tl.minimum(tl.maximum({value}.to(tl.float16), {floor}), largest)"


def _activated(output: Output) -> str:
    value = f"sum{output.value}"
    if output.activation == "exp":
        return f"tl.exp(tl.minimum(tl.maximum({value}, {EXP_RANGE[0]}), {EXP_RANGE[1]}))"
    return f"(1.0 / (1.0 + tl.exp(-{value})))" if output.activation == "sigmoid" else value


class _Pass:
    """Writes one entry point. Value n is `sum{n}` in float32 and `value{n}` in float16."""

    def __init__(self, network: Network, tile: int, over: Signature, jobs: Signature, needed: list[int]) -> None:
        self.network, self.padded, self.tile, self.needed = network, padded(network), tile, needed
        self.blocks = {at: block for at, block in enumerate(self.padded.blocks) if block.target in needed}
        self.lines: list[str] = []
        self.depth, self.streams = 1, streams(network)
        if isinstance(over, Layout):
            self.parameters = [Parameter("span", over)]
            self.write("first, end = tl.load(span), tl.load(span + 1)")
        else:
            self.parameters = [Parameter("wide_first", None), Parameter("wide_end", None)]
            self.write("first, end = wide_first.to(tl.int32), wide_end.to(tl.int32)")
        self.grouped = jobs is not None
        if self.grouped:
            self.take(jobs=jobs.fields[0], order=jobs.fields[1])

    def take(self, **arguments: Signature) -> None:
        """Names the next parameters. A tuple's tensors are numbered."""
        for name, argument in arguments.items():
            if isinstance(argument, Layout):
                self.parameters.append(Parameter(name, argument))
            elif argument is not None:
                self.take(**{f"{name}{at}": field for at, field in enumerate(argument.fields)})

    def write(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def source(self) -> Source:
        header = f"def entry({', '.join(parameter.name for parameter in self.parameters)}):"
        return Source("\n".join([header, *self.lines, ""]), tuple(self.parameters))

    @contextmanager
    def indented(self, line: str) -> Iterator[None]:
        self.write(line)
        self.depth += 1
        yield
        self.depth -= 1

    @contextmanager
    def with_weights(self) -> Iterator[None]:
        """A block that has no rows skips all of this. With groups, it loads other weights for each of its jobs."""
        if not self.grouped:
            self.write(f"start, stop = first + tl.program_id(0) * {self.tile}, end")
        each_job = "for job in range(first + tl.program_id(0), end, tl.num_programs(0)):"
        with self.indented(each_job if self.grouped else "if start < stop:"):
            if self.grouped:
                self.write("group = tl.load(jobs + 3 * job).to(tl.int64)")
                self.write("start, stop = tl.load(jobs + 3 * job + 1), tl.load(jobs + 3 * job + 2)")
            self.write(f"zero, largest = tl.full((), 0.0, tl.float16), tl.full((), {LARGEST_HALF}, tl.float16)")
            for side in sorted(set(self.padded.widths)):
                self.write(f"down{side}, across{side} = tl.arange(0, {side})[:, None], tl.arange(0, {side})[None, :]")
            for at in () if self.streams else self.blocks:
                self.write(f"weights{at} = {self._loaded(at)}")
            yield

    def _loaded(self, at: int) -> str:
        block = self.blocks[at]
        place = f"{block.offset} + down{block.rows} * {block.columns} + across{block.columns}"
        return f"tl.load({self.own('weights', self.padded)} + {place})"

    def weights(self, at: int) -> str:
        return self._loaded(at) if self.streams else f"weights{at}"

    def own(self, weights: str, network: Network) -> str:
        """Where the weights of the job's network begin."""
        return f"{weights} + group * {network.size}" if self.grouped else weights

    @contextmanager
    def tiles(self) -> Iterator[None]:
        stride = self.tile if self.grouped else f"tl.num_programs(0) * {self.tile}"
        # Addresses that are computed before the loop would take the registers that streaming is to free.
        tops = (
            f"tl.range(start, stop, {stride}, disable_licm=True)" if self.streams else f"range(start, stop, {stride})"
        )
        with self.indented(f"for top in {tops}:"):
            self.write(f"row = top + tl.arange(0, {self.tile})[:, None]")
            self.write("live = row < stop")
            if self.grouped:
                self.write("row = tl.load(order + row, mask=live, other=0)")
            yield

    def rows_of(self, tensor: str, value: int, width: int, row: str = "row") -> str:
        """The addresses and mask that lay a tensor's rows over the first `width` columns of a value."""
        side = self.padded.widths[value]
        mask = "live" if width == side else f"live & (across{side} < {width})"
        return f"{tensor} + {row}.to(tl.int64) * {width} + across{side}, mask={mask}"

    def sum_of(self, name: str, terms: Sequence[tuple[str, str]], start: str | None = None) -> None:
        for left, right in terms:
            self.write(f"{name} = tl.dot({left}, {right}, {start})")
            start = name
        if start != name:
            self.write(f"{name} = {start}")

    def values(self, inputs: Sequence[Layout], row: str = "row") -> None:
        for value in self.needed:
            if value < len(inputs):
                place = self.rows_of(f"input{value}", value, self.network.widths[value], row)
                loaded = f"tl.load({place}, other=0.0)"
                self.write(f"value{value} = {loaded if inputs[value].dtype == 'float16' else _halved(loaded)}")
                continue
            terms = [
                (f"value{b.source}", f"tl.trans({self.weights(at)})")
                for at, b in self.blocks.items()
                if b.target == value
            ]
            self.sum_of(f"sum{value}", terms)
            rectified = self.network.is_rectified(value)
            self.write(f"value{value} = {_halved(f'sum{value}', 'zero' if rectified else '-largest')}")
            if rectified:
                self.write(f"sum{value} = tl.maximum(sum{value}, 0.0)")

    def incoming(self, at: int, output: Output) -> str:
        """An output's gradient. Single columns load straight into a product's layout, with no shared memory."""
        if output.width > _FEW_COLUMNS:
            return f"tl.load({self.rows_of(f'd_output{at}', output.value, output.width)}, other=0.0)"
        joined = "0.0"
        for column in range(output.width):
            loaded = f"tl.load(d_output{at} + row.to(tl.int64) * {output.width} + {column}, mask=live, other=0.0)"
            joined = f"tl.where(across{self.padded.widths[output.value]} == {column}, {loaded}, {joined})"
        return joined

    def gradient(self, value: int) -> None:
        """Sums into `d_sum{value}` what the outputs and the later layers contribute."""
        name = f"d_sum{value}"
        self.write(f"{name} = tl.full(({self.tile}, {self.padded.widths[value]}), 0.0, tl.float32)")
        for at, output in enumerate(self.network.outputs):
            if output.value == value:
                self.write(f"result{at} = {_activated(output)}")
                slope = {"none": "1.0", "exp": f"result{at}", "sigmoid": f"result{at} * (1.0 - result{at})"}
                self.write(f"{name} += {self.incoming(at, output)} * {slope[output.activation]}")
        terms = [(f"d_value{b.target}", self.weights(at)) for at, b in self.blocks.items() if b.source == value]
        self.sum_of(name, terms, name)


def forward_source(network: Network, signature: Signature, tile: int) -> Source:
    over, jobs, inputs, outputs, weights = signature.fields
    code = _Pass(network, tile, over, jobs, network.needed_for(outputs.fields))
    code.take(input=inputs, output=outputs, weights=weights)
    with code.with_weights(), code.tiles():
        code.values(inputs.fields)
        for at, (output, layout) in enumerate(zip(network.outputs, outputs.fields, strict=True)):
            if layout is not None:
                place = code.rows_of(f"output{at}", output.value, output.width)
                code.write(f"tl.store({place}, value={_activated(output)})")
    return code.source()


def _is_wide(block: Block) -> bool:
    """Such a block's gradient is summed transposed, since the fastest products need 64 rows."""
    return block.columns > block.rows


def backward_source(network: Network, signature: Signature, tile: int) -> Source:
    over, jobs, rows, inputs, d_outputs, d_inputs, d_weights, weights = signature.fields
    code = _Pass(network, tile, over, jobs, network.needed_for(network.outputs))
    code.take(rows=rows, input=inputs, d_output=d_outputs, d_input=d_inputs, d_weights=d_weights, weights=weights)
    with code.with_weights():
        for at, block in () if code.streams else code.blocks.items():
            shape = max(block.rows, block.columns), min(block.rows, block.columns)
            code.write(f"d_weights{at} = tl.full({shape}, 0.0, tl.float32)")
        with code.tiles():
            code.write(f"chosen = {'row' if rows is None else 'tl.load(rows + row, mask=live, other=0)'}")
            code.values(inputs.fields, "chosen")
            for value in reversed([value for value in code.needed if value >= len(network.inputs)]):
                _layer_gradient(code, value)
            for value, layout in enumerate(d_inputs.fields):
                if layout is not None:
                    code.gradient(value)
                    place = code.rows_of(f"d_input{value}", value, network.widths[value])
                    result = _halved(f"d_sum{value}") if layout.dtype == "float16" else f"d_sum{value}"
                    code.write(f"tl.store({place}, value={result})")
        for at in () if code.streams else code.blocks:
            _add_weight_gradient(code, at)
    return code.source()


def _layer_gradient(code: _Pass, value: int) -> None:
    code.gradient(value)
    code.write(f"d_value{value} = {_halved(f'd_sum{value}')}")
    if code.network.is_rectified(value):
        code.write(f"d_value{value} = tl.where(value{value} > zero, d_value{value}, zero)")
    for at, block in code.blocks.items():
        if block.target == value:
            factors = f"d_value{value}", f"value{block.source}"
            left, right = reversed(factors) if _is_wide(block) else factors
            code.sum_of(f"d_weights{at}", [(f"tl.trans({left})", right)], None if code.streams else f"d_weights{at}")
            if code.streams:
                _add_weight_gradient(code, at)


def _add_weight_gradient(code: _Pass, at: int) -> None:
    block, whole = code.network.blocks[at], code.blocks[at]
    down, across = f"down{whole.rows}", f"across{whole.columns}"
    place = f"{code.own('d_weights', code.network)} + {block.offset} + {down} * {block.columns} + {across}"
    total = f"tl.trans(d_weights{at})" if _is_wide(whole) else f"d_weights{at}"
    mask = f"({down} < {block.rows}) & ({across} < {block.columns})"
    code.write(f"tl.atomic_add({place}, {total}, mask={mask}, sem='relaxed')")
