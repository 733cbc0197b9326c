"""Keeping an occupancy grid true to a field that is being trained."""

from collections.abc import Callable

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, arange, function, maximum, to_float, uniform, vector
from rayloom.volume.occupancy import Occupancy, doubled, halved

_CELLS_AT_ONCE, _PROBES_AT_ONCE = 16, 2**22
_INSET = 0.02  # of a cell
_INFINITE = float("inf")
_HIT_DENSITY = 1.5  # times the threshold, so that a cell outlives its last hit by one more update


@function
def position_in_cell(cell: int, side: int, within: Vector) -> Vector:
    column, z = divmod(cell, side)
    sheet, y = divmod(column, side)
    box, x = divmod(sheet, side)
    return ((vector(x, y, z) + within) * (2.0 / to_float(side)) - 1.0) * to_float(1 << box)


@kernel
def place_probes(probe: int, cells: Buffer, side: int, seed: int, positions: Buffer) -> None:
    positions[probe] = position_in_cell(cells[probe], side, uniform(seed, probe, arange(3)))


@kernel
def keep_probes(probe: int, cells: Buffer, side: int, threshold: float, found: Buffer, density: Buffer) -> None:
    """Leaves the new density of each probed cell in `found` too."""
    value = found[probe] * to_float(1 << (cells[probe] // (side * side * side)))
    density[cells[probe]] = found[probe] = max(density[cells[probe]], value if value < _INFINITE else threshold)


@kernel
def keep_hits(row: int, least: float, hits: Buffer, density: Buffer) -> None:
    density[row], hits[row] = maximum(density[row], hits[row] * least), 0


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
            self.density, occupied = doubled(self.density), doubled(self.occupancy.cells)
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
        seed = int(torch.randint(2**30, (), generator=generator, device=device))
        chosen, period = (self.occupancy.clearance <= 1).view(-1), round(1 / explore)
        chosen[seed % period :: period] = True
        cells = chosen.logical_and_(possible.view(-1)).nonzero().view(-1)
        positions = torch.empty(len(cells), 3, device=device)
        place_probes(len(cells), cells, side, seed, positions)
        found = density_at(positions).float().clone()
        self.density *= decay
        keep_probes(len(cells), cells, side, float(threshold), found, self.density.view(-1))
        hits = self.hits[: possible.numel()].view(-1, _CELLS_AT_ONCE)
        keep_hits(len(hits), _HIT_DENSITY * threshold, hits, self.density.view_as(hits))
        self.occupancy.assign((self.density >= found.mean().nan_to_num().clamp(max=threshold)).logical_and_(possible))


@kernel
def place_lattice(probe: int, cells: Buffer, side: int, across: int, positions: Buffer) -> None:
    cell, point = divmod(probe, across * across * across)
    within = vector(point // (across * across), point // across % across, point % across) / to_float(across - 1)
    positions[probe] = position_in_cell(cells[cell], side, _INSET + (1.0 - 2.0 * _INSET) * within)


def peak_densities(density_at: Callable[[Tensor], Tensor], cells: Tensor, across: int) -> Tensor:
    """For each true one of `cells`, the most at across³ points from wall to wall, times the size of its box."""
    indices, side, points = cells.view(-1).nonzero().view(-1), cells.shape[1], across**3
    peaks = []
    for part in indices.split(max(_PROBES_AT_ONCE // points, 1)):
        positions = torch.empty(len(part) * points, 3, device=cells.device)
        place_lattice(len(positions), part, side, across, positions)
        peaks.append(density_at(positions).view(-1, points).amax(1) * (1 << part // side**3))
    return torch.cat(peaks)


def dense_cells(density_at: Callable[[Tensor], Tensor], cells: Tensor, across: int, threshold: float) -> Tensor:
    """Those whose peak density reaches `threshold`; or the mean peak, while that is lower."""
    peaks = peak_densities(density_at, cells, across)
    return cells.masked_scatter(cells, peaks >= peaks.mean().nan_to_num().clamp(max=threshold).mul(0.999))
