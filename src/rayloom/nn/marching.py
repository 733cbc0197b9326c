"""An occupancy grid, and the samples that rays take in it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, vector
from rayloom.geometry.boxes import ENDLESS
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.nn.inputs import rows_of
from rayloom.scene.protocols import Samples
from rayloom.volume.marching import MAX_STEPS_ACROSS, UNLIMITED, clip, count_samples, next_window, write_samples
from rayloom.volume.occupancy import Grid, Occupancy, outside_smaller_boxes
from rayloom.volume.pruning import Pruner

_MAX_SAMPLES = 2**31 - 1


class RaySamples(NamedTuple):
    """Samples packed ray by ray, nearest first.

    Attributes:
        position: (samples, 3).
        distance, step: (samples,) the middle of each sample's interval along its ray, and its length.
        ray: (samples,) the index of each sample's ray.
        count: (rays,) how many samples each ray has.
    """

    position: Tensor
    distance: Tensor
    step: Tensor
    ray: Tensor
    count: Tensor  # type: ignore[assignment]


class OccupancyGrid(nn.Module):
    """Remembers where a field is empty, in the cube of half-width `radius` about `centre`.

    With several `boxes`, each further one is twice as wide, and so are its cells. All cells start occupied.
    """

    density: Tensor
    cells: Tensor

    def __init__(
        self, centre: Sequence[float] = (0, 0, 0), radius: float = 1.0, *, resolution: int = 64, boxes: int = 1
    ) -> None:
        super().__init__()
        x, y, z = map(float, centre)
        self.space = Space((x, y, z), float(radius), boxes)
        self._occupancy = Occupancy(resolution, boxes, torch.device("cpu"))
        self._assigned = self._occupancy.cells
        self.register_buffer("cells", self._occupancy.cells)
        self.register_buffer("density", torch.zeros(self.cells.shape))

    @torch.inference_mode(False)  # `update` will change it in place
    def occupancy(self) -> Occupancy:
        """`cells` in the form that kernels use. It follows `load_state_dict`, `to` and edits."""
        if self._assigned.device != self.cells.device or not self._assigned.equal(self.cells):
            self._occupancy = Occupancy(self.cells.shape[1], self.space.boxes, self.cells.device)
            self._occupancy.assign(self.cells)
            self._assigned = self.cells.clone()
        return self._occupancy

    @torch.no_grad()
    def update(self, density_at: Callable[[Tensor], Tensor], *, threshold: float = 0.01, decay: float = 0.8) -> None:
        """Probes each cell at a random point, and keeps a maximum that fades by `decay` at each call.

        Args:
            density_at: positions (points, 3) → density (points,).
            threshold: a cell is empty if it would stop less than this share of the light that crosses it.
        """
        centre, radius, side = self.density.new_tensor(self.space.centre), self.space.radius, self.cells.shape[1]
        pruner = Pruner(self.occupancy(), outside_smaller_boxes(torch.ones_like(self.cells)))
        pruner.density = self.density

        def normalised_density(points: Tensor) -> Tensor:
            return radius * density_at(centre + radius * points).view(len(points)).float()

        pruner.update(normalised_density, threshold=threshold * side / 2, decay=decay, explore=1)
        self._assigned = self.cells.copy_(self._occupancy.cells).clone()


@kernel
def count_along_rays(ray: int, grid: Grid, rays: Rays, jitter: Buffer, step: float, counts: Buffer) -> None:
    path = clip(grid.bounds[0], grid.bounds[1], rays.origin[ray], rays.direction[ray], vector(0.0, ENDLESS))
    counts[ray] = count_samples(grid, path, next_window(grid, path, jitter[ray] * step, step), step, UNLIMITED)


@kernel
def place_along_rays(
    ray: int, grid: Grid, rays: Rays, jitter: Buffer, step: float, counts: Buffer, ends: Buffer, samples: Samples
) -> None:
    path = clip(grid.bounds[0], grid.bounds[1], rays.origin[ray], rays.direction[ray], vector(0.0, ENDLESS))
    window = next_window(grid, path, jitter[ray] * step, step)
    write_samples(grid, path, window, step, ray, samples, ends[ray] - counts[ray], ends[ray])


def march(origins: Tensor, directions: Tensor, grid: OccupancyGrid, *, step: float, jitter: bool = False) -> RaySamples:
    """Samples `step` apart in the occupied cells; beyond the inner box, steps grow with the distance from its centre.

    Args:
        origins, directions: (rays, 3). Directions are normalised here. Gradients reach both through the positions.
        jitter: start each ray at a random fraction of a step, as training needs.
    """
    origins = rows_of("origins", origins, 3)
    directions = nn.functional.normalize(rows_of("directions", directions, 3), dim=1)
    radius, count = grid.space.radius, len(origins)
    if len(directions) != count or not 2 * radius / MAX_STEPS_ACROSS <= step < float("inf"):
        raise ValueError(f"march needs one direction for each origin, and at most {MAX_STEPS_ACROSS} steps across")
    rays = Rays((origins.detach() - origins.new_tensor(grid.space.centre)) / radius, directions.detach())
    starts = torch.rand(count, device=origins.device) if jitter else origins.new_full((count,), 0.5)
    shared = (grid.occupancy().grid, rays, starts, step / radius)
    counts = torch.empty(count, dtype=torch.int64, device=origins.device)
    count_along_rays(count, *shared, counts)
    if (total := int(counts.sum())) > _MAX_SAMPLES:
        raise ValueError(f"{total} samples are too many for one call; march fewer rays at a time")
    samples = Samples.zeros(total, origins.device)
    place_along_rays(count, *shared, counts, counts.cumsum(0), samples)
    ray, distance = samples.ray.long(), samples.distance * radius
    position = origins.index_select(0, ray) + distance[:, None] * directions.index_select(0, ray)
    return RaySamples(position, distance, samples.step * radius, ray, counts)
