"""Choosing a video's frames: the sharpest of each equal stretch of the camera's motion.

Motion is how far the picture's content shifts, as a share of the picture's side.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayloom.geometry.cameras import Array

FEW_FRAMES, MANY_FRAMES, MAX_FRAMES = 50, 150, 300

_MIN_STEP, _STEP, _MAX_STEP = 0.01, 0.05, 0.15  # between chosen frames: duplicates below, too little overlap above
_TREMOR = 0.02  # a hand that holds still stays within this
_LOST = 0.1  # the motion assumed of a tile that cannot be followed, as at a cut or in a fast swing
_TILES = 4  # a side
_MIN_CONTRAST = 1.0  # grey levels, below which a tile is blank
_MIN_DETAIL = 3.0  # grey levels between adjacent pixels, which noise does not reach
_MIN_PEAK = 0.15  # of the phase correlation, which is 1 for a pure shift and below 0.1 for unrelated tiles
_MIN_SHARPNESS = 0.1  # of the median; less is a covered lens, a fade or a blur


class _Tiles(NamedTuple):
    """A picture at half its resolution, in squares. The `phases` of a blank one's spectrum are zeros."""

    phases: NDArray[np.complex64]
    detailed: NDArray[np.bool_]


def measure(previews: Iterable[NDArray[np.uint8]]) -> tuple[Array, Array]:
    """For each square grey picture, the motion up to it and its sharpness."""
    travelled, sharpness = [], []
    anchor, before_anchor = None, 0.0
    for preview in previews:
        grey = preview.astype(np.float32)
        sharpness.append(_sharpness(grey))
        tiles = _tiles(grey)
        # Measured from an anchor, because a tremor's steps from frame to frame would add up to a journey.
        shift = 0.0 if anchor is None else _shift(anchor, tiles)
        travelled.append(before_anchor + shift)
        if anchor is None or shift > _TREMOR:
            anchor, before_anchor = tiles, travelled[-1]
    return np.maximum.accumulate(np.array(travelled)), np.array(sharpness)


def choose(travelled: Array, sharpness: Array) -> list[int]:
    """At most `MAX_FRAMES` indices, in order."""
    total = travelled[-1]
    count = max(np.clip(total / _STEP, FEW_FRAMES, MANY_FRAMES), min(total / _MAX_STEP, MAX_FRAMES))
    step = max(total / count, _MIN_STEP)
    stretches = np.minimum(travelled // step, np.ceil(count) - 1)
    usable = sharpness >= _MIN_SHARPNESS * np.median(sharpness)
    chosen: list[int] = []
    for stretch in np.unique(stretches):
        apart = travelled >= (travelled[chosen[-1]] + step / 2 if chosen else 0)
        if len(candidates := np.flatnonzero((stretches == stretch) & apart & usable)):
            chosen.append(int(candidates[sharpness[candidates].argmax()]))
    return chosen


def _sharpness(grey: NDArray[np.float32]) -> float:
    """The geometric mean of the curvature's energy along both axes: a blur in one direction spoils a frame."""
    across, down = (np.square(np.diff(grey, 2, axis)).mean() for axis in (1, 0))
    return float(np.sqrt(across * down))


def _tiles(grey: NDArray[np.float32]) -> _Tiles:
    half = (grey[::2, ::2] + grey[1::2, ::2] + grey[::2, 1::2] + grey[1::2, 1::2]) / 4
    side = len(half) // _TILES
    tiles = half.reshape(_TILES, side, _TILES, side).swapaxes(1, 2).reshape(-1, side, side)
    tiles -= tiles.mean(axis=(1, 2), keepdims=True)
    tiles[tiles.std(axis=(1, 2)) < _MIN_CONTRAST] = 0
    detail = np.minimum(*(np.abs(np.diff(tiles, axis=axis)).mean(axis=(1, 2)) for axis in (1, 2)))
    window = np.hanning(side).astype(np.float32)
    spectra = np.fft.rfft2(tiles * window * window[:, None])
    return _Tiles((spectra / np.abs(spectra).clip(min=1e-6)).astype(np.complex64), detail > _MIN_DETAIL)


def _shift(before: _Tiles, after: _Tiles) -> float:
    """The tiles' mean shift, by phase correlation. In an orbit the subject's stay put, and the others move."""
    count, side, _ = before.phases.shape
    correlation = np.fft.irfft2(before.phases * after.phases.conj()).reshape(count, -1)
    rows, columns = (np.array(np.divmod(correlation.argmax(axis=1), side)) + side // 2) % side - side // 2
    followed = correlation.max(axis=1) > _MIN_PEAK
    shifts = np.where(followed, np.hypot(rows, columns) / (side * _TILES), _LOST)
    telling = followed | before.detailed | after.detailed  # a plain wall is lost even while the camera is still
    if telling.any():
        return float(shifts[telling].mean())
    return _LOST if before.phases.any() or after.phases.any() else 0.0
