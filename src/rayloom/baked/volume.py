"""A baked volume is a field, and its own sampler: a frame is one kernel, from the camera to the finished pixels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rayloom.baked import harmonic_voxels
from rayloom.baked.beams import clear_distance
from rayloom.baked.cells import MAX_SIDE, SIDE_MULTIPLE, Cells, Lattice
from rayloom.baked.sky import Sky, sky_colour
from rayloom.baked.walking import Form, box_around, in_voxels, look, voxel_width
from rayloom.compute import devices
from rayloom.compute.arguments import Constant, Prepared
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, absolute, clamp, function, largest, to_float, to_int, vector
from rayloom.geometry.boxes import ENDLESS, span_within
from rayloom.geometry.rays import CameraTable, Rays, pixel_ray
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Pixels, Samples, Shading
from rayloom.scene.scene import Framing, History, Picture, develop
from rayloom.training.optimiser import Parameter
from rayloom.training.settings import setting
from rayloom.volume.compositing import SKY_STEP, Blend
from rayloom.volume.volume_scene import VolumeScene

_TILE = 4  # pixels across, for which a CPU crosses empty space together; a GPU's thread takes one pixel
_LENS_MARGIN, _NOTHING = 1.05, float("nan")
_BAND = 16  # rows of tiles that are drawn together, column by column, so that neighbouring rays share their voxels


@dataclass(frozen=True)
class Settings:
    resolution: int = setting(512, SIDE_MULTIPLE, MAX_SIDE, "voxels across each box", multiple=SIDE_MULTIPLE)


@function
def _pixel_seen(form: Form, origin: Vector, direction: Vector, span: Vector, clear: float) -> Pixels:
    channels, light, distance = look(form, origin, direction, span, clear, 0.5)
    return Pixels(form.finish(form, channels, direction), light, distance)


@function
def _clear_for_tile(lattice: Lattice, camera: CameraTable, corner: Vector, tile: int) -> float:
    direction, spread = pixel_ray(camera, 0, corner + 0.5 * to_float(tile - 1))[0], 0.0
    for each in range(4):
        outermost = pixel_ray(camera, 0, corner + (tile - 1) * vector(each & 1, each >> 1))[0]
        spread = max(spread, largest(absolute(outermost - direction)))
    return clear_distance(lattice, camera.position[0], direction, _LENS_MARGIN * spread)


@kernel
def draw_pixels(index: int, form: Form, framing: Framing, tile: int, across: int, picture: Picture) -> None:
    camera, (band, column) = framing.camera, divmod(index // _BAND, across)
    corner = tile * vector(column, band * _BAND + index % _BAND)
    size, origin = to_int(camera.size[0]), camera.position[0]
    clear = _clear_for_tile(form.lattice, camera, corner, tile) if tile > 1 and not camera.wide else 0.0
    for row in range(corner.y, min(corner.y + tile, size.y)):
        for column in range(corner.x, min(corner.x + tile, size.x)):
            if clear == ENDLESS and not form.sky.side:
                develop(framing, picture, row * size.x + column, origin, 1.0, Pixels(0.0 * origin, 1.0, _NOTHING))
                continue
            direction, footprint = pixel_ray(camera, 0, vector(column, row))
            seen = _pixel_seen(form, origin, direction, span_within(framing.crop, origin, direction), clear)
            develop(framing, picture, row * size.x + column, direction, footprint, seen)


@kernel
def trace_rays(ray: int, form: Form, origins: Buffer, directions: Buffer, spans: Buffer, pixels: Pixels) -> None:
    span = vector(0.0, ENDLESS) if spans is None else spans[ray]
    pixels.colour[ray], pixels.transmittance[ray], pixels.distance[ray] = _pixel_seen(
        form, origins[ray], directions[ray], span, 0.0
    )


@function
def _query(form: Form, point: Vector, direction: Vector) -> tuple[float, Vector]:
    """The density for each unit of length, and the channels."""
    lattice = form.lattice
    box = box_around(lattice, point)
    within = clamp(in_voxels(lattice, box, point), 0.0, to_float(lattice.side) - 0.001)
    found, place = form.locate(form, box, within)
    if not (found and largest(absolute(point)) <= to_float(1 << box)):
        return 0.0, form.widen(vector(0.0, 0.0, 0.0))
    density, channels = form.fetch(form, place, form.basis(form, direction))
    return density / voxel_width(lattice, box), channels


@kernel
def query_density(point: int, form: Form, positions: Buffer, density: Buffer) -> None:
    density[point] = _query(form, positions[point], vector(0.0, 0.0, 1.0))[0]


@kernel
def query_samples(sample: int, form: Form, directions: Buffer, samples: Samples, shading: Shading) -> None:
    direction = directions[samples.ray[sample]]
    shading.density[sample], channels = _query(form, samples.position[sample], direction)
    shading.colour[sample] = form.finish(form, channels, direction)
    if form.sky.side and samples.step[sample] >= SKY_STEP:
        shading.colour[sample] = sky_colour(form.sky, direction)


class _Shader(NamedTuple):
    form: Form
    rays: Rays
    samples: Samples
    shading: Shading

    def shade(self, span: Tensor) -> None:
        query_samples(span, self.form, self.rays.direction, self.samples, self.shading)


class Finisher(Protocol):
    """What a form's `finish` does, as a part of tuning, on buffers for a fixed number of rays."""

    channels: Pixels  # what rays gather
    pixels: Pixels
    d_pixels: Blend
    d_channels: Blend

    def forward(self) -> None: ...

    def backward(self) -> None: ...

    def collect(self) -> None:
        """Adds what `backward` found to the parameters' gradients."""


