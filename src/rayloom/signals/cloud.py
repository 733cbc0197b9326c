"""A fitted volume: a cache of its density and of the light that it scatters, marched like any other field."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, clamp, exp, function, log, maximum, select, xyz
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space, place_in_grid
from rayloom.scene import model_file
from rayloom.scene.protocols import Pixels, Samples, Shading
from rayloom.scene.scene import History
from rayloom.signals.fitted import Fitted, Restorer
from rayloom.signals.regression import Domain, Regressor
from rayloom.volume.marcher import Marcher
from rayloom.volume.occupancy import MAX_RESOLUTION
from rayloom.volume.volume_scene import VolumeScene

DOMAIN = Domain((1.0, 1.0, 1.0), 4)  # red, green, blue, and density from 0 to 1

_BRIGHTEST, _DENSEST = 1e3, 2.0


@function
def _srgb(light: Vector) -> Vector:
    light = clamp(light, 1e-9, 1.0)
    return select(light > 0.0031308, 1.055 * exp(log(light) * (1 / 2.4)) - 0.055, 12.92 * light)


@kernel
def develop_light(ray: int, pixels: Pixels) -> None:
    opacity = 1.0 - pixels.transmittance[ray]
    pixels.colour[ray] = opacity * _srgb(pixels.colour[ray] / maximum(opacity, 1e-6))


def developed(pixels: Pixels) -> Pixels:
    """Turns linear light into sRGB, in place."""
    develop_light(len(pixels.colour), pixels)
    return pixels


@kernel
def shade_from_cache(sample: int, values: Buffer, extinction: float, linear: bool, shading: Shading) -> None:
    light = clamp(xyz(values[sample]), 0.0, _BRIGHTEST)
    shading.density[sample] = extinction * clamp(values[sample].w, 0.0, _DENSEST)
    shading.colour[sample] = light if linear else _srgb(light)


class CacheField:
    """Light adds up in its `linear` form. Baking and editing take the other, since their colours are sRGB."""

    channels = 3

    def __init__(self, regressor: Regressor, extinction: float, *, linear: bool) -> None:
        self.regressor, self.extinction, self.linear = regressor, extinction, linear
        self.recordable = regressor.recordable

    def density(self, positions: Tensor) -> Tensor:
        return self.extinction * self.regressor(0.5 * positions + 0.5)[:, 3].nan_to_num().clamp(0, _DENSEST)

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "_Shader":
        return _Shader(self, samples, shading)

    def tensors(self) -> dict[str, Tensor]:
        return self.regressor.tensors()


class _Shader:
    def __init__(self, field: CacheField, samples: Samples, shading: Shading) -> None:
        self.field, self.samples, self.shading = field, samples, shading
        self.bound = field.regressor.bind(torch.empty_like(samples.position))

    def shade(self, span: Tensor) -> None:
        place_in_grid(span, self.samples.position, True, self.bound.positions)
        self.bound.forward(span)
        shade_from_cache(span, self.bound.values, self.field.extinction, self.field.linear, self.shading)


class FittedVolume(Fitted, VolumeScene[CacheField, Marcher]):
    """Its unit is one voxel, its first corner is the origin, and z is up.

    Attributes:
        shape: the voxels along x, y and z.
    """

    kind = "volume"

    def __init__(self, regressor: Regressor, shape: tuple[int, ...], history: History) -> None:
        space, extinction = (
            Space(tuple((np.array(shape) / 2).tolist()), max(shape) / 2),
            history.settings["thickness"] / 2,
        )
        light, step = CacheField(regressor, extinction, linear=True), 2 / history.settings["steps_across"]
        marcher = Marcher(light, space, regressor.device, resolution=MAX_RESOLUTION // 4, step=step)
        super().__init__(CacheField(regressor, extinction, linear=False), marcher, space, history, regressor.device)
        self.regressor, self.shape = regressor, shape

    @classmethod
    def restore(cls, contents: model_file.Contents, space: Space, history: History, regressor: Restorer) -> Self:
        x, y, z = map(int, contents.description["signal"]["voxels"])
        scene = cls(regressor(DOMAIN), (x, y, z), history)
        scene.sampler.restore(contents.tensors)
        return scene

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"voxels": list(self.shape)}

    def at_detail(self, level: float) -> "FittedVolume":
        coarser = FittedVolume(self.regressor.at_detail(level), self.shape, self.history)
        coarser.sampler.occupancy.assign(self.sampler.occupied())
        return coarser

    def trace(self, rays: Rays) -> Pixels:
        return developed(super().trace(rays))

    def tensors(self) -> dict[str, Tensor]:
        return self.regressor.tensors() | self.sampler.tensors()
