"""An image to be fitted."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rayloom.captures.whole_images import read_whole_image
from rayloom.compute import graphs
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, accumulate, function, minimum, to_float, to_int, uniform, vector
from rayloom.scene.metrics import psnr_of
from rayloom.scene.scene import History
from rayloom.signals.fitting import Batch, Source, stratified
from rayloom.signals.image import GOLDEN, FittedImage, image_domain
from rayloom.signals.regression import Regressor

_SCORED_PIXELS, _PART = 2**24, 2**20
_LEAST_TILE_SIDE, _CHOICES, _EVEN_SHARE, _FADING = 8, 4, 0.25, 0.5

# For each EXIF orientation: whether stored rows stand upright as columns, and whether x and y then run backwards.
_ORIENTATIONS = {n + 1: (n > 3, n in (1, 2, 5, 6), n in (2, 3, 6, 7)) for n in range(8)}


class Raster(NamedTuple):
    """Stored pixels, and where they lie in the domain."""

    pixels: Buffer
    scale: float  # takes them to 1 for white
    width: int
    height: int
    corner: Vector
    across: Vector
    down: Vector


class Tiles(NamedTuple):
    """Squares of the stored pixels, row by row, that are drawn from more often where the error is larger.

    Attributes:
        chosen: tiles, each repeated in proportion to its chance.
        weights: for each tile, what partly makes up for that chance.
        tallies: for each tile, a fading sum of its errors, and their count.
    """

    chosen: Buffer
    choices: int
    weights: Buffer
    tallies: Buffer
    side: int
    across: int


@function
def _take(raster: Raster, column: int, line: int, batch: Batch, row: int) -> None:
    batch.positions[row] = (
        raster.corner + (to_float(column) + 0.5) * raster.across + (to_float(line) + 0.5) * raster.down
    )
    value, channels = to_float(raster.pixels[line * raster.width + column]) * raster.scale, len(batch.targets[row])
    for channel in range(channels):
        batch.targets[row, channel] = value[channel] * value.w if channels == 4 and channel < 3 else value[channel]


@kernel
def draw_evenly(row: int, raster: Raster, batch: Batch) -> None:
    line, column = divmod(stratified(batch, row, raster.width * raster.height, 1), raster.width)
    _take(raster, column, line, batch, row)


@kernel
def draw_from_tiles(row: int, raster: Raster, tiles: Tiles, batch: Batch) -> None:
    tile = tiles.chosen[stratified(batch, row, tiles.choices, 1)]
    down, across = divmod(tile, tiles.across)
    corner = vector(across, down) * tiles.side
    size = minimum(vector(raster.width, raster.height) - corner, tiles.side)
    pixel = corner + minimum(to_int(uniform(batch.seed[0], batch.first + row, vector(1, 2)) * size), size - 1)
    _take(raster, pixel.x + 0, pixel.y + 0, batch, row)
    batch.weights[row] = tiles.weights[tile]


@kernel
def tally_errors(row: int, tiles: Tiles, batch: Batch) -> None:
    accumulate(tiles.tallies, tiles.chosen[stratified(batch, row, tiles.choices, 1)], vector(batch.errors[row], 1.0))


class ImageSource(Source):
    kind = "image"

    def __init__(self, path: Path, device: torch.device) -> None:
        super().__init__(path, device)
        pixels, channels, orientation = read_whole_image(path)
        (height, width), (turned, *backwards) = pixels.shape[:2], _ORIENTATIONS[orientation]
        self.size, self.hdr = (height, width) if turned else (width, height), pixels.dtype != np.uint8
        self.domain, self.resolution = image_domain(self.size, channels), max(self.size)
        steps = np.eye(2)[:: -1 if turned else 1] * np.where(backwards, -1, 1)
        placing = np.array([np.multiply(self.size, backwards), *steps]) / self.resolution
        placing = placing if self.size[0] >= self.size[1] else placing[:, ::-1]
        stored, scale = torch.from_numpy(pixels).view(-1, 4).to(device), 1.0 if self.hdr else 1 / 255
        self._raster = Raster(stored, scale, width, height, *placing.astype(np.float32))

    def prepare(self, settings: Any, seed: int) -> None:
        width, height = self._raster.width, self._raster.height
        side = max(math.ceil(math.sqrt(width * height / settings.batch)), _LEAST_TILE_SIDE)
        columns, lines = (
            (length - torch.arange(0, length, side)).clamp(max=side) / length for length in (width, height)
        )
        self._areas = torch.outer(lines, columns).view(-1).to(self.device)
        count, choices = len(self._areas), _CHOICES * len(self._areas)
        chosen = torch.zeros(choices, dtype=torch.int32, device=self.device)
        self._tiles = Tiles(chosen, choices, self._areas.clone(), self._areas.new_zeros(count, 2), side, len(columns))
        self._turns = itertools.count(1)  # so that a tile too unlikely for one choice has its turn
        self.adapt()

    def draw(self, batch: Batch) -> None:
        draw_from_tiles(len(batch.positions), self._raster, self._tiles, batch)

    def draw_evenly(self, batch: Batch) -> None:
        """A batch as large as the image has each pixel once."""
        draw_evenly(len(batch.positions), self._raster, batch)

    def remember(self, batches: Sequence[Batch]) -> None:
        graphs.each([batches], lambda all_of: [tally_errors(len(b.errors), self._tiles, b) for b in all_of])

    def adapt(self) -> None:
        """Chances follow the mean squared error. Weights make up for only its root, which learns faster."""
        tiles = self._tiles
        errors = (tiles.tallies[:, 0] / tiles.tallies[:, 1]).nan_to_num(0, 0)
        chances = self._areas * (errors + _EVEN_SHARE * (errors @ self._areas) + 1e-9)
        ends = chances.double().cumsum(0)
        marks = torch.arange(tiles.choices, dtype=ends.dtype, device=ends.device) + (next(self._turns) * GOLDEN) % 1
        torch.searchsorted(ends[:-1], marks * (ends[-1] / tiles.choices), out_int32=True, out=tiles.chosen)
        tiles.weights.copy_((self._areas * ends[-1] / chances).sqrt())
        tiles.tallies.mul_(_FADING)

    def scene(self, regressor: Regressor, history: History) -> FittedImage:
        return FittedImage(regressor, self.size, history, hdr=self.hdr)

    def score(self, scene: FittedImage) -> dict[str, float]:
        """On 8-bit sRGB: over all pixels, or a sample from all over a large image."""
        total, squares = min(math.prod(self.size), _SCORED_PIXELS), 0.0
        seed = torch.tensor([-1], dtype=torch.int32, device=self.device)
        for first in range(0, total, _PART):
            self.draw_evenly(batch := Batch.zeros(self.domain, min(_PART, total - first), seed, first, total))
            fitted, true = (
                each.clamp_(0, 1).mul_(255).round_() for each in (scene.regressor(batch.positions), batch.targets)
            )
            squares += float((fitted - true).square_().sum())
        return {"psnr": psnr_of(squares / (total * self.domain.channels * 255**2))}