class BakedVolume(ABC):
    """Sparse cells with a row of bytes each.

    Args:
        sky: (side, side, 3) bytes, with a side of zero if there is none.
    """

    settings = Settings
    summary: ClassVar[str]
    width: ClassVar[int]  # of a row
    rates: ClassVar[np.ndarray]  # how many bytes each column may move in a step of tuning
    interpolated: ClassVar[bool]  # whether the cells are the corners of voxels, and not voxels
    channels, recordable, finisher_is_recordable = 3, True, True

    def __init__(self, cells: Cells, rows: Tensor, sky: Tensor) -> None:
        self.cells, self.rows, self.sky_picture, self.sky, self.device = cells, rows, sky, Sky.of(sky), rows.device
        self.weights: dict[str, Tensor] = {}  # of a network, if the form has one

    @staticmethod
    @abstractmethod
    def encoded(density: Tensor, coefficients: Tensor, colour: Tensor) -> Tensor:
        """Rows as floats, from the density (cells,) in bytes, harmonics (cells, 9, 3), and the usual colour."""

    @abstractmethod
    def form_over(self, rows: Tensor) -> Form:
        """The kernels' record, with `rows` as its values: floats, in tuning."""

    @abstractmethod
    def finisher(self, rays: Rays) -> Finisher: ...

    @property
    def parameters(self) -> list[Parameter]:
        """Beside the rows."""
        return []

    def after_update(self) -> None:  # noqa: B027
        """Call when the parameters have changed."""

    def settle(self, rows: Tensor) -> None:
        """Takes tuned rows."""
        self.rows = rows.round().byte()
        vars(self).pop("form", None)

    @cached_property
    def lattice(self) -> Lattice:
        return self.cells.lattice()

    @cached_property
    def form(self) -> Prepared:
        return Prepared(self._finished_form())

    def _finished_form(self) -> Form:
        return self.form_over(self.rows)

    def trace(self, rays: Rays) -> Pixels:
        pixels = Pixels.empty(len(rays.origin), 3, self.device)
        trace_rays(
            len(rays.origin), self.form, rays.origin.contiguous(), rays.direction.contiguous(), rays.span, pixels
        )
        return pixels

    def occupied(self) -> Tensor:
        return self.cells.blocks

    def density(self, positions: Tensor) -> Tensor:
        density = positions.new_empty(len(positions))
        query_density(len(positions), self.form, positions.contiguous(), density)
        return density

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> _Shader:
        return _Shader(self.form, rays, samples, shading)

    def tensors(self) -> dict[str, Tensor]:
        return self.cells.tensors() | {"rows": self.rows, "sky": self.sky_picture} | self.weights

    @classmethod
    def restore(
        cls, history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device
    ) -> "BakedScene":
        """Raises ValueError if the tensors do not fit."""
        cells, side = (
            Cells.restore(tensors, history.settings["resolution"], space.boxes, device),
            tensors["sky"].shape[0],
        )
        if side == 1 or not cells.count:
            raise ValueError("its sky or its voxels are empty")
        rows, sky = expect(tensors, "rows", cells.count, cls.width), expect(tensors, "sky", side, side, 3)
        volume = cls(cells, rows.to(device, torch.uint8), sky.to(device, torch.uint8))
        for name, weights in volume.weights.items():
            weights.copy_(expect(tensors, name, *weights.shape))
        return BakedScene(volume, volume, space, history, device)


class _Unchanged:
    def __init__(self, rays: int, device: torch.device) -> None:
        self.channels = self.pixels = Pixels.empty(rays, 3, device)
        self.d_channels = self.d_pixels = Blend._make(torch.zeros_like(each) for each in self.pixels[:2])

    def forward(self) -> None:
        """The channels are the colour already."""

    backward = collect = forward


class HarmonicVolume(BakedVolume):
    width, rates, interpolated = harmonic_voxels.WIDTH, harmonic_voxels.RATES, False

    @staticmethod
    def encoded(density: Tensor, coefficients: Tensor, colour: Tensor) -> Tensor:
        return harmonic_voxels.encoded(density, coefficients)

    def finisher(self, rays: Rays) -> Finisher:
        return _Unchanged(len(rays.origin), self.device)


class BakedScene(VolumeScene[BakedVolume, BakedVolume]):
    def draw(self, framing: Framing, picture: Picture) -> None:
        tile = 1 if devices.is_gpu(self.device) else _TILE
        across, down = (math.ceil(pixels / tile) for pixels in framing.camera.size[0].tolist())
        draw_pixels(across * math.ceil(down / _BAND) * _BAND, self.field.form, framing, Constant(tile), across, picture)

    def tensors(self) -> dict[str, Tensor]:
        return self.field.tensors()
