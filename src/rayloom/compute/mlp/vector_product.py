"""A register-blocked matrix product in LLVM IR, shaped to the processor's vector unit."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from rayloom.compute.cpu import Processor
from rayloom.compute.emitter import FLOAT, LONG, Emitter, Value

_MAX_TILE_ROWS = 12


class VectorUnit(NamedTuple):
    lanes: int
    registers: int

    @classmethod
    def of(cls, processor: Processor) -> "VectorUnit":
        if processor.has("avx512f"):
            return cls(16, 32)
        if processor.has("avx"):
            return cls(8, 16)
        return cls(4, 16 if processor.triple.startswith("x86") else 32)


class Matrix(NamedTuple):
    """float32 values in memory."""

    pointer: Value
    rows: int
    columns: int
    transposed: bool = False  # the memory then holds (columns, rows)

    def transpose(self) -> "Matrix":
        return Matrix(self.pointer, self.columns, self.rows, not self.transposed)


class ProductEmitter(Emitter):
    def __init__(self, builder: ir.IRBuilder, unit: VectorUnit) -> None:
        super().__init__(builder)
        self.unit = unit

    @contextmanager
    def loop(self, count: Value) -> Iterator[Value]:
        code, before = self.builder, self.builder.block
        test, body, after = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        index = code.phi(LONG)
        index.add_incoming(LONG(0), before)
        code.cbranch(self.compare("<", index, count), body, after)
        code.position_at_end(body)
        yield index
        index.add_incoming(code.add(index, LONG(1)), code.block)
        # Unrolled, these loops would crowd the instruction cache and spill the sums.
        keep_rolled = code.module.add_metadata([ir.MetaDataString(code.module, "llvm.loop.unroll.disable")])
        hints = code.module.add_metadata([ir.MetaDataString(code.module, test.name)])
        hints.operands = (hints, keep_rolled)
        code.branch(test).set_metadata("llvm.loop", hints)
        code.position_at_end(after)

    def variable(self, kind: ir.Type, count: int | None = None) -> Value:
        with self.builder.goto_entry_block():
            pointer = self.builder.alloca(kind, count)
        pointer.align = 64
        return pointer

    def matrix(self, rows: int, columns: int) -> Matrix:
        return Matrix(self.variable(FLOAT, rows * columns), rows, columns)

    def _at(self, matrix: Matrix, row: Value, column: Value, width: int) -> Value:
        major, minor, stride = (column, row, matrix.rows) if matrix.transposed else (row, column, matrix.columns)
        pointer = self.builder.gep(matrix.pointer, [self.apply("add", self.apply("mul", major, stride), minor)])
        return self.builder.bitcast(pointer, ir.VectorType(FLOAT, width).as_pointer())

    def read(self, matrix: Matrix, row: Value, column: Value, width: int) -> Value:
        return self.builder.load(self._at(matrix, row, column, width), align=4)

    def write(self, matrix: Matrix, row: Value, column: Value, value: Value) -> None:
        self.builder.store(value, self._at(matrix, row, column, value.type.count), align=4)

    def product(
        self,
        result: Matrix,
        terms: Sequence[tuple[Matrix, Matrix]],
        *,
        add: bool = False,
        relu: bool = False,
        gate: Matrix | None = None,
    ) -> None:
        """result (+)= the sum of left @ right over `terms`; then rectified, or zeroed where `gate` is not positive."""
        lanes, registers = self.unit
        panel = lanes * registers // 8
        for start in range(0, result.columns, panel):
            end = min(start + panel, result.columns)
            vectors = [(column, min(lanes, end - column)) for column in range(start, end, lanes)]
            fits = min(_MAX_TILE_ROWS, (registers - len(vectors) - 2) // len(vectors))
            tall = next((rows for rows in range(fits, fits // 2, -1) if result.rows % rows == 0), fits)
            whole, left_over = divmod(result.rows, tall)
            for first, tiles, height in ((0, whole, tall), (whole * tall, min(left_over, 1), left_over)):
                with self.loop(tiles) as tile:
                    top = self.apply("add", self.apply("mul", tile, tall), first)
                    rows = [self.apply("add", top, row) for row in range(height)]
                    for (row, column, width), value in self._tile(result, terms, rows, vectors, add):
                        if relu:
                            value = self.maximum(value, 0.0)
                        if gate is not None:
                            value = self.select(self.compare(">", self.read(gate, row, column, width), 0.0), value, 0.0)
                        self.write(result, row, column, value)

    def _tile(
        self,
        result: Matrix,
        terms: Sequence[tuple[Matrix, Matrix]],
        rows: list[Value],
        vectors: list[tuple[int, int]],
        add: bool,
    ) -> list[tuple[tuple[Value, int, int], Value]]:
        """The sums for one block of the result, which stay in registers throughout."""
        code = self.builder
        sums = {(row, *vector): self.variable(ir.VectorType(FLOAT, vector[1])) for row in rows for vector in vectors}
        for place, slot in sums.items():
            code.store(self.read(result, *place) if add else slot.type.pointee(None), slot)
        for left, right in terms:
            with self.loop(left.columns) as depth:
                factors = [self.read(right, depth, *vector) for vector in vectors]
                for row in rows:
                    (scale,) = self.parts(self.read(left, row, depth, 1))
                    for vector, factor in zip(vectors, factors, strict=True):
                        slot = sums[row, *vector]
                        code.store(self.apply("add", code.load(slot), self.apply("mul", factor, scale)), slot)
        return [(place, code.load(slot)) for place, slot in sums.items()]
