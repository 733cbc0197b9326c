"""Gathers what rays say about each photograph while the scene is learned, and has its exposure and pose corrected."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.counters import new_span
from rayloom.compute.team import SOLO, Team
from rayloom.scene.model_file import expect
from rayloom.scene.scene import Adjustments
from rayloom.training.alignment import Alignment
from rayloom.training.batches import Source
from rayloom.training.evidence import POSE, Evidence
from rayloom.training.exposures import Exposures

_MOST_RAYS = 4096  # of a batch; on a GPU, more would only queue for the same few sums
_MOST_REACH = 16
_FIRST_WIDENING = 4  # of the reach: wrong poses blur the scene further
_EARLY, _GLANCE = 0.15, 4  # later than this, while nothing seems wrong, only one ray in so many is looked at
_RAYS = 100  # for each photograph, between two corrections
_FIRST_EXPOSURE, _FIRST_POSE = 192, 256  # steps; the fog before them says nothing


class Corrections:
    """Changes `source.gains` and `source.cameras` in place. A setting of zero leaves either as it is."""

    def __init__(self, source: Source, *, exposure: float, poses: float, team: Team = SOLO) -> None:
        self.exposures, self.alignment = Exposures(source.gains, exposure), Alignment(source.cameras, poses)
        self._unused, self._unused_rays = np.zeros((source.views, POSE + 1, 8)), np.zeros(1)
        self._span, self._reach = new_span(source.gains.device), source.gains.new_zeros(1, dtype=torch.int32)
        self._parts: list[Tensor] = []
        self._team, self._new_rays = team, 0.0

    @property
    def found(self) -> Adjustments:
        """Live tensors."""
        return Adjustments(torch.from_numpy(self.exposures.log_gains), torch.from_numpy(self.alignment.moves))

    def adopt(self, adjustments: Adjustments) -> None:
        for own, given in zip(self.found, adjustments, strict=True):
            own.copy_(given)
        self.exposures.apply()
        self.alignment.apply()

    def new_evidence(self) -> Evidence:
        """For one more part of the batch."""
        self._parts.append(torch.zeros(self._unused.shape, device=self._span.device).flatten(0, 1))
        return Evidence(self._parts[-1], self._span, self._reach)

    def watch(self, rays: int, repeats: int, blur: float, progress: float) -> None:
        """Before each part traces `rays` rays `repeats` times, through a scene that is `blur` pixels unsharp."""
        exposures, alignment = self.exposures, self.alignment
        alert = exposures.suspected or alignment.shaky or progress < _EARLY
        rays = min(rays, _MOST_RAYS) // (1 if alert else _GLANCE) if exposures.least_drift or alignment.rate else 0
        self._span[1:].fill_(rays)
        if alignment.shaky:
            blur = max(blur, 1) * max(_FIRST_WIDENING * (1 - 1.5 * progress), 1)
        self._reach.fill_(min(max(round(blur), 1), _MOST_REACH) if alignment.rate else 0)
        self._new_rays = rays * repeats * len(self._parts) / len(self._unused)

    def update(self, steps: int, pace: float) -> None:
        """Takes in the last burst's evidence, and acts once there is enough."""
        if not (self.exposures.least_drift or self.alignment.rate):
            return
        self._unused += self._team.combine(torch.stack(self._parts).sum(0)).cpu().numpy().reshape(self._unused.shape)
        self._unused_rays += self._team.numbers(self._new_rays)
        for part in self._parts:
            part.zero_()
        if self._unused_rays < _RAYS:
            return
        sums = np.nan_to_num(self._unused, posinf=0, neginf=0)
        self._unused[:], self._unused_rays[:] = 0, 0
        if self.exposures.least_drift and steps >= _FIRST_EXPOSURE:
            self.exposures.correct(sums[:, POSE, :3], sums[:, POSE, 3:6], pace)
        if self.alignment.rate and steps >= _FIRST_POSE:
            self.alignment.correct(sums, steps, pace)

    def state(self) -> dict[str, Tensor]:
        """Live tensors."""
        arrays = {"unused": self._unused, "unused_rays": self._unused_rays}
        arrays |= self.exposures.arrays() | self.alignment.arrays()
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, values in self.state().items():
            values.copy_(expect(state, name, *values.shape))
        self.exposures.apply()
        self.alignment.apply()
