"""Turns Triton source into machine code. Needs no GPU and, unlike Triton's own launcher, no C compiler."""

import hashlib
import linecache
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rayloom.compute.mlp.tensor_cores_source import Source

_WARP_THREADS = 32
_POINTERS = {"float32": "*fp32", "float16": "*fp16", "int32": "*i32"}


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    threads: int
    registers: int  # of one thread
    spilled_bytes: int
    shared_bytes: int
    tensor_memory_columns: int
    word_count: int  # ours, then the scratch pointers that Triton appends


def function(source: Source) -> Callable[..., None]:
    """Triton reads a function's text through `inspect`, so the text is filed where that looks."""
    name = f"<rayloom-mlp-{hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source.text), None, source.text.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl}
    exec(compile(source.text, name, "exec"), scope)
    return scope["entry"]


def compiled(source: Source, architecture: int, warps: int) -> Compiled:
    kinds = {name: _POINTERS[layout.dtype] if layout else "i64" for name, layout in source.parameters}
    hints = {(at,): [["tt.divisibility", p.layout.alignment]] for at, p in enumerate(source.parameters) if p.layout}
    program = ASTSource(triton.JITFunction(function(source)), kinds, attrs=hints)
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder  # we keep our own cache, and the home folder may be read-only
        options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": True}
        kernel = triton.compile(program, GPUTarget("cuda", architecture, _WARP_THREADS), options)
        cubin, ptx, facts = kernel.asm["cubin"], kernel.asm["ptx"], kernel.metadata
        registers, spilled_bytes = _register_use(cubin, Path(folder))
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise RuntimeError("Triton asks for scratch memory; switch its instrumentation off")
    (parameters,) = re.findall(r"\.entry entry\(([^)]*)\)", ptx)
    resources = facts.num_warps * _WARP_THREADS, registers, spilled_bytes, facts.shared, facts.tmem_size or 0
    return Compiled(cubin, ptx, *resources, parameters.count(".param"))


def _register_use(cubin: bytes, folder: Path) -> tuple[int, int]:
    path = folder / "entry.cubin"
    path.write_bytes(cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(path)]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", report)
    return int(registers), int(stack)
