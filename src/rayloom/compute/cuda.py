"""Compiles, loads and launches code for NVIDIA GPUs. Every entry point takes only 64-bit words.

This is the one file that knows numba-cuda and the CUDA driver.
"""

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from rayloom.collector import without_collection
from rayloom.compute.arguments import Signature
from rayloom.compute.language import Function

BLOCK_THREADS = 128
PACKAGE, MODULE = "numba-cuda", "numba_cuda"


class Binary(NamedTuple):
    """Machine code for one architecture, and what a launch of it needs."""

    cubin: bytes
    threads: int = BLOCK_THREADS
    shared_bytes: int = 0


def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def _numba_cuda() -> Any:
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 still names it, and NumPy 2.5 has none
    import numba.cuda.extending
    from numba.cuda.typing import templates

    from rayloom.compute import lowering

    lowering.install(lowering.Target(numba.cuda.extending, templates, numba.cuda.jit))
    return numba.cuda


@functools.cache
def _target(architecture: int) -> Any:
    from rayloom.compute import lowering

    cuda = _numba_cuda()
    jit = cuda.jit(device=True, fastmath=True, forceinline=True)
    return lowering.Target(cuda.extending, cuda.typing.templates, jit, architecture)


body: Any = None  # all four are bound for each kernel
unpack: Any = None
grid: Any = None
gridsize: Any = None


def _entry(words: Any) -> None:
    span, arguments = unpack(words)
    index, end = span[0] + grid(1), span[1]
    while index < end:
        body(index, *arguments)
        index += gridsize(1)


def compile_ptx(kernel: Function, signature: Signature, word_count: int, architecture: int) -> str:
    """Needs no GPU."""
    from rayloom.compute import lowering

    cuda, target, capability = _numba_cuda(), _target(architecture), divmod(architecture, 10)
    unpack = lowering.unpacker(target, signature, lambda code, words, at: code.extract_value(words, at))
    body = lowering.compiled(kernel, target)
    entry = lowering.rebound(_entry, target, body=body, unpack=unpack, grid=cuda.grid, gridsize=cuda.gridsize)
    cuda.descriptor.cuda_target.target_context.rayloom_architecture = architecture
    # The functions that a kernel calls would be compiled for the current device, if there were one.
    device = SimpleNamespace(compute_capability=capability)
    with mock.patch.object(cuda.dispatcher, "get_current_device", return_value=device):
        words = cuda.types.UniTuple(cuda.types.int64, word_count)
        ptx, _ = cuda.compile_ptx(entry, (words,), cc=capability, fastmath=True)
    (name,) = re.findall(r"\.entry (\w+)\(", ptx)
    return ptx.replace(name, "entry")


def assemble(ptx: str, architecture: int) -> bytes:
    """A driver runs machine code from a newer toolkit, but refuses its PTX."""
    from cuda.bindings import nvjitlink

    major, minor = nvjitlink.version()
    newest = (major - 4, minor)  # the PTX of CUDA 13.2 is 9.2; a newer compiler may label the same text higher
    ptx = re.sub(
        r"\.version (\d+)\.(\d+)", lambda m: ".version {}.{}".format(*min((int(m[1]), int(m[2])), newest)), ptx
    )
    linker, text = nvjitlink.create(1, [f"-arch=sm_{architecture}"]), ptx.encode() + b"\0"
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


def _driver(name: str, *arguments: Any) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} failed: {status!r}")
    return results[0] if results else None


@functools.cache
def _primary_context(index: int) -> Any:
    _driver("cuInit", 0)
    return _driver("cuDevicePrimaryCtxRetain", _driver("cuDeviceGet", index))


@contextlib.contextmanager
def _context(device: torch.device) -> Iterator[None]:
    """PyTorch's own context, which is not yet current on a thread that has made no CUDA call."""
    _driver("cuCtxPushCurrent", _primary_context(device.index))
    try:
        yield
    finally:
        _driver("cuCtxPopCurrent")


class Loaded:
    """A binary's function `entry`, on one device."""

    def __init__(self, binary: Binary, device: torch.device) -> None:
        from cuda.bindings.driver import CUfunction_attribute

        self.binary, self.device = binary, device
        with _context(device):
            self.function = _driver("cuModuleGetFunction", _driver("cuModuleLoadData", binary.cubin), b"entry")
            if binary.shared_bytes:
                limit = CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _driver("cuFuncSetAttribute", self.function, limit, binary.shared_bytes)

    def launch(self, words: Sequence[int], blocks: int) -> None:
        """Queues the function on PyTorch's current stream."""
        parameters = (tuple(words), (ctypes.c_int64,) * len(words))
        stream = torch.cuda.current_stream(self.device).cuda_stream
        shape = (blocks, 1, 1, self.binary.threads, 1, 1)
        with _context(self.device):
            _driver("cuLaunchKernel", self.function, *shape, self.binary.shared_bytes, stream, parameters, 0)


def capture(launch_all: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A function that replays the launches as one CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with (
        without_collection(),  # freeing an older graph meanwhile would spoil the capture
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"),
    ):
        launch_all()
    return graph.replay
