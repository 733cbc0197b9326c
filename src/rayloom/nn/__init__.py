"""The engine's kernels as PyTorch modules and functions, for fields of your own."""

from rayloom.geometry.rays import camera_rays
from rayloom.nn.compositing import Composited, composite
from rayloom.nn.encoding import HashEncoding, spherical_harmonics
from rayloom.nn.marching import OccupancyGrid, RaySamples, march
from rayloom.nn.mlp import FusedMLP
from rayloom.nn.primitives import march_primitives

__all__ = [
    "Composited",
    "FusedMLP",
    "HashEncoding",
    "OccupancyGrid",
    "RaySamples",
    "camera_rays",
    "composite",
    "march",
    "march_primitives",
    "spherical_harmonics",
]
