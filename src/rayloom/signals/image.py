"""A fitted image."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rayloom.captures.colours import light_of_extended
from rayloom.captures.resizing import Size
from rayloom.captures.whole_images import MAX_PIXELS
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene import model_file
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import History
from rayloom.signals.fitted import Fitted, Restorer
from rayloom.signals.regression import Domain, Regressor

SAMPLES = 2**26

_STRIP_SAMPLES, _LEAST_TAPS, _CAMERA_SIDE = 2**20, 4, 1024
GOLDEN = (5**0.5 - 1) / 2

Region = Sequence[float]  # left, top, right and bottom, in pixels


def image_domain(size: Size, channels: int) -> Domain:
    """The longer side comes first."""
    return Domain((1.0, min(size) / max(size)), channels)


class FittedImage(Fitted):
    """As a scene it lies in the plane z = 0, with x to the right and y down, in pixels.

    Attributes:
        size: its width and height.
        hdr: whether its values can exceed 1.
    """

    kind = "image"

    def __init__(self, regressor: Regressor, size: Size, history: History, *, hdr: bool) -> None:
        width, height = size
        super().__init__(Space((width / 2, height / 2, 0), max(size) / 2), history, regressor.device)
        self.regressor, self.size, self.hdr = regressor, size, hdr
        pose = np.eye(4)
        pose[:3, 3] = width / 2, height / 2, -2 * max(size)
        camera = Camera(pose, width, height, 2 * max(size), 2 * max(size), width / 2, height / 2)
        history.cameras = [camera.downscaled(max(max(size) / _CAMERA_SIDE, 1))]

    @classmethod
    def restore(cls, contents: model_file.Contents, space: Space, history: History, regressor: Restorer) -> Self:
        facts = contents.description["signal"]
        width, height, channels = (int(facts[name]) for name in ("width", "height", "channels"))
        if min(width, height) < 1 or width * height > MAX_PIXELS or channels not in (1, 3, 4):
            raise ValueError("its image has an impossible size")
        size = width, height
        return cls(regressor(image_domain(size, channels)), size, history, hdr=bool(facts["hdr"]))

    @property
    def has_alpha(self) -> bool:
        return self.regressor.domain.channels == 4

    def facts(self) -> dict[str, Any]:
        shape = {"width": self.size[0], "height": self.size[1], "channels": self.regressor.domain.channels}
        return super().facts() | shape | {"hdr": self.hdr}

    def values_at(self, x: Tensor, y: Tensor) -> Tensor:
        """(*shape, channels) premultiplied, for coordinates of one shape."""
        points = torch.stack((x, y) if self.size[0] >= self.size[1] else (y, x), -1)
        return self.regressor(points.view(-1, 2).mul_(1 / max(self.size))).view(*x.shape, -1).clamp_(min=0)

    def decode(self, region: Region | None = None, size: Size | None = None, *, linear: bool = False) -> Tensor:
        """(height, width, 3) float32, with straight alpha as a fourth channel if the image has any.

        Args:
            region: its left, top, right and bottom, in pixels that need not be whole. All of the image by default.
            size: the width and height to give it; by default, as many pixels as it has. Reducing averages areas,
                and enlarging is bilinear.
            linear: give linear light, of which an HDR image may have more than 1, and not sRGB from 0 to 1.
        """
        return torch.cat(list(self.strips(region, size, linear=linear)))

    def framed(self, region: Region | None, size: Size | None) -> tuple[Region, Size]:
        """Both, checked, and with their defaults."""
        left, top, right, bottom = region = (0, 0, *self.size) if region is None else region
        if not (0 <= left < right <= self.size[0] and 0 <= top < bottom <= self.size[1]):
            raise RayloomError(
                f"the region {' '.join(f'{edge:g}' for edge in region)} is empty or leaves the "
                f"{self.size[0]}x{self.size[1]} image; give its left, top, right and bottom in pixels"
            )
        width, height = size or (max(round(right - left), 1), max(round(bottom - top), 1))
        if min(width, height) < 1 or width * height > MAX_PIXELS:
            raise RayloomError(f"a {width}x{height} picture is empty or over {MAX_PIXELS // 10**9} gigapixels")
        return region, (width, height)

    def strips(
        self, region: Region | None, size: Size | None, *, linear: bool = False, samples: int = SAMPLES
    ) -> Iterator[Tensor]:
        """The rows of `decode`, a few at a time. Beyond about `samples`, not every pixel of an area is averaged."""
        (left, top, right, bottom), (width, height) = self.framed(region, size)
        most = max(math.isqrt(samples // (width * height)), _LEAST_TAPS)
        x, x_weights = self._taps(left, right, width, most, 0)
        y, y_weights = self._taps(top, bottom, height, most, 1)
        count = max(_STRIP_SAMPLES // (x.numel() * y.shape[1]), 1)
        for rows, row_weights in zip(y.split(count), y_weights.split(count), strict=True):
            values = self.values_at(*torch.broadcast_tensors(x[None, :, None, :], rows[:, None, :, None]))
            weights = x_weights[None, :, None, :] * row_weights[:, None, :, None]
            yield self._averaged(values.flatten(2, 3), weights.flatten(2)[..., None], linear=linear)

    def _taps(self, low: float, high: float, count: int, most: int, axis: int) -> tuple[Tensor, Tensor]:
        """(count, taps) where each pixel of the result looks, and with what weight.

        That is always at the image's own pixels. Between them the network was never taught, and invents detail.
        """
        scale = (high - low) / count
        if scale > 1 or (scale == 1 and low % 1 == 0):
            taps = min(math.ceil(scale - 1e-9), most)
            index = torch.arange(count * taps, dtype=torch.float64).view(count, taps)
            within = index * GOLDEN % 1 if taps < scale - 1e-9 else 0.5  # so that fine patterns leave no moiré
            pixels, weights = (low + (index + within) * (scale / taps)).floor(), torch.full(index.shape, 1 / taps)
        else:
            places = low + (torch.arange(count, dtype=torch.float64)[:, None] + 0.5) * scale - 0.5
            pixels = places.floor() + torch.arange(2)
            weights = 1 - (places - pixels).abs()
        return (pixels.clamp(0, self.size[axis] - 1) + 0.5).float().to(self.device), weights.float().to(self.device)

    def _averaged(self, values: Tensor, weights: Tensor, *, linear: bool) -> Tensor:
        """From (height, width, taps, channels)."""
        colour, alpha = values[..., :3], values[..., 3:].clamp(1e-6, 1) if self.has_alpha else None
        colour = colour if alpha is None else colour / alpha
        colour = colour if linear and self.hdr else colour.clamp(max=1)
        colour = light_of_extended(colour) if linear else colour
        if alpha is None:
            return (colour * weights).sum(2).expand(-1, -1, 3)
        covered = (alpha * weights).sum(2)
        return torch.cat([(colour * alpha * weights).sum(2) / covered, covered], -1)

    def trace(self, rays: Rays) -> Pixels:
        distance = -rays.origin[:, 2] / rays.direction[:, 2]
        x, y, _ = ((rays.origin + distance[:, None] * rays.direction) * self.space.radius).unbind(1)
        hit = (distance > 0) & (2 * x.abs() <= self.size[0]) & (2 * y.abs() <= self.size[1])
        if rays.span is not None:
            hit &= (rays.span[:, 0] <= distance) & (distance <= rays.span[:, 1])
        x, y = (
            (along + side / 2).where(hit, 0).clamp(0.5, side - 0.5)
            for along, side in zip((x, y), self.size, strict=True)
        )
        values = self.values_at(x, y).clamp(max=1) * hit[:, None]
        opacity = values[:, 3] if self.has_alpha else hit.float()
        return Pixels(values[:, :3].expand(-1, 3).contiguous(), 1 - opacity, distance.where(opacity > 0.5, math.nan))

    def normals(self, points: Tensor, directions: Tensor) -> Tensor:
        return directions.new_tensor([0, 0, -1]) * directions[:, 2:].sign()
