"""Compiles and loads code for the CPU. Every entry point is `void entry(int64 *words, int64 part, int64 parts)`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from rayloom.compute import cache
from rayloom.compute.arguments import Signature
from rayloom.compute.emitter import FAST_MATH, LONG
from rayloom.compute.language import Function

ENTRY = ir.FunctionType(ir.VoidType(), [LONG.as_pointer(), LONG, LONG])

_engines: list[llvm.ExecutionEngine] = []  # they own the memory that loaded code lives in


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=3, codemodel="jitdefault", jit=True)


@functools.cache
def host() -> Processor:
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def _after_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return module


def optimised(module: ir.Module, processor: Processor) -> llvm.ModuleRef:
    machine = processor.machine()
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return _after_passes(parsed, machine)


def load(name: str, inputs: tuple[Any, ...], build: Callable[[], llvm.ModuleRef]) -> int:
    """The address of `entry` in the module that `build` makes from `inputs`."""
    inputs = (*inputs, host(), cache.version("numba"), cache.version("llvmlite"))
    code = cache.cached(name, inputs, lambda: host().machine().emit_object(build()))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address("entry")


@functools.cache
def _target() -> Any:
    import numba.extending
    from numba.core.typing import templates

    from rayloom.compute import lowering

    options = {"fastmath": set(FAST_MATH), "error_model": "numpy", "_nrt": False}
    jit = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)
    target = lowering.Target(numba.extending, templates, jit)
    lowering.install(target)
    return target


body: Any = None  # both are bound for each kernel
unpack: Any = None


def _entry(words: Any, part: int, parts: int) -> None:
    span, arguments = unpack(words)
    first, count = span[0], span[1] - span[0]
    for index in range(first + count * part // parts, first + count * (part + 1) // parts):
        body(index, *arguments)


def compile_kernel(kernel: Function, signature: Signature) -> llvm.ModuleRef:
    import numba

    from rayloom.compute import lowering

    target = _target()
    unpack = lowering.unpacker(target, signature, lambda code, words, at: code.load(code.gep(words, [LONG(at)])))
    entry = lowering.rebound(_entry, target, body=lowering.compiled(kernel, target), unpack=unpack)
    kinds = numba.void(numba.types.CPointer(numba.int64), numba.int64, numba.int64)
    built = numba.cfunc(kinds, error_model="numpy", forceinline=True, _nrt=False)(entry)
    module = llvm.parse_assembly(built.inspect_llvm())
    for function in module.functions:
        if function.name == built.native_name:
            function.name = "entry"
        elif not function.is_declaration:
            function.linkage = "internal"
    return _after_passes(module, host().machine())
