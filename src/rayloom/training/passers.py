"""Telling a passer-by from a part of the scene that is not yet learned.

Both leave a large error. Fine detail leaves it in scattered pixels, and something that the other photographs do not
show leaves it in most pixels of a whole region (as in RobustNeRF, Sabour et al. 2023).
"""

from typing import NamedTuple

import torch

from rayloom.compute.language import Buffer, Vector, clamp, function, to_int, vector

_SIDE = 16  # regions across a photograph
_UPDATE, _MOSTLY = 0.2, 0.75


class Suspicion(NamedTuple):
    misses: Buffer  # for each region of each photograph, the share of its recent rays that missed
    tolerance: Buffer  # (1,) a ray with more error than this has missed

    @classmethod
    def none(cls, views: int, device: torch.device) -> "Suspicion":
        return cls(torch.zeros(views * _SIDE * _SIDE, device=device), torch.ones(1, device=device))


@function
def _region(view: int, place: Vector) -> int:
    region = to_int(clamp(place * _SIDE, 0, _SIDE - 1))
    return (view * _SIDE + region.y) * _SIDE + region.x


@function
def note_ray(suspicion: Suspicion, view: int, place: Vector, error: float) -> None:
    """`place` runs from 0 to 1 across the photograph."""
    region, missed = _region(view, place), 1.0 if error > suspicion.tolerance[0] else 0.0
    suspicion.misses[region] += _UPDATE * (missed - suspicion.misses[region])


@function
def is_passer_by(suspicion: Suspicion, view: int, place: Vector, error: float) -> bool:
    """The regions around count too, since an outline covers only a part of its own."""
    if error <= suspicion.tolerance[0]:
        return False
    most = 0.0
    for down in (-1.0, 0.0, 1.0):
        for across in (-1.0, 0.0, 1.0):
            most = max(most, suspicion.misses[_region(view, place + vector(across, down) / _SIDE)])
    return most > _MOSTLY
