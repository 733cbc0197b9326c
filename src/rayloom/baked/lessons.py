"""What a baked volume is tuned against: the photographs, or the field that it came from.

Rays come in patches of 8×8, whose voxels are then in the cache.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from rayloom.baked.volume import Finisher
from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    absolute,
    arange,
    maximum,
    minimum,
    sqrt,
    to_float,
    to_int,
    total,
    uniform,
    vector,
)
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import CameraTable, Rays, aim
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import Adjustments, Scene
from rayloom.training.batches import (
    OTHER_STREAMS,
    Source,
    Targets,
    aim_at_target,
    compare,
    draw_tile,
    remember_errors,
)
from rayloom.training.bounds import pixels_across
from rayloom.training.corrections import Corrections
from rayloom.training.new_views import NEIGHBOURS, compare_renderings, nearest_cameras, shift_ray
from rayloom.training.photos import TILE, Layout, Photos, tile_corner

TILE_RAYS = TILE * TILE

_SHUFFLE = 27  # a tile remembers the errors of its last rays, so those are spread over it
_RENDERED_SPACING = 2  # voxels between rays: they cost the field so much that the cache matters less
_FARTHEST_SHARE = 0.5
_LEAST_TOLERANCE = 0.12
_NEW_VIEWS = 16  # for each camera, as far as the count of different rays goes
_FIRST_ERROR, _FAINT = 0.05, 0.01


class Part(NamedTuple):
    """Some of a batch's rays, which one CPU thread takes from start to end."""

    first: int
    rays: Rays
    targets: Targets
    finisher: Finisher


class Lessons(Protocol):
    pixels: int  # how many different rays there are to learn from
    cost: int  # of one, in samples of training

    def prepare(self, rays: Rays, targets: Targets, seed: Tensor) -> None:
        """Before each step, outside its graph."""

    def draw(self, part: Part, seed: Tensor) -> None: ...

    def compare(self, part: Part) -> None:
        """Fills the finisher's `d_pixels`, and the targets' `tally`."""

    def remember(self, part: Part) -> None: ...


def _stride(space: Space, cameras: Sequence[Camera], side: float) -> float:
    """Pixels between rays that are a voxel apart. Rays that meet the same voxels would teach little."""
    return max(pixels_across(space, cameras) / side, 1.0)


