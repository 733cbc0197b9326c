"""Grids of density in NumPy's files."""

import contextlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rayloom.captures import checks
from rayloom.captures.layers import map_array
from rayloom.errors import RayloomError
from rayloom.progress import log

SUFFIXES = (".npy",)
MAX_VOXELS = 2**30

_MOST_CHANNELS = 4


def is_grid(path: Path) -> bool:
    """LLFF's cameras have the same suffix, and two dimensions."""
    with contextlib.suppress(OSError, RayloomError):
        return map_array(path).ndim > 2
    return False


def read_density(path: Path) -> NDArray[np.float32]:
    """(x, y, z) from 0 to 1, where 1 is the file's highest value."""
    with checks.reading(path, 8 * MAX_VOXELS + 2**16):
        stored = map_array(path).squeeze()
        if stored.ndim != 3 or min(stored.shape) <= _MOST_CHANNELS:
            raise RayloomError(
                f"{path}: holds {stored.dtype} in the shape {stored.shape}; a volume has one real number for each "
                f"x, y and z, and over {_MOST_CHANNELS} voxels a side. Save a picture as PNG or EXR"
            )
        if stored.size > MAX_VOXELS:
            raise RayloomError(f"{path}: has more than {MAX_VOXELS:,} voxels; reduce it first")
        highest = np.fmax.reduce(stored, None)
        if not 0 < highest < np.inf:
            raise RayloomError(f"{path}: its highest density is {highest}; it must be above zero, and finite")
        density = np.divide(stored, np.float64(highest), out=np.empty(stored.shape, np.float32))
    if not density.min() >= 0:
        log.warning("%s: densities that are negative or NaN are taken as empty", path)
    return np.fmax(density, 0, out=density)
