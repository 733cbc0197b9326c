"""What kernels may call, beside Python's own arithmetic and control flow.

In a kernel, a 1-D tensor holds scalars and a 2-D tensor holds one `Vector` per row. Vectors have arithmetic,
comparisons, `v[k]`, `v.x`, `v.y`, `v.z` and `len`. Their integers wrap at 32 bits, and `>>` shifts zeros in.
An integer vector as an index gathers those rows, end to end.
Float literals are float32. Numba widens `int * float` to float64, so convert scalars with `to_float`.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from rayloom.compute.emitter import FLOAT, INT, LONG, Emitter, Memory, Value, lanes, shaped

type Vector = Any  # exists only inside kernels
type Buffer = Any  # a tensor, as a kernel sees it

# Each maps the name that kernels call to the function that writes its instructions.
PRIMITIVES: dict[Callable[..., Any], Callable[..., Value]] = {}
OPERATORS: dict[Callable[..., Any], Callable[..., Value]] = {}


class Function:
    """Python source that is compiled into the kernels that call it."""

    def __init__(self, source: Callable[..., Any]) -> None:
        self.source = source
        functools.update_wrapper(self, source)

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"{self.source.__name__} can be called only from a kernel")


def function(source: Callable[..., Any]) -> Function:
    """Lets kernels call `source`."""
    return Function(source)


def primitive(write: Callable[..., Value]) -> Callable[..., Any]:
    """Kernels call the result without `write`'s first argument."""
    PRIMITIVES[write] = write
    return write


@primitive
def vector(emit: Emitter, *parts: Value) -> Value:
    """Scalars and vectors, joined end to end."""
    scalars = emit.alike(*(scalar for part in parts for scalar in emit.parts(part)))
    return emit.alike(emit.vector(scalars))[0]


@primitive
def arange(emit: Emitter, count: Value) -> Value:
    """The integer vector 0, 1, ..., count - 1, for a literal count."""
    return emit.vector([INT(lane) for lane in range(count.constant)])


@primitive
def zeros_like(emit: Emitter, value: Value) -> Value:
    return value.type(None)


@primitive
def xyz(emit: Emitter, value: Value) -> Value:
    return emit.shuffle(value, value, range(3))


@primitive
def section(emit: Emitter, value: Value, first: Value, count: Value) -> Value:
    """`count` lanes from `first` on, for literal numbers."""
    return emit.shuffle(value, value, range(first.constant, first.constant + count.constant))


@primitive
def to_float(emit: Emitter, value: Value) -> Value:
    return emit.convert(value, FLOAT)


@primitive
def to_int(emit: Emitter, value: Value) -> Value:
    """Rounds towards zero, to 32 bits."""
    return emit.convert(value, INT)


@primitive
def exponent(emit: Emitter, value: Value) -> Value:
    """floor(log2(value)), where that is a normal float."""
    return emit.apply("sub", emit.apply("lshr", emit.builder.bitcast(value, shaped(INT, lanes(value))), 23), 127)


@primitive
def bit_mask(emit: Emitter, conditions: Value) -> Value:
    """An integer whose bit k is lane k of a comparison."""
    if emit.architecture:
        bits = emit.select(conditions, emit.vector([INT(1 << lane) for lane in range(lanes(conditions))]), 0)
        return emit.convert(total(emit, bits), LONG)
    return emit.builder.zext(emit.builder.bitcast(conditions, ir.IntType(lanes(conditions))), LONG)


@primitive
def count_bits(emit: Emitter, value: Value) -> Value:
    """Of an integer's 64."""
    return emit.builder.ctpop(emit.convert(value, LONG))


@primitive
def clamp(emit: Emitter, value: Value, low: Value, high: Value) -> Value:
    """NaN becomes `low`."""
    return emit.minimum(emit.maximum(value, low), high)


@primitive
def absolute(emit: Emitter, value: Value) -> Value:
    return emit.maximum(value, emit.apply("sub", 0, value))


@primitive
def total(emit: Emitter, value: Value) -> Value:
    """The sum of a vector's lanes; of a comparison, the number that are true."""
    return emit.fold(functools.partial(emit.apply, "add"), emit.alike(value, 0)[0])


@primitive
def running_sums(emit: Emitter, value: Value) -> Value:
    """Lane k is the sum of lanes 0 to k."""
    width = lanes(value)
    for shift in (2**power for power in range((width - 1).bit_length())):
        order = [lane - shift if lane >= shift else width for lane in range(width)]
        value = emit.apply("add", value, emit.shuffle(value, value.type(None), order))
    return value


