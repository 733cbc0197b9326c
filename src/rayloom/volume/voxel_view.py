"""A scene's occupied cells, drawn as solid cubes with dark edges."""

from typing import Any

from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, absolute, dot, largest, lowest_bit, select, to_float, total, vector
from rayloom.geometry.boxes import ENDLESS, between, reciprocal
from rayloom.geometry.rays import Rays
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import Scene
from rayloom.volume.marching import cell_along, cell_at, clip, next_window
from rayloom.volume.occupancy import Grid, Occupancy
from rayloom.volume.volume_scene import VolumeScene

_STEPS_PER_CELL, _NEAREST = 12.0, 0.1
_EDGE, _NOTHING = 0.43, float("nan")


@kernel
def trace_cubes(ray: int, grid: Grid, origins: Buffer, directions: Buffer, spans: Buffer, pixels: Pixels) -> None:
    direction, side = directions[ray], grid.resolution[0]
    span = vector(0.0, ENDLESS) if spans is None else spans[ray]
    path = clip(grid.bounds[0], grid.bounds[1], origins[ray], direction, vector(max(span.x, _NEAREST), span.y))
    window = next_window(grid, path, 0.0, 2.0 / (_STEPS_PER_CELL * to_float(side)))
    pixels.colour[ray], pixels.transmittance[ray], pixels.distance[ray] = 0.0, 1.0, _NOTHING
    if window.occupied == 0:
        return
    point = path.origin + (window.first + to_float(lowest_bit(window.occupied)) * window.step) * direction
    radius = cell_at(grid, point.x, point.y, point.z)[1]
    width = 2.0 * radius / to_float(side)
    low = cell_along(point, radius, side) * width - radius
    t = max(between(low, low + width, path.origin, reciprocal(direction))[0], 0.0)
    within = absolute((path.origin + t * direction - low) / width - 0.5)
    light = dot(select(within >= largest(within), 1.0, 0.0), vector(0.65, 0.8, 1.0))
    light = 0.35 if total(within > _EDGE) > 1 else light
    pixels.colour[ray], pixels.transmittance[ray], pixels.distance[ray] = (
        light * vector(0.45, 0.7, 0.95),
        0.0,
        path.start + t,
    )


class VoxelView(Scene):
    def __init__(self, scene: VolumeScene[Any, Any]) -> None:
        super().__init__(scene.space, scene.history, scene.device)
        cells, self._shown = scene.sampler.occupied(), scene
        self.occupancy = Occupancy(cells.shape[1], len(cells), scene.device)
        self.occupancy.assign(cells)

    def trace(self, rays: Rays) -> Pixels:
        pixels = Pixels.empty(len(rays.origin), 3, self.device)
        origins, directions = rays.origin.contiguous(), rays.direction.contiguous()
        trace_cubes(len(origins), self.occupancy.grid, origins, directions, rays.span, pixels)
        return pixels

    def normals(self, points: Tensor, directions: Tensor) -> Tensor:
        return self._shown.normals(points, directions)

    def tensors(self) -> dict[str, Tensor]:
        return self._shown.tensors()
