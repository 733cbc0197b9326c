"""One Python function, run over many indices on CPU threads or in CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rayloom.compute import cache, cpu, cuda, graphs, threads
from rayloom.compute.arguments import Signature, pack
from rayloom.compute.language import Function

_SMALLEST_PART = 256
_PARTS_PER_THREAD, _PARTS_OF_A_LONG_JOB, _LONG_JOB = 4, 32, 2**15  # so that a slow thread holds up little
_BLOCKS_PER_MULTIPROCESSOR = 16


class Kernel:
    """`kernel(over, *arguments)` runs `source(index, *arguments)` for each index, on the tensors' device.

    `over` is a count, or an int32 tensor (first, end) that is read when the kernel runs. Arguments are tensors,
    numbers, 1-D NumPy arrays (which arrive as vectors), None, `Constant`s, `@function`s, and tuples or named tuples of
    those. Indices into tensors are not checked.
    """

    def __init__(self, source: Callable[..., None]) -> None:
        self.function, self.name, self.__doc__ = Function(source), source.__name__, source.__doc__
        self.word_counts: dict[Signature, int] = {}  # for each signature that it has been launched with
        self._loaded: dict[tuple[Signature, torch.device], Any] = {}

    def __call__(self, over: int | Tensor, *arguments: Any) -> None:
        signature, words, device, kept = pack(self.name, over, arguments)
        if (code := self._loaded.get((signature, device))) is None:
            self.word_counts[signature] = len(words)
            self._loaded[signature, device] = code = self._load(signature, device)
        if device.type == "cpu":
            long = not isinstance(over, Tensor) and over >= _LONG_JOB
            grain, most = _SMALLEST_PART, threads.count() * (_PARTS_OF_A_LONG_JOB if long else _PARTS_PER_THREAD)
        else:
            grain, most = cuda.BLOCK_THREADS, cuda.multiprocessors(device) * _BLOCKS_PER_MULTIPROCESSOR
        parts = most if isinstance(over, Tensor) else max(1, min(most, -(-over // grain)))
        graphs.submit(graphs.Launch(device, code, words, parts, kept))

    def ptx(self, signature: Signature, architecture: int) -> str:
        return cuda.compile_ptx(self.function, signature, self.word_counts[signature], architecture)

    def _load(self, signature: Signature, device: torch.device) -> Any:
        inputs = (self.function, signature)
        if device.type == "cpu":
            return cpu.load(self.name, inputs, lambda: cpu.compile_kernel(self.function, signature))
        architecture = cuda.architecture(device)
        cubin = cache.cached(
            self.name,
            (*inputs, architecture, cache.version(cuda.PACKAGE), torch.version.cuda),
            lambda: cuda.assemble(self.ptx(signature, architecture), architecture),
        )
        return cuda.Loaded(cuda.Binary(cubin), device)


def kernel(source: Callable[..., None]) -> Kernel:
    return Kernel(source)