@primitive
def group_sums(emit: Emitter, value: Value, like: Value) -> Value:
    """Sums of neighbouring lanes, as many as `like` has lanes."""
    group = lanes(value) // lanes(like)
    members = (emit.shuffle(value, value, range(first, lanes(value), group)) for first in range(group))
    return functools.reduce(functools.partial(emit.apply, "add"), members)


@primitive
def spread(emit: Emitter, value: Value, like: Value) -> Value:
    """Each lane repeated, to as many lanes as `like` has."""
    return emit.shuffle(value, value, [lane * lanes(value) // lanes(like) for lane in range(lanes(like))])


@primitive
def dot(emit: Emitter, left: Value, right: Value) -> Value:
    return total(emit, emit.apply("mul", left, right))


@primitive
def smallest(emit: Emitter, value: Value) -> Value:
    return emit.fold(emit.minimum, value)


@primitive
def largest(emit: Emitter, value: Value) -> Value:
    return emit.fold(emit.maximum, value)


def _over_corners(emit: Emitter, operation: str, low: Value, high: Value) -> Value:
    """Lane c combines, over the axes, high[axis] where bit `axis` of c is set and low[axis] elsewhere."""
    axes = lanes(low)
    choices = ([axis + axes * (corner >> axis & 1) for corner in range(2**axes)] for axis in range(axes))
    return functools.reduce(functools.partial(emit.apply, operation), (emit.shuffle(low, high, c) for c in choices))


@primitive
def corner_products(emit: Emitter, low: Value, high: Value) -> Value:
    """For each corner of the box from `low` to `high`, x fastest, the product of its coordinates."""
    return _over_corners(emit, "mul", low, high)


@primitive
def corner_xors(emit: Emitter, low: Value, high: Value) -> Value:
    return _over_corners(emit, "xor", low, high)


LITERAL = (arange, section)  # their integer arguments are known when a kernel is compiled

select = primitive(Emitter.select)
minimum = primitive(Emitter.minimum)
maximum = primitive(Emitter.maximum)
exp = primitive(Emitter.exp)
log = primitive(Emitter.log)
sqrt = primitive(Emitter.sqrt)

# prefetch(buffer, index) starts to bring a row into the CPU's cache.
prefetch = primitive(Emitter.prefetch)

# reserve(span, amount) moves the end of an int32 (first, end) on by `amount` atomically, and returns where it was.
reserve = primitive(Emitter.reserve)

# claim(counts, index) adds one to an int32 atomically, and returns what it was.
claim = primitive(Emitter.claim)

# accumulate(buffer, index, value) adds to float32s: atomically in CUDA, while a CPU thread must own the row.
accumulate = primitive(Emitter.accumulate)


@function
def lowest_bit(bits: int) -> int:
    """The place of the lowest set bit."""
    return count_bits((bits - 1) & ~bits)


@function
def normalised(direction: Vector) -> Vector:
    return direction * (1.0 / sqrt(dot(direction, direction)))


@function
def random_bits(keys: Vector) -> Vector:
    """Scrambles each integer lane."""
    keys = (keys ^ (keys >> 16)) * 0x7FEB352D
    keys = (keys ^ (keys >> 15)) * 0x846CA68B
    return keys ^ (keys >> 16)


@function
def uniform(seed: int, index: int, streams: Vector) -> Vector:
    """One number in [0, 1) for each of the integer `streams`, independent for each seed and index."""
    bits = random_bits(random_bits(vector(seed * 0x9E3779B9 + index)).x + streams * 0x85EBCA6B)
    return to_float(bits >> 8) * 2.0**-24


def _item(emit: Emitter, container: Value, index: Value) -> Value:
    if isinstance(container, Memory):
        return emit.load(container, index)
    return emit.builder.extract_element(container, emit.convert(index, INT))


def _binary(method: Callable[..., Value], name: str) -> Callable[..., Value]:
    return lambda emit, left, right: method(emit, name, left, right)


_INSTRUCTIONS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "and": "and_", "or": "or_", "xor": "xor"}
for _name, _instruction in (_INSTRUCTIONS | {"lshift": "shl", "rshift": "lshr"}).items():
    for _form in (f"__{_name}__", f"__i{_name}__"):
        OPERATORS[getattr(operator, _form)] = _binary(Emitter.apply, _instruction)
for _name, _relation in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    OPERATORS[getattr(operator, _name)] = _binary(Emitter.compare, _relation)
OPERATORS[operator.neg] = lambda emit, value: emit.apply("sub", 0, value)
OPERATORS[len] = lambda emit, value: INT(lanes(value))
OPERATORS[operator.getitem] = _item
OPERATORS[operator.setitem] = Emitter.store
