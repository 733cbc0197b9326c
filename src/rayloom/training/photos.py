"""The training photographs, on the device."""

import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.captures.capture import View
from rayloom.captures.family import by_member, fingerprint
from rayloom.compute import devices, threads
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, absolute, function, largest, minimum, vector
from rayloom.compute.team import SOLO, Team
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.progress import Progress, Status, log, silent

TILE = 8  # pixels are grouped in squares of this side
IGNORED = 1  # the alpha of a pixel that is masked

_MASKED = 2
_FINGERPRINT_STRIDE = 1009  # a prime, so that it visits every column
_FARTHEST = 1e4  # times the typical depth; renderers write such values for the sky
_TRANSPARENT_SHARE, _ALPHA_STRIDE = 0.01, 101
_CLEAR_SIDE, _MOVING_EDGE = 0.1, 0.02  # a cropped object leaves some of each side clear, and not always the same part
_MASKED_BORDER, _CHANGING = 0.9, 0.002
_PLAIN = 4  # how far from a plain backdrop its pixels may be, of 255: what JPEG leaves
_RINGING, _CLEAR_PIXELS = 12, 0.4  # the same in a small JPEG, all of whose tiles ring; and the share so near it
_CLEAR_BORDER, _CLEAR_TILES = 0.7, 0.2  # the shares that are empty around an object


class Member(NamedTuple):
    """One of a folder of captures."""

    views: range
    fingerprint: int


def _members(views: Sequence[View]) -> list[Member]:
    groups = by_member(views) if views[0].member else []
    ends = itertools.accumulate(map(len, groups))
    return [Member(range(end - len(each), end), fingerprint(each)) for each, end in zip(groups, ends, strict=True)]


class Layout(NamedTuple):
    """Where each photograph lies among all pixels and all tiles, both of which go row by row."""

    size: Buffer
    tiles: Buffer
    first_pixel: Buffer
    first_tile: Buffer

    @classmethod
    def of(cls, cameras: Sequence[Camera], device: torch.device, held: Tensor | bool = True) -> "Layout":
        """`held` may be false for some photographs, which then have tiles but no pixels."""
        size = torch.tensor([(camera.width, camera.height) for camera in cameras])
        tiles = (size + TILE - 1) // TILE
        pixels = size.prod(1) * held
        starts = (counts.cumsum(0) - counts for counts in (pixels, tiles.prod(1)))
        return cls(*(column.to(device) for column in (size.int(), tiles.int(), *starts)))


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


@function
def shows_something(pixel: Vector, backdrop: Vector) -> bool:
    return pixel.w > IGNORED and largest(absolute(pixel - backdrop)) > (_PLAIN if backdrop.w > 0 else 0)


@kernel
def find_coverage(tile: int, layout: Layout, views: Buffer, pixels: Buffer, backdrop: Buffer, contents: Buffer) -> None:
    """`views` has each tile's view, or -1 if that is not held."""
    view = views[tile]
    if view < 0:
        return
    corner, extent = tile_corner(layout, view, tile - layout.first_tile[view])
    found, masked = False, 0
    for row in range(extent.y):
        for column in range(extent.x):
            pixel = pixels[pixel_index(layout, view, corner + vector(column, row))]
            found |= shows_something(pixel, backdrop[0])
            masked += 1 if pixel.w == IGNORED else 0
    contents[tile] = _MASKED if masked == extent.x * extent.y else 1 if found or masked else 0


def _read(view: View) -> Tensor:
    rgba = np.require(view.read(), requirements=("C", "W"))
    alpha = rgba[..., 3]
    if alpha.min() <= IGNORED:
        alpha[alpha == IGNORED] = 0
    if (usable := view.usable_pixels()) is not None:
        alpha[~usable] = IGNORED
    return torch.from_numpy(rgba).view(-1, 4)


def _typical_depth(views: Sequence[View]) -> float:
    known = (depth[depth > 0] for view in views if (depth := view.read_depth()) is not None)
    return next((float(np.median(values)) for values in known if len(values)), 1.0)


def _is_near(pixels: Tensor, colour: Tensor, tolerance: int) -> Tensor:
    return (pixels.int() - colour.int()).abs().amax(-1) <= tolerance


def _share_of(views: int, members: Sequence[Member], team: Team) -> list[int]:
    """A family is shared out by whole members."""
    units = [member.views for member in members] or [range(view, view + 1) for view in range(views)]
    if len(units) < team.size:
        raise RayloomError(f"{team.size} processes cannot share {len(units)} photographs or captures; start fewer")
    return [view for unit in units[team.rank :: team.size] for view in unit]


