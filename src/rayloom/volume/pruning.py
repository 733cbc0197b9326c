"""Keeping an occupancy grid true to a field that is being trained."""

from collections.abc import Callable

import torch
from torch import Tensor

from rayloom.volume.occupancy import Occupancy, cell_centres, halved

_HIT_DENSITY = 1.5  # times the threshold, so that a cell outlives its last hit by one more update


class Pruner:
    """Tracks a fading maximum of the density in each cell, as Instant-NGP does (appendix E.2).

    A random probe mostly misses a part that is thinner than its cell, so training also marks, in `hits`, the cells
    where its samples stopped light.

    Args:
        possible: (boxes, side, side, side), the cells that may ever be occupied.
        halvings: it starts with cells that are 2^halvings times as wide, which are far cheaper to probe.
    """

    def __init__(self, occupancy: Occupancy, possible: Tensor, halvings: int = 0) -> None:
        self.occupancy, self._possible = occupancy, [possible]
        for _ in range(halvings):
            self._possible.append(halved(self._possible[-1]))
        self.density = torch.zeros(self._possible[-1].shape, device=possible.device)
        self.hits = torch.zeros(possible.numel(), dtype=torch.uint8, device=possible.device)

    @property
    def possible(self) -> Tensor:
        return next(cells for cells in self._possible if cells.shape == self.density.shape)

    def refine(self) -> None:
        """Halves the cells' width, if they are not yet the finest."""
        if self.density.shape != self._possible[0].shape:
            self.density, occupied = _doubled(self.density), _doubled(self.occupancy.cells)
            self.occupancy.assign(occupied & self.possible)

    def update(
        self,
        density_at: Callable[[Tensor], Tensor],
        *,
        threshold: float,
        decay: float,
        explore: float,
        generator: torch.Generator | None = None,
    ) -> None:
        """Probes the occupied cells, their neighbours and the share `explore` of the rest, at a random point each.

        A cell stays occupied if its density, times the growth of steps in its box, exceeds `threshold`; or the mean,
        while that is lower.
        """
        possible, side, device = self.possible, self.density.shape[1], self.density.device
        chosen = self.occupancy.clearance <= 1
        period = round(1 / explore)
        chosen.view(-1)[int(torch.randint(period, (), generator=generator, device=device)) :: period] = True
        cells = (chosen & possible).nonzero()
        offsets = torch.rand(len(cells), 3, generator=generator, device=device)
        found = (density_at(cell_centres(cells, side, offsets)) * 2.0 ** cells[:, 0]).nan_to_num(threshold, threshold)
        self.density *= decay
        self.density[*cells.T] = known = torch.maximum(self.density[*cells.T], found)
        hits = self.hits[: possible.numel()]
        self.density.clamp_(min=hits.view_as(possible) * (_HIT_DENSITY * threshold))
        hits.zero_()
        self.occupancy.assign((self.density >= known.mean().nan_to_num().clamp(max=threshold)) & possible)


def _doubled(cells: Tensor) -> Tensor:
    boxes, side = cells.shape[:2]
    return cells[:, :, None, :, None, :, None].expand(-1, -1, 2, -1, 2, -1, 2).reshape(boxes, *[2 * side] * 3)
