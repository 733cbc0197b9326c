"""Arithmetic and memory access in LLVM IR, alike for scalars and vectors, on the CPU and in CUDA."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

type Value = Any  # an LLVM value, or a Python number that becomes a constant

FLOAT, INT, LONG, BOOL = ir.FloatType(), ir.IntType(32), ir.IntType(64), ir.IntType(1)
STORAGE = {"float32": FLOAT, "float16": ir.IntType(16), "int32": INT, "int64": LONG, "uint8": ir.IntType(8)}
_BYTES = {"float32": 4, "float16": 2, "int32": 4, "int64": 8, "uint8": 1}
LARGEST_HALF = 65504.0
_TO_EXPONENT = 1.5 * 2**23 + 127  # added to a whole float, it leaves the exponent field of 2^that in the low bits

# Without "nnan" and "ninf": a clamp must still turn a NaN into a valid index.
FAST_MATH = ("contract", "reassoc", "arcp", "nsz", "afn")

# Atomics on one address take turns, and ptxas joins those of a warp only if all of its threads are active. This sums
# the active threads' amounts one bit at a time, and lets the first of them add the total.
_RESERVE_AS_A_WARP = """{
    .reg .b32 active, lower, rest, place, votes, part, before, sum, first;
    .reg .pred yes;
    activemask.b32 active; mov.u32 lower, %lanemask_lt;
    mov.u32 rest, $2; mov.u32 place, 0; mov.u32 before, 0; mov.u32 sum, 0; mov.u32 first, 0;
NEXT_BIT:
    and.b32 part, rest, 1; setp.ne.u32 yes, part, 0; vote.sync.ballot.b32 votes, yes, active;
    popc.b32 part, votes; shl.b32 part, part, place; add.u32 sum, sum, part;
    and.b32 votes, votes, lower; popc.b32 part, votes; shl.b32 part, part, place; add.u32 before, before, part;
    add.u32 place, place, 1; shr.u32 rest, rest, 1; setp.ne.u32 yes, rest, 0; vote.sync.any.pred yes, yes, active;
    @yes bra NEXT_BIT;
    and.b32 part, active, lower; setp.eq.u32 yes, part, 0;
    @yes atom.global.add.u32 first, [$1], sum;
    brev.b32 part, active; clz.b32 part, part; shfl.sync.idx.b32 first, first, part, 31, active;
    add.u32 $0, first, before;
}"""


class Layout(NamedTuple):
    """How a tensor's rows lie in memory. A width of 0 means that each row is one scalar."""

    dtype: str
    width: int
    alignment: int


class Memory(NamedTuple):
    pointer: Value
    layout: Layout


def lanes(value: Value) -> int:
    """A vector's length; 0 for a scalar."""
    return value.type.count if isinstance(value.type, ir.VectorType) else 0


def element(value: Value) -> ir.Type:
    return value.type.element if lanes(value) else value.type


def shaped(kind: ir.Type, width: int) -> ir.Type:
    return ir.VectorType(kind, width) if width else kind


