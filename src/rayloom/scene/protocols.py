"""The records and protocols that every method is built from. All of them are in normalised space."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rayloom.compute.language import Buffer
from rayloom.geometry.rays import Rays


class Samples(NamedTuple):
    """Points on rays.

    Attributes:
        position: (samples, 3).
        distance, step: (samples,) the middle of each sample's interval along its ray, and its length.
        ray: (samples,) int32, the row of `Rays` that gives its direction, footprint and condition.
    """

    position: Buffer
    distance: Buffer
    step: Buffer
    ray: Buffer

    @classmethod
    def zeros(cls, count: int, device: torch.device) -> "Samples":
        position, distance, step = (torch.zeros(count, *shape, device=device) for shape in ((3,), (), ()))
        return cls(position, distance, step, torch.zeros(count, dtype=torch.int32, device=device))


class Shading(NamedTuple):
    """A field's values at samples, or their gradients: density (samples,) and colour (samples, channels)."""

    density: Buffer
    colour: Buffer

    @classmethod
    def zeros(cls, count: int, channels: int, device: torch.device) -> "Shading":
        return cls(torch.zeros(count, device=device), torch.zeros(count, channels, device=device))


class Pixels(NamedTuple):
    """What rays see.

    Attributes:
        colour: (rays, channels), premultiplied by opacity.
        transmittance: (rays,) one minus opacity.
        distance: (rays,) where half of the light has been stopped; NaN if that never happens, or only at the sky.
    """

    colour: Buffer
    transmittance: Buffer
    distance: Buffer

    @classmethod
    def empty(cls, count: int, channels: int, device: torch.device) -> "Pixels":
        return cls(*(torch.empty(count, *shape, device=device) for shape in ((channels,), (), ())))


class Shader(Protocol):
    """A field, bound to fixed buffers of rays, samples and shading."""

    def shade(self, span: Tensor) -> None:
        """Fills the shading of the samples from `span[0]` up to `span[1]`."""


class Medium(Protocol):
    """Density and `channels` values at samples, which may mean something only where its own sampler puts them."""

    channels: int
    recordable: bool  # whether its shaders only launch kernels, and so can be part of a graph

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> Shader: ...

    def tensors(self) -> dict[str, Tensor]:
        """What a model file stores of it."""


class Field(Medium, Protocol):
    """A medium that holds at each point and direction."""

    def density(self, positions: Tensor) -> Tensor:
        """(points,) extinction per unit length, at positions (points, 3)."""


class Sampler(Protocol):
    """A way to place samples in one field."""

    @property
    def spacing(self) -> float:
        """The distance between samples in the inner box that does its field justice."""

    def trace(self, rays: Rays) -> Pixels: ...

    def occupied(self) -> Tensor:
        """(boxes, side, side, side), true for the cells of the nested boxes where it looks at the field."""

    def tensors(self) -> dict[str, Tensor]: ...
