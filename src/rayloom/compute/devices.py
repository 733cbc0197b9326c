"""Choosing a device, and the few facts about it that shape the work."""

import importlib.util
import platform
from pathlib import Path

import numpy as np
import psutil
import torch

from rayloom.compute import cpu, cuda, threads
from rayloom.errors import RayloomError

OLDEST_ARCHITECTURE = 75
_ADD_CUDA = 'add GPU support with: pip install ".[cuda]" (in the Rayloom folder)'


def _obstacle(device: torch.device) -> str | None:
    if not torch.cuda.is_available():
        if torch.version.cuda is None and Path("/proc/driver/nvidia").exists():
            return "this PyTorch was built without CUDA; install a CUDA build of it"
        return "PyTorch finds no NVIDIA GPU; use --device cpu"
    if (device.index or 0) >= torch.cuda.device_count():
        return f"there are only {torch.cuda.device_count()} GPUs; count them from cuda:0"
    if cuda.architecture(device) < OLDEST_ARCHITECTURE:
        return f"the GPU is older than sm_{OLDEST_ARCHITECTURE}; use --device cpu"
    return None if importlib.util.find_spec(cuda.MODULE) else _ADD_CUDA


def unused_gpu() -> str | None:
    """Why an NVIDIA GPU in this machine cannot be used, if there is one that cannot."""
    present = torch.cuda.is_available() or (torch.version.cuda is None and Path("/proc/driver/nvidia").exists())
    return _obstacle(torch.device("cuda")) if present else None


def choose(name: str | torch.device | None = None) -> torch.device:
    """The named device; with no name, the GPU if it can be used and otherwise the CPU."""
    if name is None:
        name = "cpu" if _obstacle(torch.device("cuda")) else "cuda"
    kind, _, index = str(name).partition(":")
    if str(name) == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index.isdecimal() and int(index) < 128 if ":" in str(name) else True):
        raise RayloomError(f"{name}: no such device; choose cpu, cuda or cuda:N")
    if obstacle := _obstacle(torch.device(name)):
        raise RayloomError(f"{name}: {obstacle}")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def usable() -> list[torch.device]:
    gpus = torch.cuda.device_count() if is_gpu(choose()) else 0
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(gpus))]


def describe(device: torch.device) -> str:
    if is_gpu(device):
        return f"{torch.cuda.get_device_name(device)} (sm_{cuda.architecture(device)})"
    return f"{platform.machine()} {cpu.host().name}, {threads.count()} threads"


def memory(device: torch.device) -> int:
    """All of the device's bytes, whether free or not."""
    return torch.cuda.get_device_properties(device).total_memory if is_gpu(device) else psutil.virtual_memory().total


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def workers(device: torch.device) -> int:
    """How many items of `graphs.each` run at once."""
    return 1 if is_gpu(device) else threads.count()


def sample_rate(device: torch.device) -> float:
    """A rough guess at the samples that a small network trains on in a second, to size a job by."""
    return 2.5e6 * (cuda.multiprocessors(device) if is_gpu(device) else min(threads.count(), 16))


def widest_vector(device: torch.device) -> int:
    """How many neighbouring floats one index of an element-wise kernel should take."""
    return 4 if is_gpu(device) else 64


def compact_float(device: torch.device) -> torch.dtype:
    """The narrowest type that the device converts at no cost."""
    converts = is_gpu(device) or cpu.host().has("f16c") or not cpu.host().triple.startswith("x86")
    return torch.float16 if converts else torch.float32


def gradient_float(device: torch.device) -> torch.dtype:
    """The narrowest type that `accumulate` can add to."""
    return torch.float32 if is_gpu(device) else compact_float(device)


def large_zeros(*shape: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """For a table that is read at random. NumPy, unlike PyTorch, asks for huge pages, which make that faster."""
    if is_gpu(device):
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(shape, str(dtype).removeprefix("torch.")))


def wait(device: torch.device) -> None:
    if is_gpu(device):
        torch.cuda.synchronize(device)