@kernel
def draw_tiles(ray: int, first: int, source: Source, stride: float, seed: Buffer, rays: Rays, targets: Targets) -> None:
    key = (first + ray) // TILE_RAYS
    chance = uniform(seed[0], key, arange(OTHER_STREAMS))
    view, tile, _, weight = draw_tile(source, seed[0], key, key, chance[0])
    place, size = (ray * _SHUFFLE + to_int(chance[1] * to_float(TILE_RAYS))) % TILE_RAYS, source.layout.size[view]
    offset = (vector(place % TILE, place // TILE) + vector(chance[2], chance[3]) - TILE // 2) * stride + TILE // 2
    pixel = to_int(absolute(tile_corner(source.layout, view, tile)[0] + offset))
    pixel = maximum(minimum(pixel, 2 * size - 1 - pixel), 0)  # mirrored at the edges
    tile = pixel.y // TILE * source.layout.tiles[view].x + pixel.x // TILE
    aim_at_target(source, targets, rays, ray, view, tile, pixel)
    targets.backdrop[ray], targets.tally[ray] = uniform(~seed[0], first + ray, arange(3)), vector(weight, 0.0)


class Photographs:
    """With the exposures and poses that the field's training found, and its wariness of passers-by."""

    cost = 3

    def __init__(self, photos: Photos, corrections: Adjustments | None, space: Space, side: int) -> None:
        self._stride = _stride(space, photos.cameras, side)
        self.source, self.pixels = Source.of(photos, space), int(photos.covered.sum()) * TILE_RAYS
        self.source.errors.masked_fill_(~photos.covered, 0)
        if corrections is not None:
            Corrections(self.source, exposure=0, poses=0).adopt(corrections)
        self.source.suspicion.tolerance.fill_(_LEAST_TOLERANCE)

    def prepare(self, rays: Rays, targets: Targets, seed: Tensor) -> None:
        """Photographs are drawn within the step."""

    def draw(self, part: Part, seed: Tensor) -> None:
        draw_tiles(len(part.rays.origin), part.first, self.source, self._stride, seed, part.rays, part.targets)

    def compare(self, part: Part) -> None:
        compare(len(part.rays.origin), self.source, part.targets, part.finisher.pixels, part.finisher.d_pixels, 1.0)

    def remember(self, part: Part) -> None:
        remember_errors(len(part.rays.origin), self.source, part.targets)


class _Views(NamedTuple):
    """As much of a `Source` as drawing a tile takes."""

    cameras: CameraTable
    layout: Layout
    errors: Buffer
    neighbours: Buffer
    chosen: Buffer
    choices: int
    in_turn: bool = False


@kernel
def draw_new_views(ray: int, source: _Views, seed: Buffer, rays: Rays, targets: Targets) -> None:
    """A tile of a training camera that has moved a little towards a neighbour, and by part of a pixel."""
    key, cameras = ray // TILE_RAYS, source.cameras
    chance = uniform(seed[0], key, arange(OTHER_STREAMS))
    view, tile, _, weight = draw_tile(source, seed[0], key, key, chance[0])
    corner = tile_corner(source.layout, view, tile)[0] + vector(chance[1], chance[2]) - 0.5
    aim(rays, ray, cameras, view, corner + vector(ray % TILE, ray // TILE % TILE))
    neighbour = source.neighbours[view, to_int(chance[3] * to_float(NEIGHBOURS))]
    shift_ray(rays, ray, chance[4] * _FARTHEST_SHARE * (cameras.position[neighbour] - cameras.position[view]))
    targets.tile[ray], targets.tally[ray] = source.layout.first_tile[view] + tile, vector(weight, 0.0)


@kernel
def remember_tiles(tile: int, targets: Targets, squares: Buffer, errors: Buffer) -> None:
    errors[targets.tile[tile * TILE_RAYS]] = sqrt(total(squares[tile]) / to_float(TILE_RAYS))


class Renderings:
    """Every ray is new, so there is nothing to learn by heart."""

    cost = 12

    def __init__(self, teacher: Scene, side: int) -> None:
        stride, device = _stride(teacher.space, teacher.history.viewpoints, side / _RENDERED_SPACING), teacher.device
        cameras = [camera.downscaled(stride) for camera in teacher.history.viewpoints]
        self.teacher = teacher
        layout, neighbours = (
            Layout.of(cameras, device),
            nearest_cameras([camera.position for camera in cameras]).to(device),
        )
        errors = self._first_errors(layout).to(devices.compact_float(device))
        table, every = CameraTable.of(cameras, teacher.space, device), torch.arange(len(cameras), device=device).int()
        self._views = _Views(table, layout, errors, neighbours, every, len(cameras))
        self.pixels = _NEW_VIEWS * int((errors > 0).sum()) * TILE_RAYS
        self._wanted: Pixels | None = None

    def _first_errors(self, layout: Layout) -> Tensor:
        """Tiles that show nothing are hardly drawn."""
        if self.teacher.space.sky:
            return torch.full((int(layout.tiles.prod(1).sum()),), _FIRST_ERROR, device=self.teacher.device)
        sketches = zip(self.teacher.history.viewpoints, layout.tiles.tolist(), strict=True)
        opacities = (self.teacher.render(camera.resized(*tiles)).opacity[None] for camera, tiles in sketches)
        return _FIRST_ERROR * (torch.cat([max_pool2d(each, 3, 1, 1).flatten() for each in opacities]) > _FAINT)

    def prepare(self, rays: Rays, targets: Targets, seed: Tensor) -> None:
        draw_new_views(len(rays.origin), self._views, seed, rays, targets)
        seen = self.teacher.trace(rays)
        self._wanted = self._wanted or seen
        for buffer, column in zip(self._wanted, seen, strict=True):
            buffer.copy_(column)

    def draw(self, part: Part, seed: Tensor) -> None:
        """`prepare` has drawn the rays."""

    def compare(self, part: Part) -> None:
        pixels, d_pixels = part.finisher.pixels, part.finisher.d_pixels
        compare_renderings(len(part.rays.origin), part.first, self._wanted, pixels, d_pixels, part.targets)

    def remember(self, part: Part) -> None:
        squares = part.targets.error.view(-1, TILE_RAYS)
        remember_tiles(len(squares), part.targets, squares, self._views.errors)
