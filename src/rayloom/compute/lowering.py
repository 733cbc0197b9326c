"""Teaches Numba the kernel language, and turns a kernel's source into a function that Numba can compile."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from rayloom.compute import cache, language
from rayloom.compute.arguments import Constant, Lanes, Record, Signature
from rayloom.compute.emitter import BOOL, FLOAT, INT, LONG, STORAGE, Emitter, Layout, Value, element, lanes

_SCALARS = {types.float32: FLOAT, types.int32: INT, types.int64: LONG, types.boolean: BOOL}


class VectorType(types.Type):
    def __init__(self, scalar: types.Type, count: int) -> None:
        self.scalar, self.count = scalar, count
        super().__init__(f"{scalar}x{count}")


class BufferType(types.Type):
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        super().__init__(f"buffer_{layout.dtype}_{layout.width}_{layout.alignment}")


@dataclass(frozen=True)
class Target:
    """One of Numba's back ends. `jit` compiles a function that kernels call."""

    extending: ModuleType
    templates: ModuleType
    jit: Callable[..., Any]
    architecture: int = 0


def _numba_type(value: Value) -> types.Type:
    if value is None:
        return types.none
    scalar = next(scalar for scalar, kind in _SCALARS.items() if kind == element(value))
    return VectorType(scalar, lanes(value)) if lanes(value) else scalar


def _llvm_type(kind: types.Type) -> ir.Type:
    if isinstance(kind, VectorType):
        return ir.VectorType(_SCALARS[kind.scalar], kind.count)
    if isinstance(kind, types.BaseTuple):
        return ir.LiteralStructType([_llvm_type(part) for part in kind])
    if isinstance(kind, BufferType):
        return LONG
    if types.unliteral(kind) not in _SCALARS:
        raise TypeError(f"kernels do not compute in {kind}; convert integers with to_float")
    return _SCALARS[types.unliteral(kind)]


def _operand(emit: Emitter, kind: types.Type, value: Value) -> Value:
    if isinstance(kind, BufferType):
        return emit.memory(value, kind.layout)
    if isinstance(kind, types.BaseTuple):
        return tuple(emit.builder.extract_value(value, index) for index in range(len(kind)))
    return LONG(kind.literal_value) if isinstance(kind, types.IntegerLiteral) else value


@functools.cache
def _result_type(write: Callable[..., Value], kinds: tuple[types.Type, ...]) -> types.Type:
    """Found by writing the instructions into a scrap function, so that no primitive states its type twice."""
    scrap = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [_llvm_type(kind) for kind in kinds]), "scrap")
    emit = Emitter(ir.IRBuilder(scrap.append_basic_block()))
    return _numba_type(write(emit, *(_operand(emit, *pair) for pair in zip(kinds, scrap.args, strict=True))))


def _emitter(context: Any, builder: ir.IRBuilder) -> Emitter:
    return Emitter(builder, getattr(context, "rayloom_architecture", 0))


def _declare(target: Target, name: Any, write: Callable[..., Value], patterns: list[tuple[Any, ...]]) -> None:
    def generic(_: Any, kinds: tuple[types.Type, ...], keywords: Any) -> Any:
        if name in language.OPERATORS and not any(isinstance(kind, VectorType | BufferType) for kind in kinds[:2]):
            return None
        if name in language.OPERATORS and isinstance(kinds[0], types.BaseTuple):
            return None
        return target.templates.signature(_result_type(write, kinds), *kinds)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[Value]) -> Value:
        emit = _emitter(context, builder)
        result = write(emit, *(_operand(emit, *pair) for pair in zip(signature.args, values, strict=True)))
        return context.get_dummy_value() if result is None else result

    members = {"key": staticmethod(name), "generic": generic, "prefer_literal": name in language.LITERAL}
    template = type(name.__name__, (target.templates.AbstractTemplate,), members)
    target.templates.infer_global(name, types.Function(template))
    for pattern in patterns:
        target.extending.lower_builtin(name, *pattern)(lower)