class Emitter:
    """Writes instructions. `architecture` is 0 for the CPU, and 90 for sm_90."""

    def __init__(self, builder: ir.IRBuilder, architecture: int = 0) -> None:
        self.builder, self.architecture = builder, architecture

    def vector(self, parts: Sequence[Value]) -> Value:
        result = ir.Constant(ir.VectorType(parts[0].type, len(parts)), ir.Undefined)
        for lane, part in enumerate(parts):
            result = self.builder.insert_element(result, part, INT(lane))
        return result

    def parts(self, value: Value) -> list[Value]:
        return [self.builder.extract_element(value, INT(lane)) for lane in range(lanes(value))] or [value]

    def shuffle(self, first: Value, second: Value, order: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(order)), list(order)))

    def convert(self, value: Value, kind: ir.Type) -> Value:
        source, target = element(value), shaped(kind, lanes(value))
        if source == kind:
            return value
        if kind == FLOAT:
            return (self.builder.uitofp if source == BOOL else self.builder.sitofp)(value, target)
        if source == FLOAT:
            return self.convert(self.builder.fptosi(value, shaped(INT, lanes(value))), kind)
        if source.width > kind.width:
            return self.builder.trunc(value, target)
        return (self.builder.sext if source == INT else self.builder.zext)(value, target)

    def broadcast(self, value: Value, width: int) -> Value:
        if not width or lanes(value) == width:
            return value
        if lanes(value):
            raise TypeError(f"vectors of {lanes(value)} and {width} lanes do not mix")
        single = self.vector([value])
        return self.shuffle(single, single, [0] * width)

    def alike(self, *operands: Value) -> list[Value]:
        """The operands in one type. Floats win over integers, and a vector's integers have 32 bits."""
        values = [FLOAT(v) if isinstance(v, float) else INT(v) if isinstance(v, int) else v for v in operands]
        width, kinds = max(map(lanes, values)), [element(value) for value in values]
        kind = next(kind for kind in (FLOAT, LONG, INT, BOOL) if kind in kinds)
        kind = INT if width and kind == LONG else kind
        return [self.broadcast(self.convert(value, kind), width) for value in values]

    def apply(self, operation: str, left: Value, right: Value) -> Value:
        """`operation` is an LLVM instruction, named without the "f" of its floating-point form."""
        left, right = self.alike(left, right)
        if element(left) == FLOAT:
            return getattr(self.builder, "f" + operation)(left, right, flags=FAST_MATH)
        return getattr(self.builder, operation)(left, right)

    def compare(self, relation: str, left: Value, right: Value) -> Value:
        left, right = self.alike(left, right)
        compare = self.builder.fcmp_ordered if element(left) == FLOAT else self.builder.icmp_signed
        return compare(relation, left, right)

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        chosen, otherwise = self.alike(chosen, otherwise)
        width = lanes(condition) or lanes(chosen)
        return self.builder.select(*(self.broadcast(value, width) for value in (condition, chosen, otherwise)))

    def minimum(self, value: Value, limit: Value) -> Value:
        return self.select(self.compare("<", value, limit), value, limit)

    def maximum(self, value: Value, limit: Value) -> Value:
        return self.select(self.compare(">", value, limit), value, limit)

    def fold(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        while (width := lanes(value)) > 2 and width % 2 == 0:
            value = combine(*(self.shuffle(value, value, range(at, at + width // 2)) for at in (0, width // 2)))
        result, *others = self.parts(value)
        for other in others:
            result = combine(result, other)
        return result

    def ptx(self, instruction: str, value: Value, result: ir.Type = FLOAT, registers: str = "=f,f") -> Value:
        """One PTX instruction on each lane."""
        kind = ir.FunctionType(result, [element(value)])
        done = [self.builder.asm(kind, f"{instruction} $0, $1;", registers, [x], False) for x in self.parts(value)]
        return self.vector(done) if lanes(value) else done[0]

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        module, kind = self.builder.module, ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments)

    def intrinsic(self, name: str, value: Value) -> Value:
        return self.call(f"llvm.{name}.{f'v{lanes(value)}' if lanes(value) else ''}f32", value.type, value)

    def polynomial(self, value: Value, coefficients: Sequence[float]) -> Value:
        """Coefficients come lowest power first. They are joined in pairs, so that few steps wait for another."""
        terms = list(coefficients)
        while len(terms) > 1:
            pairs, odd = zip(terms[::2], terms[1::2], strict=False), terms[len(terms) // 2 * 2 :]
            terms = [self.apply("add", self.apply("mul", high, value), low) for low, high in pairs] + odd
            value = self.apply("mul", value, value)
        return terms[0]

    def exp(self, value: Value) -> Value:
        power = self.apply("mul", value, math.log2(math.e))
        if self.architecture:
            return self.ptx("ex2.approx.ftz.f32", power)
        # Inline, since the C library takes one lane at a time: 2^whole from its bits, times a series for the rest.
        power = self.minimum(self.maximum(power, -100.0), 100.0)
        whole = self.intrinsic("rint", power)
        series = self.polynomial(
            self.apply("sub", power, whole), [math.log(2) ** n / math.factorial(n) for n in range(7)]
        )
        bits = self.builder.bitcast(self.apply("add", whole, _TO_EXPONENT), shaped(INT, lanes(value)))
        return self.apply("mul", series, self.builder.bitcast(self.apply("shl", bits, 23), value.type))

    def log(self, value: Value) -> Value:
        if self.architecture:
            return self.apply("mul", self.ptx("lg2.approx.ftz.f32", value), math.log(2))
        return self.intrinsic("log", value)

    def sqrt(self, value: Value) -> Value:
        return self.ptx("sqrt.approx.ftz.f32", value) if self.architecture else self.intrinsic("sqrt", value)

    def sigmoid(self, value: Value) -> Value:
        return self.apply("div", 1.0, self.apply("add", self.exp(self.apply("sub", 0.0, value)), 1.0))

    def memory(self, address: Value, layout: Layout) -> Memory:
        space = 1 if self.architecture else 0  # CUDA's global memory
        return Memory(self.builder.inttoptr(address, STORAGE[layout.dtype].as_pointer(space)), layout)

    def _place(self, memory: Memory, index: Value | tuple[Value, Value]) -> tuple[Value, int, int]:
        """Pointer, width and alignment of a row, or of the scalar at (row, column)."""
        dtype, width, alignment = memory.layout
        row, *column = (self._offset(part) for part in (index if isinstance(index, tuple) else (index,)))
        offset = self.builder.mul(row, LONG(width or 1))
        if column:
            offset, width, alignment = self.builder.add(offset, column[0]), 0, 1
        pointer = self.builder.gep(memory.pointer, [offset])
        kind = shaped(STORAGE[dtype], width).as_pointer(pointer.type.addrspace)
        return self.builder.bitcast(pointer, kind), width, max(alignment, _BYTES[dtype])

    def _offset(self, index: Value) -> Value:
        return LONG(index) if isinstance(index, int) else self.builder.zext(index, LONG)

    def load(self, memory: Memory, index: Value) -> Value:
        """Halves arrive as floats, and bytes as integers. A vector of indices gathers their rows, end to end."""
        if not isinstance(index, tuple | int) and lanes(index):
            value = self._gather(memory, index)
        else:
            pointer, _, alignment = self._place(memory, index)
            value = self.builder.load(pointer, align=alignment)
        if memory.layout.dtype != "float16":
            return self.convert(value, INT) if memory.layout.dtype == "uint8" else value
        if self.architecture:
            return self.ptx("cvt.f32.f16", value, FLOAT, "=f,h")
        halves = self.builder.bitcast(value, shaped(ir.HalfType(), lanes(value)))
        return self.builder.fpext(halves, shaped(FLOAT, lanes(value)))

    def _gather(self, memory: Memory, indices: Value) -> Value:
        code, (dtype, width, _) = self.builder, memory.layout
        if self.architecture:
            rows = self.parts(indices)
        else:  # through the stack: reading lanes from there costs the vector units nothing, unlike extracting them
            with code.goto_entry_block():
                slot = code.alloca(indices.type)
            code.store(indices, slot)
            hide = ir.FunctionType(INT.as_pointer(), [slot.type])  # or the optimiser would see through it
            scalars = code.asm(hide, "", "=r,0", [slot], False)
            rows = [code.load(code.gep(scalars, [INT(at)])) for at in range(lanes(indices))]
        values = [code.load(pointer, align=align) for pointer, _, align in (self._place(memory, row) for row in rows)]
        if (bits := 8 * _BYTES[dtype] * width) in (32, 64) and not self.architecture:  # move each row as one piece
            joined = self.vector([code.bitcast(value, ir.IntType(bits)) for value in values])
            return code.bitcast(joined, shaped(STORAGE[dtype], width * len(rows)))
        return self.vector([part for value in values for part in self.parts(value)])

    def store(self, memory: Memory, index: Value, value: Value) -> None:
        pointer, width, alignment = self._place(memory, index)
        stored, half = STORAGE[memory.layout.dtype], memory.layout.dtype == "float16"
        value = self.broadcast(self.convert(value, FLOAT if half else stored), width)
        if half and self.architecture:
            value = self.ptx("cvt.rn.f16.f32", value, stored, "=h,f")
        elif half:
            value = self.builder.fptrunc(value, shaped(ir.HalfType(), width))
            value = self.builder.bitcast(value, shaped(stored, width))
        self.builder.store(value, pointer, align=alignment)

    def prefetch(self, memory: Memory, index: Value) -> None:
        if not self.architecture:
            pointer = self.builder.bitcast(self._place(memory, index)[0], STORAGE["uint8"].as_pointer())
            self.call("llvm.prefetch.p0", ir.VoidType(), pointer, INT(0), INT(3), INT(1))  # data, to read, into L1

    def reserve(self, span: Memory, amount: Value) -> Value:
        end, amount = self._place(span, 1)[0], self.convert(amount, INT)
        if not self.architecture:
            return self.builder.atomic_rmw("add", end, amount, "monotonic")
        kind = ir.FunctionType(INT, [LONG, INT])
        return self.builder.asm(kind, _RESERVE_AS_A_WARP, "=r,l,r", [self.builder.ptrtoint(end, LONG), amount], True)

    def claim(self, counts: Memory, index: Value) -> Value:
        count = self._place(counts, index)[0]
        if not self.architecture:
            return self.builder.atomic_rmw("add", count, INT(1), "monotonic")
        kind, address = ir.FunctionType(INT, [LONG]), self.builder.ptrtoint(count, LONG)
        return self.builder.asm(kind, "atom.global.add.u32 $0, [$1], 1;", "=r,l", [address], True)

    def accumulate(self, memory: Memory, index: Value, value: Value) -> None:
        if not self.architecture:
            self.store(memory, index, self.apply("add", self.load(memory, index), value))
            return
        pointer, _, alignment = self._place(memory, index)
        group = alignment // 4 if self.architecture >= 90 else 1  # older chips add one float at a time
        slots = ",".join(f"${1 + lane}" for lane in range(group))
        text = f"red.global.add.v{group}.f32 [$0], {{{slots}}};" if group > 1 else "red.global.add.f32 [$0], $1;"
        kind, parts = ir.FunctionType(ir.VoidType(), [LONG] + [FLOAT] * group), self.parts(value)
        for at in range(0, len(parts), group):
            address = self.builder.add(self.builder.ptrtoint(pointer, LONG), LONG(4 * at))
            self.builder.asm(kind, text, "l" + ",f" * group, [address, *parts[at : at + group]], True)
