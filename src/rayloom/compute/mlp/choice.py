"""Picks the evaluator that suits a device."""

from torch import Tensor

from rayloom.compute.mlp.network import Evaluator, Network
from rayloom.compute.mlp.vector_units import VectorUnitEvaluator


def evaluator(network: Network, weights: Tensor) -> Evaluator:
    """Runs `network` with the flat float32 `weights`, on their device. Call `load` before its first use."""
    return VectorUnitEvaluator(network, weights)
