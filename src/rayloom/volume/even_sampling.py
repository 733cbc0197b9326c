"""Dividing a ray into a fixed number of intervals: evenly in one box, and towards even disparity in nested ones."""

from abc import ABC
from collections.abc import Callable

import torch

from rayloom.compute.language import Vector, function
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Medium
from rayloom.volume.marching import Path
from rayloom.volume.occupancy import Grid, Occupancy
from rayloom.volume.sampling import TracingSampler
from rayloom.volume.tracer import Tracer

MAX_SAMPLES = 1024  # of one kind, on one ray

_HALFWAY = 2.0  # half of the intervals are nearer than this
_CUTOFF = 1e-3


@function
def distance_at(grid: Grid, path: Path, share: Vector) -> Vector:
    """Along the path, for one share from 0 to 1 or for a vector of them."""
    if grid.nested:
        return _HALFWAY * share * path.length / (_HALFWAY + (1.0 - share) * path.length)
    return share * path.length


class PassSampler(TracingSampler, ABC):
    """Each of its passes places all of a ray's samples at once. `boxes` only lends its grid and its bounds."""

    def __init__(
        self, field: Medium, coarse: Medium, space: Space, device: torch.device, step: float, side: int
    ) -> None:
        super().__init__(field, space, device, step)
        self.coarse, self.recordable = coarse, field.recordable and coarse.recordable
        self.boxes = Occupancy(side, space.boxes, device)

    def occupied(self) -> torch.Tensor:
        return self.boxes.cells

    def one_pass(
        self,
        field: Medium,
        place: Callable[[Tracer], None],
        room: tuple[int, int],
        unpruned: Occupancy | None,
        earlier: Tracer | None = None,
    ) -> Tracer:
        return Tracer(
            field,
            self.boxes,
            self.step,
            sky=self.sky,
            unpruned=unpruned,
            rays=room[0],
            samples=room[1],
            quotas=(),
            cutoff=_CUTOFF,
            place=place,
            earlier=earlier,
        )