def install(target: Target) -> None:
    """Call once for each back end."""
    extending = target.extending

    @extending.register_model(VectorType)
    @extending.register_model(BufferType)
    class Model(extending.models.PrimitiveModel):  # type: ignore[name-defined]
        def __init__(self, manager: Any, kind: types.Type) -> None:
            super().__init__(manager, kind, _llvm_type(kind))

    @extending.infer_getattr
    class Components(target.templates.AttributeTemplate):  # type: ignore[name-defined]
        key = VectorType

        def generic_resolve(self, kind: VectorType, name: str) -> types.Type | None:
            return kind.scalar if name in tuple("xyzw"[: kind.count]) else None

    @extending.lower_getattr_generic(VectorType)
    def component(context: Any, builder: ir.IRBuilder, kind: VectorType, value: Value, name: str) -> Value:
        return builder.extract_element(value, INT("xyzw".index(name)))

    for name, write in language.PRIMITIVES.items():
        _declare(target, name, write, [(types.VarArg(types.Any),)])
    patterns = [
        (VectorType, types.VarArg(types.Any)),
        (types.Number, VectorType),
        (BufferType, types.VarArg(types.Any)),
    ]
    for name, write in language.OPERATORS.items():
        _declare(target, name, write, [*patterns, (VectorType, VectorType)])


def _narrowed(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_narrowed, value))
    return np.float32(value) if type(value) is float else value


def rebound(source: Callable[..., Any], target: Target, **names: Any) -> FunctionType:
    """`source` with float32 constants, and with the functions that it calls compiled for `target`."""
    scope = {"__name__": source.__module__, **names}
    for name in set(source.__code__.co_names) & source.__globals__.keys() - names.keys():
        value = source.__globals__[name]
        scope[name] = compiled(value, target) if isinstance(value, language.Function) else _narrowed(value)
    return FunctionType(source.__code__.replace(co_consts=_narrowed(source.__code__.co_consts)), scope)


def compiled(function: language.Function, target: Target) -> Any:
    return _compiled(function, target, cache.describe(function))  # a notebook may have changed what it names


@functools.cache
def _compiled(function: language.Function, target: Target, description: str) -> Any:
    return target.jit(rebound(function.source, target))


def _argument_type(target: Target, signature: Signature) -> types.Type:
    if isinstance(signature, Record):
        return types.BaseTuple.from_types([_argument_type(target, field) for field in signature.fields], signature.kind)
    if isinstance(signature, Lanes):
        return VectorType(types.float32 if signature.is_float else types.int32, signature.length)
    if isinstance(signature, language.Function):
        return compiled(signature, target)._numba_type_
    if isinstance(signature, Layout):
        if signature.dtype not in STORAGE:
            raise TypeError(f"kernels take tensors of {', '.join(STORAGE)}, not {signature.dtype}")
        return BufferType(signature)
    if isinstance(signature, Constant):
        return types.boolean if isinstance(signature.value, bool) else types.int64
    return {int: types.int64, float: types.float32, None: types.none}[signature]


def _argument(
    target: Target, context: Any, builder: ir.IRBuilder, signature: Signature, words: Iterator[Value]
) -> Value:
    kind = _argument_type(target, signature)
    if isinstance(signature, Record):
        fields = [_argument(target, context, builder, field, words) for field in signature.fields]
        return context.make_tuple(builder, kind, fields)
    if isinstance(signature, Lanes):
        bits = Emitter(builder).vector([builder.trunc(next(words), INT) for _ in range(signature.length)])
        return builder.bitcast(bits, _llvm_type(kind))
    if isinstance(signature, Constant):
        return context.get_constant(kind, signature.value)
    if signature is None or isinstance(signature, language.Function):
        return context.get_dummy_value()
    return builder.bitcast(builder.trunc(next(words), INT), FLOAT) if signature is float else next(words)


def unpacker(target: Target, signature: Signature, word: Callable[[ir.IRBuilder, Value, int], Value]) -> Any:
    """The inverse of `flatten`, for compiled code. `word` reads one word from what the entry point was given."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, values: list[Value]) -> Value:
        return _argument(
            target, context, builder, signature, (word(builder, values[0], index) for index in range(2**16))
        )

    def unpack(_: Any, words: types.Type) -> Any:
        return _argument_type(target, signature)(words), lower

    return target.extending.intrinsic(unpack)
