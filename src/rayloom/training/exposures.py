"""A gain for each photograph and channel. Their mean stays one, so the scene has the mean appearance."""

import numpy as np
import torch
from torch import Tensor

from rayloom.geometry.cameras import Array

_RATE, _LONGEST_STEP = 0.5, 0.5
_PRIOR = 0.005  # the pull towards a gain of one, beside that of the evidence
_SIGHTINGS = 3  # in a row, before a drift is believed


class Exposures:
    """Changes `gains` (views, 3) in place, once the photographs are seen to differ by more than `least_drift`."""

    def __init__(self, gains: Tensor, least_drift: float) -> None:
        self.gains, self.least_drift = gains, least_drift
        self.log_gains, self._last_change, self._sightings = np.zeros(gains.shape), np.zeros(gains.shape), np.zeros(1)

    @property
    def suspected(self) -> bool:
        return bool(self._sightings[0])

    def correct(self, products: Array, squares: Array, pace: float) -> None:
        """From each photograph's Σ C I and Σ C C, where C was rendered and I photographed."""
        prior = _PRIOR * squares.mean() + 1e-9
        change = np.log((products + prior * np.exp(-self.log_gains)) / (squares + prior))
        change = change.clip(-_LONGEST_STEP, _LONGEST_STEP)
        change -= change.mean(0)
        if self._sightings < _SIGHTINGS:
            # The product of two separate estimates holds no noise, on average.
            seen = (change * self._last_change).mean() > self.least_drift**2
            self._sightings[:], self._last_change[:] = (self._sightings + 1) * seen, change
        if self._sightings >= _SIGHTINGS:
            self.log_gains += pace * _RATE * change
            self.apply()

    def apply(self) -> None:
        self.gains.copy_(torch.from_numpy(np.exp(self.log_gains)))

    def arrays(self) -> dict[str, Array]:
        return {"log_gains": self.log_gains, "last_change": self._last_change, "sightings": self._sightings}
