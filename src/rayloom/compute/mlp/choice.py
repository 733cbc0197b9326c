"""Picks the evaluator that suits a device."""

import importlib.metadata

from torch import Tensor

from rayloom.compute import cache, cuda
from rayloom.compute.mlp import tensor_cores
from rayloom.compute.mlp.network import Evaluator, Network
from rayloom.compute.mlp.torch_products import TorchProductEvaluator
from rayloom.compute.mlp.vector_units import VectorUnitEvaluator

_OLDEST_TRITON = (3, 6)


def _has_triton() -> bool:
    """Without importing it, which a start from the cache never needs."""
    try:
        major, minor, *_ = cache.version(tensor_cores.PACKAGE).split(".")
    except importlib.metadata.PackageNotFoundError:
        return False
    return (int(major), int(minor)) >= _OLDEST_TRITON


def evaluator(network: Network, weights: Tensor) -> Evaluator:
    """Runs `network` with the flat float32 `weights`, on their device. Call `load` before its first use."""
    if weights.device.type == "cpu":
        return VectorUnitEvaluator(network, weights)
    if _has_triton() and tensor_cores.fits(network, cuda.architecture(weights.device)):
        return tensor_cores.TensorCoreEvaluator(network, weights)
    return TorchProductEvaluator(network, weights)
