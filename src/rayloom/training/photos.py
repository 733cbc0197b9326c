"""The training photographs, on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.captures.capture import View
from rayloom.compute import threads
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, function, minimum, to_int, vector
from rayloom.errors import RayloomError
from rayloom.progress import Progress, Status, silent

TILE = 8  # pixels are grouped in squares of this side
MAX_PIXELS = 2**31


class Layout(NamedTuple):
    """Where each photograph lies among all pixels and all tiles, both of which go row by row."""

    size: Buffer
    tiles: Buffer
    first_pixel: Buffer
    first_tile: Buffer


@function
def tile_corner(layout: Layout, view: int, tile: int) -> tuple[Vector, Vector]:
    """A tile's first pixel (column, row), and its extent."""
    across = layout.tiles[view].x
    row = tile // across
    corner = vector(tile - row * across, row) * TILE
    return corner, minimum(layout.size[view] - corner, TILE)


@function
def pixel_index(layout: Layout, view: int, pixel: Vector) -> int:
    return layout.first_pixel[view] + pixel.y * layout.size[view].x + pixel.x


@kernel
def find_coverage(tile: int, layout: Layout, view: int, pixels: Buffer, coverage: Buffer) -> None:
    corner, extent = tile_corner(layout, view, tile)
    most = to_int(0)
    for row in range(extent.y):
        for column in range(extent.x):
            most = max(most, pixels[pixel_index(layout, view, corner + vector(column, row)), 3])
    coverage[layout.first_tile[view] + tile] = most


class Photos:
    """All photographs in one buffer, so that a step costs the same however many there are.

    Attributes:
        pixels: (pixels, 4) uint8, sRGB with straight alpha.
        coverage: (tiles,) uint8, the largest alpha in each tile.
    """

    def __init__(self, views: Sequence[View], device: torch.device, progress: Progress = silent) -> None:
        self.cameras, self.device = [view.camera for view in views], device
        size = torch.tensor([(camera.width, camera.height) for camera in self.cameras])
        tiles = (size + TILE - 1) // TILE
        pixel_counts, tile_counts = size.prod(1), tiles.prod(1)
        if pixel_counts.sum() > MAX_PIXELS:
            raise RayloomError(
                f"{views[0].image.parent}: {int(pixel_counts.sum()) / 1e9:.1f} gigapixels are more than the "
                f"{MAX_PIXELS / 1e9:.1f} that training holds in memory; use --downscale"
            )
        starts = (counts.cumsum(0) - counts for counts in (pixel_counts, tile_counts))
        self.layout = Layout(*(column.to(device) for column in (size.int(), tiles.int(), *starts)))
        self.tile_shapes: list[list[int]] = tiles.flip(1).tolist()
        self.pixels = torch.empty(int(pixel_counts.sum()), 4, dtype=torch.uint8, device=device)
        self.coverage = torch.empty(int(tile_counts.sum()), dtype=torch.uint8, device=device)

        def load(view: View, place: Tensor) -> None:
            place.copy_(torch.from_numpy(view.read().copy()).view(-1, 4))

        for done, _ in enumerate(threads.pool().map(load, views, self.pixels.split(pixel_counts.tolist())), 1):
            progress(Status("loading", done / len(views), f"{done} images"))
        for view, count in enumerate(tile_counts.tolist()):
            find_coverage(count, self.layout, view, self.pixels, self.coverage)

    def by_view(self, tiles: Tensor) -> list[Tensor]:
        """Values for all tiles, as one (rows, columns) view for each photograph."""
        parts = tiles.split([rows * columns for rows, columns in self.tile_shapes])
        return [part.view(shape) for part, shape in zip(parts, self.tile_shapes, strict=True)]
