"""Where the scene can be, from the cameras and from the silhouettes in the photographs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    clamp,
    dot,
    function,
    largest,
    sqrt,
    to_float,
    to_int,
    total,
    vector,
)
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.geometry.gaze import focus
from rayloom.geometry.rays import CameraTable, Rays, aim, project
from rayloom.geometry.space import Space
from rayloom.training.photos import TILE, Layout, Photos, pixel_index, shows_something
from rayloom.volume.occupancy import cell_centres, outside_smaller_boxes

_SEARCH_RESOLUTION, _SEARCH_PASSES = 48, 3

# The share of photographs that may wrongly call a place empty: by a faulty mask, or by the backdrop's own colour.
_ALPHA_MISTAKES, _BACKDROP_MISTAKES = 0.04, 0.25

_FEW_VIEWS = 8
_WITNESSES = 2**16
_HALF_DIAGONAL = math.sqrt(3)


class Silhouettes(NamedTuple):
    layout: Layout
    covered: Buffer  # for each photograph, a summed-area table over its tiles that are covered
    views: int
    mistakes: int


@function
def is_covered(silhouettes: Silhouettes, view: int, low: Vector, high: Vector) -> bool:
    """Whether a rectangle of pixels touches a covered tile."""
    tiles, first, covered = silhouettes.layout.tiles[view], silhouettes.layout.first_tile[view], 0
    before, last = to_int(clamp(low / TILE, 0, tiles - 1)) - 1, to_int(clamp(high / TILE, 0, tiles - 1))
    for row, row_sign in ((last.y, 1), (before.y, -1)):
        for column, sign in ((last.x, 1), (before.x, -1)):
            if row >= 0 and column >= 0:
                covered += row_sign * sign * silhouettes.covered[first + row * tiles.x + column]
    return covered > 0


@function
def _misses_picture(cameras: CameraTable, view: int, pixel: Vector, radius: Vector) -> bool:
    return largest(absolute(pixel - 0.5 * cameras.size[view]) - 0.5 * cameras.size[view] - radius) > 0.0


@function
def _is_beside_lens(cameras: CameraTable, view: int, offset: Vector, reach: float, angle: float) -> bool:
    """Far off the axis, perspective stretches a ball without bound. Its point nearest to the axis tells the truth."""
    aside = offset - dot(offset, cameras.forward[view]) * cameras.forward[view]
    pixel, _, _ = project(cameras, view, offset - aside * min(reach / sqrt(dot(aside, aside)), 1.0))
    return _misses_picture(cameras, view, pixel, cameras.focal[view] * angle)


@kernel
def count_views(
    cell: int, cameras: CameraTable, silhouettes: Silhouettes, side: int, box: float, enough: int, counts: Buffer
) -> None:
    """How many cameras see something where the cell is, up to `enough`; none, if too many see nothing there."""
    centre = (vector(cell // (side * side), cell // side % side, cell % side) + 0.5) * (
        2.0 * box / to_float(side)
    ) - box
    reach = _HALF_DIAGONAL * box / to_float(side)
    seen, empty = 0, 0
    for view in range(silhouettes.views):
        offset = centre - cameras.position[view]
        distance = sqrt(dot(offset, offset))
        if (distance if cameras.wide else dot(offset, cameras.forward[view])) <= reach:
            continue
        pixel, pixels_per_radian, visible = project(cameras, view, offset)
        if not visible:
            continue
        angle = reach / (distance - reach)
        size, radius = cameras.size[view], pixels_per_radian * angle
        if _misses_picture(cameras, view, pixel, radius):
            continue
        if _misses_picture(cameras, view, pixel, 0.0 * radius) and _is_beside_lens(cameras, view, offset, reach, angle):
            continue
        if silhouettes.mistakes >= silhouettes.views or is_covered(silhouettes, view, pixel - radius, pixel + radius):
            seen += 1
            if seen == enough:
                break
        elif total((pixel >= radius) & (pixel + radius < size)) == 2:
            empty += 1
            if empty > silhouettes.mistakes:
                break
    allowed = min(max(silhouettes.mistakes * (seen + empty) // silhouettes.views, 1), silhouettes.mistakes)
    counts[cell] = seen if empty <= allowed else 0  # fewer mistakes are allowed where fewer cameras look


@kernel
def best_along_ray(
    ray: int, cameras: CameraTable, picks: Buffer, rays: Rays, side: int, counts: Buffer, best: Buffer
) -> None:
    """The largest count in the inner box on the ray through a picked (view, column, row)."""
    pick = picks[ray]
    aim(rays, ray, cameras, pick.x, vector(pick.y, pick.z))
    origin, direction, most = rays.origin[ray], rays.direction[ray], 0
    nearest = max(-dot(origin, direction) - _HALF_DIAGONAL, 0.0)
    for step in range(4 * side):
        position = origin + (nearest + to_float(step) / to_float(side)) * direction
        if largest(absolute(position)) < 1.0:
            cell = to_int(clamp((position + 1.0) * (0.5 * to_float(side)), 0, side - 1))
            most = max(most, counts[(cell.x * side + cell.y) * side + cell.z])
    best[ray] = most


@kernel
def check_picks(ray: int, layout: Layout, pixels: Buffer, backdrop: Buffer, picks: Buffer, shown: Buffer) -> None:
    pick = picks[ray]
    shown[ray] = shows_something(pixels[pixel_index(layout, pick.x, vector(pick.y, pick.z))], backdrop[0])


class Bounds:
    """Space carving: nothing lies where no camera looks, or where photographs show only their backdrop."""

    def __init__(self, photos: Photos) -> None:
        self.photos, views, covered = photos, len(photos.cameras), photos.covered
        if not (covered & ~photos.masked).any():
            raise RayloomError(
                "every training photograph is wholly transparent, masked or of one colour; check the images"
            )
        plain = bool(photos.backdrop.any())
        self.sky = not photos.transparent
        if (plain or photos.transparent) and not photos.varies:
            sums = [part.cumsum(0, dtype=torch.int32).cumsum(1, dtype=torch.int32) for part in photos.by_view(covered)]
            table = torch.cat([part.flatten() for part in sums])
            mistakes = max(int((_BACKDROP_MISTAKES if plain else _ALPHA_MISTAKES) * views), int(views > _FEW_VIEWS))
        else:
            table, mistakes = torch.zeros(1, dtype=torch.int32, device=photos.device), views
        self._silhouettes = Silhouettes(photos.layout, table, views, mistakes)

    def object_space(self) -> Space | None:
        """A tight box, if the photographs show an object with nothing around it."""
        if not self.photos.is_object:
            return None
        centre = focus(self.photos.cameras)
        distances = [float(np.linalg.norm(camera.position - centre)) for camera in self.photos.cameras]
        if self.photos.varies:  # it is taken to stay within the pictures
            sines = [math.sin(math.atan(max(c.width / c.fx, c.height / c.fy) / 2)) for c in self.photos.cameras]
            return Space(tuple(centre.tolist()), float(np.median(np.multiply(distances, sines))), sky=self.sky)
        return self._shrink(Space(tuple(centre.tolist()), 2 * max(distances), sky=self.sky))

    def possible_cells(self, space: Space, side: int) -> Tensor:
        """(boxes, side, side, side), true where something may be."""
        cameras = CameraTable.of(self.photos.cameras, space, self.photos.device)
        counts = torch.empty(space.boxes, side, side, side, dtype=torch.int32, device=self.photos.device)
        views = self._silhouettes.views
        fewest = 2 if views > _FEW_VIEWS else 1  # one camera alone would hang what it sees in front of its lens
        enough = fewest if space.boxes > 1 and self._silhouettes.mistakes >= views else views
        for box in range(space.boxes):
            count_views(side**3, cameras, self._silhouettes, side, 2.0**box, enough, counts[box].view(-1))
        if space.boxes == 1:
            fewest = self._fewest_views(cameras, counts[0])
        return outside_smaller_boxes(counts >= fewest)

    def _shrink(self, space: Space) -> Space | None:
        """None if the silhouettes do not close around anything."""
        for attempt in range(_SEARCH_PASSES):
            cells = self.possible_cells(space, _SEARCH_RESOLUTION).nonzero()
            if not len(cells):
                return None
            low, high = cell_centres(torch.stack(cells.aminmax(dim=0)), _SEARCH_RESOLUTION).double().cpu().numpy()
            half_cell = 1 / _SEARCH_RESOLUTION
            if attempt == 0 and max(-low.min(), high.max()) > 1 - 2 * half_cell:
                return None
            centre = np.array(space.centre) + space.radius * (low + high) / 2
            radius = space.radius * float((high - low).max() / 2 + half_cell)
            space = replace(space, centre=tuple(centre.tolist()), radius=radius)
        return space

    def _fewest_views(self, cameras: CameraTable, counts: Tensor) -> int:
        """Places behind the object that only a few cameras see escape carving. Every covered pixel shows a surface
        somewhere on its ray, so places seen far less often than the best on any such ray are not needed."""
        picks, best = self._witnesses, torch.empty_like(self._witnesses[:, 0])
        best_along_ray(
            len(picks), cameras, picks, Rays.empty(len(picks), picks.device), len(counts), counts.view(-1), best
        )
        views, hit = self._silhouettes.views, best > 0
        least = best.new_full((views,), views).scatter_reduce(0, picks[hit, 0].long(), best[hit], "amin")
        wrong_views = min(self._silhouettes.mistakes, math.ceil(_ALPHA_MISTAKES * views))  # such as by a bad pose
        fewest = int(least.sort().values[wrong_views])
        return max(1, fewest // 2 if views > _FEW_VIEWS else fewest - (fewest > 3))  # two or three close in nothing

    @cached_property
    def _witnesses(self) -> Tensor:
        """Random pixels that show the object, as rows of (view, column, row)."""
        photos, generator = self.photos, torch.Generator().manual_seed(0)
        views = torch.randint(len(photos.cameras), (_WITNESSES,), generator=generator).to(photos.device)
        pixels = torch.rand(_WITNESSES, 2, generator=generator).to(photos.device) * photos.layout.size[views]
        picks = torch.cat([views[:, None], pixels], 1).int()
        picks = picks[torch.isin(views, views.new_tensor(photos.held))]
        shown = torch.empty(len(picks), dtype=torch.uint8, device=photos.device)
        check_picks(len(picks), photos.layout, photos.pixels, photos.backdrop, picks, shown)
        return photos.team.joined(picks[shown.bool()])


def pixels_across(space: Space, cameras: Sequence[Camera]) -> float:
    """How many pixels a typical photograph would spend on the inner box's width."""
    distances = [max(float(np.linalg.norm(space.normalise(camera.position))), 1.0) for camera in cameras]
    return float(np.median([(c.fx + c.fy) / distance for c, distance in zip(cameras, distances, strict=True)]))
