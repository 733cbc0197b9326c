"""A light field network: a line in Plücker coordinates gives a colour and an opacity, in one call."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, dot, exp, maximum, select, vector, xyz
from rayloom.compute.mlp.choice import evaluator
from rayloom.compute.mlp.groups import Groups
from rayloom.compute.mlp.network import Network, plain_network
from rayloom.encodings.sines import Waves, sines
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.epipolar import distances_from_gradients
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import History, Scene
from rayloom.volume.compositing import Blend

_CPU_RAYS, _GPU_RAYS = 2**15, 2**20  # at a time
_NOTHING, _LEAST_SLOPE = float("nan"), 0.02


class LightShape(NamedTuple):
    layers: int
    width: int
    frequencies: int

    def network(self) -> Network:
        """It reads the six coordinates with a constant, and their sines if it has any frequencies."""
        inputs = (7, 12 * self.frequencies) if self.frequencies else (7,)
        return plain_network(inputs, self.layers, self.width, 4)


@kernel
def encode_plucker(ray: int, waves: Waves, origins: Buffer, directions: Buffer, plain: Buffer, encoded: Buffer) -> None:
    """The direction d and the moment o × d, which are the same for every point o of a line."""
    origin, direction = origins[ray], directions[ray]
    ahead = vector(origin.y, origin.z, origin.x) * vector(direction.z, direction.x, direction.y)
    line = vector(
        direction, ahead - vector(origin.z, origin.x, origin.y) * vector(direction.y, direction.z, direction.x)
    )
    plain[ray] = vector(line, 1.0)
    if encoded is not None:
        encoded[ray] = sines(waves, 0.5 * line)


@kernel
def premultiply(ray: int, opaque: bool, light: Buffer, spans: Buffer, pixels: Pixels) -> None:
    """A line has no inside, so a crop can only hide the rays that miss it."""
    seen = 1.0 / (1.0 + exp(-light[ray]))
    opacity = 1.0 if opaque else seen.w
    if spans is not None:
        opacity = opacity if spans[ray].x < spans[ray].y else 0.0
    pixels.colour[ray], pixels.transmittance[ray], pixels.distance[ray] = opacity * xyz(seen), 1.0 - opacity, _NOTHING


@kernel
def premultiply_backward(ray: int, opaque: bool, light: Buffer, d_pixels: Blend) -> None:
    """The gradient takes the place of `light`, and `d_pixels` is cleared for rays that will not be compared.

    A plain backdrop soon saturates the sigmoid of every ray, so the way back from there keeps some slope.
    """
    d_colour, seen = d_pixels.colour[ray], 1.0 / (1.0 + exp(-light[ray]))
    d_opacity = dot(d_colour, xyz(seen)) - d_pixels.transmittance[ray]
    d_seen, slope = vector(d_colour, 0.0) if opaque else vector(d_colour * seen.w, d_opacity), seen * (1.0 - seen)
    light[ray] = d_seen * select(d_seen * light[ray] > 0.0, maximum(slope, _LEAST_SLOPE), slope)
    d_pixels.colour[ray] = d_pixels.transmittance[ray] = 0.0


class LightField(Scene):
    costly_depth = True

    def __init__(
        self, shape: LightShape, weights: Tensor, space: Space, history: History, device: torch.device
    ) -> None:
        super().__init__(space, history, device)
        self.shape, self.weights = shape, weights.to(device, torch.float32)
        self.waves = Waves.of(6, shape.frequencies, device) if shape.frequencies else None
        self.network = evaluator(shape.network(), self.weights)
        self.network.load()

    def trace(self, rays: Rays) -> Pixels:
        count, size = len(rays.origin), _GPU_RAYS if devices.is_gpu(self.device) else _CPU_RAYS
        pixels, lookout = Pixels.empty(count, 3, self.device), Lookout(self, min(count, size))
        for first in range(0, count, size):
            part = slice(first, first + size)
            lookout.look(
                Rays._make(None if each is None else each[part].contiguous() for each in rays),
                Pixels._make(each[part] for each in pixels),
            )
        return pixels

    def distances(self, rays: Rays) -> Tensor:
        return distances_from_gradients(self._colours, rays)

    def _colours(self, rays: Rays) -> Tensor:
        return torch.column_stack(self.trace(rays)[:2])

    def tensors(self) -> dict[str, Tensor]:
        return {"weights": self.weights}


class Lookout:
    """A light field with buffers for so many rays. Its methods only launch kernels.

    If the field holds the weights of several networks, `groups` give each ray its own.
    """

    def __init__(self, field: LightField, rays: int, groups: Groups | None = None) -> None:
        self.field, self._groups, kind = field, groups, devices.compact_float(field.device)
        self._inputs = [
            torch.empty(rays, width, dtype=kind, device=field.device) for width in field.shape.network().inputs
        ]
        self._light = torch.empty(rays, 4, device=field.device)

    def look(self, rays: Rays, pixels: Pixels) -> None:
        field, count, (plain, encoded, *_) = self.field, len(rays.origin), (*self._inputs, None)
        encode_plucker(count, field.waves, rays.origin, rays.direction, plain, encoded)
        field.network.forward(self._groups or count, self._inputs, (self._light,))
        premultiply(count, field.space.sky, self._light, rays.span, pixels)

    @cached_property
    def d_weights(self) -> Tensor:
        return torch.zeros_like(self.field.weights)

    def backward(self, d_pixels: Blend) -> None:
        count, unwanted = len(self._light), [None] * len(self._inputs)
        premultiply_backward(count, self.field.space.sky, self._light, d_pixels)
        self.field.network.backward(self._groups or count, None, self._inputs, (self._light,), unwanted, self.d_weights)
