"""Runs the GPU's side of the host code where there is no GPU.

Tensors that are put on "cuda" stay in main memory but are marked, and PyTorch's rules about mixing devices are
enforced on them. Kernels are compiled for the CPU, with the types and sizes that a GPU would be given.
"""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from rayloom.baked import tuning
from rayloom.compute import cuda, devices, threads
from rayloom.compute.kernels import Kernel
from rayloom.compute.mlp import choice, tensor_cores, vector_units
from rayloom.signals import shape_source, sphere_tracing
from rayloom.volume import sampling

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_FACTS = {"device", "_parse_to", "data_ptr", "dim", "ndim", "dtype", "shape", "is_contiguous", "__len__", "numel"}
_MAY_MIX = {"__set__", "copy_", "to", "_has_compatible_shallow_copy_type"}


def _on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def _is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda"))


class _Marks(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name == "device" and function.__name__ == "__get__":
            return GPU if _on_gpu(args[0]) else CPU
        if name in _FACTS:
            return function(*args, **kwargs or {})
        leaves = tree_leaves((args, kwargs or {}))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        gpu = any(map(_on_gpu, tensors))
        if gpu and name in ("numpy", "__array__"):
            raise TypeError("a GPU's tensor has no NumPy form")
        if gpu and name not in _MAY_MIX and any(each.dim() and not _on_gpu(each) for each in tensors):
            raise RuntimeError(f"{name} was given tensors on two devices")
        if named := [torch.device(leaf) for leaf in leaves if _is_device(leaf)] or [CPU] * (name == "cpu"):
            gpu = named[0].type == "cuda"
        if any(getattr(leaf, "on_gpu", False) != gpu for leaf in leaves if isinstance(leaf, torch.Generator)):
            raise RuntimeError(f"{name} was given a generator of another device")
        args, kwargs = tree_map(lambda leaf: CPU if _is_device(leaf) else leaf, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if name in ("to", "cpu") and _on_gpu(args[0]) != gpu:
            result = result.clone()
        for each in tree_leaves(result) if gpu and name != "copy_" else ():
            if isinstance(each, torch.Tensor):
                each.untyped_storage().on_gpu = True
        return result


class _Generator(torch.Generator):
    def __new__(cls, device=CPU):
        generator = super().__new__(cls)
        generator.on_gpu = torch.device(device).type == "cuda"
        return generator


def _loaded(address):
    def launch(words, blocks):
        threads.Program([[[threads.Call(address, words, 0, 1)]]]).run()

    return SimpleNamespace(launch=launch)


class _Evaluator(vector_units.VectorUnitEvaluator):
    def __init__(self, network, weights):
        super().__init__(network, weights)
        self._order = self._order.to(GPU)


@contextlib.contextmanager
def pretend_gpu():
    """Yields the list of graphs that were captured, each as the function that replays it."""
    load_kernel, load_network, captured = Kernel._load, vector_units._load, []

    def load(kernel, signature, device):
        address = load_kernel(kernel, signature, CPU)
        return address if device == CPU else _loaded(address)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "_load", load)
        patch.setattr(vector_units, "_load", lambda *arguments: _loaded(load_network(*arguments)))
        patch.setattr(tensor_cores, "TensorCoreEvaluator", _Evaluator)
        patch.setattr(choice, "_has_triton", lambda: True)
        patch.setattr(cuda, "capture", lambda launch_all, device: captured.append(launch_all) or launch_all)
        patch.setattr(cuda, "architecture", lambda device: 90)
        patch.setattr(cuda, "multiprocessors", lambda device: 132)
        patch.setattr(devices, "memory", lambda device: 80 * 2**30)
        patch.setattr(devices, "_obstacle", lambda device: None)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "synchronize", lambda device: None)
        patch.setattr(torch, "Generator", _Generator)
        patch.setattr(sampling, "_GPU_ROOM", (2**14, 2**18))
        patch.setattr(tuning, "_GPU_RAYS", 2**12)
        patch.setattr(sphere_tracing, "_GPU_RAYS", 2**12)
        patch.setattr(shape_source, "_SCORED_POINTS", 2**14)
        with _Marks():
            yield captured