class Photos:
    """All photographs in one buffer, so that a step costs the same however many there are.

    In a `team`, each process knows all cameras and tiles, but has pixels only of the views that it has `held`.

    Attributes:
        pixels: (pixels, 4) uint8, sRGB with straight alpha, which is `IGNORED` under a mask.
        pictures: the same, as (height, width, 4) for each held view.
        pixel_count, fingerprint: of all photographs, wherever they are held.
        depth: (pixels,) in multiples of `depth_unit`, and zero where unknown; empty if no view has any.
        backdrop: (1, 4) uint8, the plain colour behind an object; all zero if it is transparent, or there is none.
        covered: (tiles,) bool, whether a tile may show anything but that.
        masked: (tiles,) bool, whether all of it is ignored.
        transparent: whether more than a few specks are.
        moving: whether they were taken at several times.
        members: of a folder of captures; otherwise none.
        is_object: whether they show a thing with nothing around it.
    """

    def __init__(
        self, views: Sequence[View], device: torch.device, progress: Progress = silent, team: Team = SOLO
    ) -> None:
        self.cameras, self.device, self.team = [view.camera for view in views], device, team
        self.moving, self.members = len({camera.time for camera in self.cameras}) > 1, _members(views)
        self.held = _share_of(len(views), self.members, team)
        is_held = torch.tensor(self.held).bincount(minlength=len(views)) > 0
        self.layout, self._is_held = Layout.of(self.cameras, device, is_held), is_held.to(device)
        self.pixel_count = sum(camera.width * camera.height for camera in self.cameras)
        self.tile_shapes: list[list[int]] = self.layout.tiles.flip(1).tolist()
        count = sum(self.cameras[view].width * self.cameras[view].height for view in self.held)
        self.pixels = torch.empty(count, 4, dtype=torch.uint8, device=device)
        self.pictures, has_depth = self.by_picture(self.pixels), any(view.has_depth for view in views)
        self.depth = torch.zeros(count * has_depth, dtype=devices.compact_float(device), device=device)
        self.depth_unit = _typical_depth(views)
        self.fingerprint = int(team.numbers(self._load(views, progress))[0])
        if all(view.masks for view in views) and self._masks_outline_a_subject():
            log.warning("every mask outlines a subject, so what lies around it is taken to be empty")
            for picture in self.pictures.values():
                picture[..., 3].masked_fill_(picture[..., 3] == IGNORED, 0)
        alpha = self.pixels[::_ALPHA_STRIDE, 3]
        self.transparent = self.mean((alpha < 128) & (alpha != IGNORED)) > _TRANSPARENT_SHARE
        self.is_object = self._find_object(team.joined(self._borders().int()))

    def _load(self, views: Sequence[View], progress: Progress) -> int:
        """Returns the sum of their checksums."""
        depths, checksums = self.by_picture(self.depth) if len(self.depth) else {}, 0

        def load(view: int) -> int:
            self.pictures[view].view(-1, 4).copy_(pixels := _read(views[view]))
            if (depth := views[view].read_depth()) is not None:
                known = np.where(depth < _FARTHEST * self.depth_unit, depth / self.depth_unit, 0)
                depths[view].copy_(torch.from_numpy(known))
            return zlib.crc32(pixels.numpy()[::_FINGERPRINT_STRIDE].tobytes(), view)

        for done, checksum in enumerate(threads.pool().map(load, self.held), 1):
            checksums += checksum
            progress(Status("loading", done / len(self.held), f"{done} images"))
        return checksums

    def silhouette(self, view: int) -> Tensor:
        """(height, width) of a held view: true but where it is empty, or shows the backdrop."""
        picture = self.pictures[view]
        return (picture[..., 3] > 0) & ~(_is_near(picture, self.backdrop[0], _PLAIN) & self.backdrop.any())

    def by_picture(self, values: Tensor) -> dict[int, Tensor]:
        """Values for the held pixels, as (height, width, ...) for each held view."""
        shapes = [(self.cameras[view].height, self.cameras[view].width) for view in self.held]
        parts = values.split([height * width for height, width in shapes])
        return {view: part.unflatten(0, shape) for view, part, shape in zip(self.held, parts, shapes, strict=True)}

    def mean(self, marks: Tensor) -> float:
        """The share that is true, over the whole team."""
        true, count = self.team.numbers(int(marks.count_nonzero()), marks.numel())
        return true / max(count, 1)

    def merged(self, values: Tensor) -> Tensor:
        """Of values for all tiles, or of as many for each view: those of whichever process holds the view."""
        if self.team.size == 1:
            return values
        held = self._is_held
        counts = self.layout.tiles.prod(1) if len(values) == len(self.covered) else len(values) // len(held)
        return self.team.combine(values * held.repeat_interleave(counts).to(values.dtype))

    def _borders(self) -> Tensor:
        """(held views, 4 sides, 16 places, 4)."""
        width, height = self.layout.size[self._is_held].long().T[..., None]
        across, down = (torch.arange(1, 32, 2, device=self.device) * side // 32 for side in (width, height))
        places = torch.stack([across, (height - 1) * width + across, down * width, down * width + width - 1], 1)
        return self.pixels[self.layout.first_pixel[self._is_held][:, None, None] + places]

    def _masks_outline_a_subject(self) -> bool:
        """Rather than a lens's circle or a frame, which stay the same. If ignored, its surroundings would be fog."""
        shares = torch.stack([(each[::4, ::4, 3] == IGNORED).float().mean() for each in self.pictures.values()])
        around, shares = self.mean(self._borders()[..., 3] == IGNORED), self.team.joined(shares)
        return bool(around > _MASKED_BORDER and shares.min() > _CLEAR_TILES and shares.std(correction=0) > _CHANGING)

    @property
    def varies(self) -> bool:
        """Whether what is empty in one photograph may be filled in another."""
        return self.moving or bool(self.members)

    def put_before(self, backdrop: Tensor) -> None:
        """Shows a few pictures' object before another `backdrop`, whether it was cut out, masked or on a plain one."""
        backdrop, colour, alpha = backdrop.to(self.device), self.pixels[:, :3], self.pixels[:, 3]
        borders = self._borders().view(-1, 4)
        own = borders.median(0, keepdim=True).values
        if self.mean(borders[:, 3] == IGNORED) > _CLEAR_BORDER:
            alpha.masked_fill_(alpha == IGNORED, 0)
        elif not (alpha == 0).any():
            if self.mean(_is_near(borders, own, _RINGING)) < _CLEAR_BORDER:
                raise RayloomError("the pictures have a background, and the prior's had none; cut the object out")
            if not _is_near(own, backdrop, _PLAIN).all():
                alpha.masked_fill_(_is_near(self.pixels, own, _RINGING), 0)
        if backdrop.any():
            colour.copy_(backdrop[:, :3].float().lerp(colour.float(), alpha[:, None] / 255).round())
            alpha.masked_fill_(alpha != IGNORED, 255)
        self.transparent, self.is_object = not backdrop.any(), True
        self._cover(backdrop)

    def _find_object(self, borders: Tensor) -> bool:
        """Chooses the backdrop. A margin, or a masked sky above a floor, is none."""
        usual, clear = borders.view(-1, 4).median(0, keepdim=True).values, (borders[..., 3] == 0).float()
        plain = _is_near(borders, usual, _RINGING if self.varies else _PLAIN).float().mean() > _CLEAR_BORDER
        if plain and not self.transparent:
            if self._cover(usual) > _CLEAR_TILES:
                return True
            if self.varies and self.mean(_is_near(self.pixels[::_ALPHA_STRIDE], usual, _RINGING)) > _CLEAR_PIXELS:
                return True  # nothing is carved from such pictures, so their tiles need not be clear
        framed = self._cover(torch.zeros_like(usual)) > _CLEAR_TILES and clear.mean() > _CLEAR_BORDER
        cropped = clear.mean((0, 2)).min() > _CLEAR_SIDE and clear.var(0, correction=0).mean() > _MOVING_EDGE
        return self.transparent and bool(framed or cropped)

    def _cover(self, backdrop: Tensor) -> float:
        """Returns the share of tiles that are empty."""
        numbers = torch.arange(len(self.cameras), dtype=torch.int32, device=self.device)
        views = numbers.where(self._is_held, -1).repeat_interleave(self.layout.tiles.prod(1))
        self.backdrop, contents = backdrop.byte(), torch.zeros_like(views, dtype=torch.uint8)
        find_coverage(len(views), self.layout, views, self.pixels, self.backdrop, contents)
        self.team.combine(contents, "max")
        self.covered, self.masked = contents > 0, contents == _MASKED
        return 1 - int(self.covered.count_nonzero()) / len(views)

    def by_view(self, tiles: Tensor) -> list[Tensor]:
        """Values for all tiles, as one (rows, columns) view for each photograph."""
        parts = tiles.split([rows * columns for rows, columns in self.tile_shapes])
        return [part.view(shape) for part, shape in zip(parts, self.tile_shapes, strict=True)]
