"""A baked volume is a field, and its own sampler: a frame is one kernel, from the camera to the finished pixels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rayloom.baked import harmonic_voxels
from rayloom.baked.cells import MAX_SIDE, SIDE_MULTIPLE, Cells, Lattice
from rayloom.baked.drawing import draw_frame, query_density, query_samples, trace_rays
from rayloom.baked.sky import Sky
from rayloom.baked.walking import Form
from rayloom.compute.arguments import Prepared
from rayloom.compute.language import Buffer
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Pixels, Samples, Shading
from rayloom.scene.scene import Framing, History, Picture, Scene
from rayloom.training.optimiser import Parameter
from rayloom.training.settings import setting
from rayloom.volume.compositing import Blend
from rayloom.volume.volume_scene import VolumeScene


@dataclass(frozen=True)
class Settings:
    resolution: int = setting(512, SIDE_MULTIPLE, MAX_SIDE, "voxels across each box", multiple=SIDE_MULTIPLE)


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


class Projected(NamedTuple):
    """A field, averaged over voxels."""

    density: Buffer  # as a byte, before rounding
    coefficients: Buffer  # (voxels, 9 · 3)
    colour: Buffer  # the mean over its cap: the directions that it is seen in
    cap: Buffer  # the first of that cap's rows in `cap_directions`
    seen: Buffer  # the weight that rays gave to it and its neighbours


class Source(NamedTuple):
    """What a form is filled from."""

    scene: VolumeScene[Any, Any]
    cells: Cells
    settings: Mapping[str, Any]  # that the user chose
    projected: Callable[[], Iterator[Projected]]  # all of the cells, some at a time
    examples: Callable[[], Projected]


class Filling(NamedTuple):
    rows: Iterator[Tensor]  # as floats, some at a time
    weights: Mapping[str, Tensor]  # that a network or a table starts with


class BakedVolume(ABC):
    """Sparse cells with a row of bytes each.

    Args:
        sky: (side, side, 3) bytes, with a side of zero if there is none.
    """

    settings: ClassVar[type] = Settings
    summary: ClassVar[str]
    width: ClassVar[int]  # of a row
    rates: ClassVar[np.ndarray]  # how many bytes each column may move in a step of tuning
    interpolated: ClassVar[bool]  # whether the cells are the corners of voxels, and not voxels
    channels, recordable, finisher_is_recordable = 3, True, True

    def __init__(self, cells: Cells, rows: Tensor, sky: Tensor) -> None:
        self.cells, self.rows, self.sky_picture, self.sky, self.device = cells, rows, sky, Sky.of(sky), rows.device
        self.weights: dict[str, Tensor] = {}  # of a network or a table, if the form has one

    @staticmethod
    def takes(scene: Scene) -> bool:
        return isinstance(scene, VolumeScene)

    @staticmethod
    @abstractmethod
    def filling(source: Source) -> Filling:
        """A form may fit its coding to examples of the scene's voxels."""

    def adopt(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes its `weights`. Raises ValueError if they do not fit."""
        for name, weights in self.weights.items():
            weights.copy_(expect(tensors, name, *weights.shape))

    @abstractmethod
    def form_over(self, rows: Tensor) -> Form:
        """The kernels' record, with `rows` as its values: floats, in tuning."""

    def finisher(self, rays: Rays) -> Finisher:
        return _Unchanged(len(rays.origin), self.device)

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

    @property
    def spacing(self) -> float:
        return 2 / self.cells.side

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
        volume.adopt(tensors)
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
    def filling(source: Source) -> Filling:
        parts = source.projected()
        return Filling((harmonic_voxels.encoded(part.density, part.coefficients.view(-1, 9, 3)) for part in parts), {})


class BakedScene(VolumeScene[BakedVolume, BakedVolume]):
    @property
    def sizes(self) -> dict[str, int]:
        return {"resolution": self.field.cells.side, "voxels": self.field.cells.count}

    def draw(self, framing: Framing, picture: Picture) -> None:
        draw_frame(self.field.form, framing, picture)

    def tensors(self) -> dict[str, Tensor]:
        return self.field.tensors()
