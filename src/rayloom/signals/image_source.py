"""An image to be fitted."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rayloom.captures.whole_images import read_whole_image
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, to_float
from rayloom.scene.metrics import psnr_of
from rayloom.scene.scene import History
from rayloom.signals.fitting import Batch, Source, stratified
from rayloom.signals.image import FittedImage, image_domain
from rayloom.signals.regression import Regressor

_SCORED_PIXELS, _PART = 2**24, 2**20

# For each EXIF orientation: whether stored rows stand upright as columns, and whether x and y then run backwards.
_ORIENTATIONS = {n + 1: (n > 3, n in (1, 2, 5, 6), n in (2, 3, 6, 7)) for n in range(8)}


class Raster(NamedTuple):
    """Stored pixels, and where they lie in the domain."""

    pixels: Buffer
    scale: float  # takes them to 1 for white
    width: int
    area: int
    corner: Vector
    across: Vector
    down: Vector


@kernel
def draw_pixels(row: int, raster: Raster, batch: Batch) -> None:
    pixel = stratified(batch, row, raster.area, 1)
    line, column = divmod(pixel, raster.width)
    batch.positions[row] = (
        raster.corner + (to_float(column) + 0.5) * raster.across + (to_float(line) + 0.5) * raster.down
    )
    value, channels = to_float(raster.pixels[pixel]) * raster.scale, len(batch.targets[row])
    for channel in range(channels):
        batch.targets[row, channel] = value[channel] * value.w if channels == 4 and channel < 3 else value[channel]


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
        self._raster = Raster(stored, scale, width, width * height, *placing.astype(np.float32))

    def draw(self, batch: Batch) -> None:
        draw_pixels(len(batch.positions), self._raster, batch)

    def scene(self, regressor: Regressor, history: History) -> FittedImage:
        return FittedImage(regressor, self.size, history, hdr=self.hdr)

    def score(self, scene: FittedImage) -> dict[str, float]:
        """On 8-bit sRGB: over all pixels, or a sample from all over a large image."""
        total, squares = min(self._raster.area, _SCORED_PIXELS), 0.0
        seed = torch.tensor([-1], dtype=torch.int32, device=self.device)
        for first in range(0, total, _PART):
            self.draw(batch := Batch.zeros(self.domain, min(_PART, total - first), seed, first, total))
            fitted, true = (
                each.clamp_(0, 1).mul_(255).round_() for each in (scene.regressor(batch.positions), batch.targets)
            )
            squares += float((fitted - true).square_().sum())
        return {"psnr": psnr_of(squares / (total * self.domain.channels * 255**2))}
