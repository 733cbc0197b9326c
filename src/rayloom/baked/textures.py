"""NeX's multiplane image as textures of bytes, which one kernel warps and composites with no network."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from rayloom.baked.direction_tables import DirectionTable, look_up, side_setting
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, exp, group_sums, vector, xyz
from rayloom.encodings.textures import bilinear, square_at
from rayloom.geometry.boxes import ENDLESS
from rayloom.geometry.frustum import STORED_VALUES, Frustum, crossing, sightline
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.progress import Progress, Status
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import History, Scene
from rayloom.volume.volume_scene import TracedScene

MAX_TEXELS = 2**27  # in one picture for each group

_TEXELS_AT_ONCE = 2**16
_CUTOFF, _LEAST_WEIGHT = 1e-3, 2e-4
_ODDS_RANGE = 9.0  # the bytes of an opacity are even in its logit, from minus this to this
_ZERO = 127.5
_NOTHING = float("nan")


@runtime_checkable
class Planes(Protocol):
    stored_frustum: Tensor
    base: Tensor  # (groups, height, width, ...)

    def textures(self, group: int, texels: slice) -> tuple[Tensor, Tensor, Tensor]: ...

    def basis(self, directions: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Settings:
    directions: int = side_setting()


class _Pictures(NamedTuple):
    frustum: Frustum
    opacities: Buffer
    base: Buffer
    coefficients: Buffer  # those of red, then green, then blue
    directions: DirectionTable
    width: int
    height: int
    group: int


@kernel
def warp_planes(
    ray: int, pictures: _Pictures, origins: Buffer, directions: Buffer, spans: Buffer, pixels: Pixels
) -> None:
    frustum, texels, span = (
        pictures.frustum,
        pictures.width * pictures.height,
        vector(0.0, ENDLESS) if spans is None else spans[ray],
    )
    line, basis = sightline(frustum, origins[ray], directions[ray]), look_up(pictures.directions, directions[ray])
    bases, colour, light, seen, skipped = vector(basis, basis, basis), vector(0.0, 0.0, 0.0), 1.0, _NOTHING, 0.0
    for plane in range(frustum.planes):
        place, distance, met = crossing(frustum, line, plane, span)
        if not met:
            continue
        square = square_at(place, pictures.width, pictures.height)
        weight = light / (
            1.0 + exp((_ZERO - bilinear(pictures.opacities, plane * texels, square)) * (_ODDS_RANGE / _ZERO))
        )
        seen, light = distance if light > 0.5 >= light - weight else seen, light - weight
        if weight < _LEAST_WEIGHT:
            skipped += weight
            continue
        start = plane // pictures.group * texels
        terms = (bilinear(pictures.coefficients, start, square) / _ZERO - 1.0) * bases
        colour += weight * (xyz(bilinear(pictures.base, start, square)) / 255.0 + group_sums(terms, colour))
        if light < _CUTOFF:
            skipped, light = skipped + light, 0.0
            break
    # The little that was skipped is taken to look like the rest.
    covered = 1.0 - light - skipped
    pixels.colour[ray] = colour * ((1.0 - light) / covered if covered > 0.5 else 1.0)
    pixels.transmittance[ray], pixels.distance[ray] = light if covered > 0.5 else light + skipped, seen


def _bytes(shares: Tensor) -> Tensor:
    return (255 * shares).round_().clamp_(0, 255).byte()


class Textures(Scene):
    summary = "NeX: textures of opacity, base colour and coefficients, for a scene of that method"
    settings = Settings

    def __init__(self, history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        """Raises ValueError if the tensors do not fit."""
        super().__init__(space, history, device)
        (groups, height, width, channels), planes = tensors["coefficients"].shape, len(tensors["opacities"])
        if min(groups, height, width) < 2 or planes < groups or planes % groups or channels not in range(3, 49, 3):
            raise ValueError("its textures do not fit together")
        shapes = {"opacities": (planes, height, width), "base": (groups, height, width, 4)}
        shapes["coefficients"] = groups, height, width, channels
        self._stored = {name: expect(tensors, name, *shape).to(device, torch.uint8) for name, shape in shapes.items()}
        opacities, base, coefficients = (each.flatten(0, 2) for each in self._stored.values())
        table, stored = (
            DirectionTable.restore(tensors, channels // 3, device),
            expect(tensors, "frustum", STORED_VALUES),
        )
        self._stored |= table.tensors() | {"frustum": stored}
        frustum = Frustum.of(stored, planes, backed=space.sky)
        self.pictures = _Pictures(frustum, opacities, base, coefficients, table, width, height, planes // groups)

    @classmethod
    def restore(cls, history: History, space: Space, tensors: Mapping[str, Tensor], device: torch.device) -> "Textures":
        return cls(history, space, tensors, device)

    @staticmethod
    def takes(scene: Scene) -> bool:
        return isinstance(scene, TracedScene) and isinstance(scene.field, Planes)

    @classmethod
    def of(cls, scene: Scene, history: History, progress: Progress) -> "Textures":
        """Each network is evaluated once at every texel, or direction."""
        planes: Planes = scene.field  # type: ignore[attr-defined]
        groups, height, width, _ = planes.base.shape
        some, _, terms = planes.textures(0, slice(1))
        opacities = torch.empty(groups, len(some), height * width, dtype=torch.uint8, device=scene.device)
        base, coefficients = (opacities.new_zeros(groups, height * width, channels) for channels in (4, terms.numel()))
        for group, first in itertools.product(range(groups), range(0, height * width, _TEXELS_AT_ONCE)):
            strip = slice(first, first + _TEXELS_AT_ONCE)
            some, colours, terms = planes.textures(group, strip)
            opacities[group, :, strip] = _bytes(0.5 + some.logit(1e-6) / (2 * _ODDS_RANGE))
            base[group, strip, :3], coefficients[group, strip] = _bytes(colours), _bytes(0.5 + 0.5 * terms.flatten(1))
            progress(Status("tabulating", (group + min(strip.stop / (height * width), 1)) / groups))
        tensors = {
            "frustum": planes.stored_frustum,
            "opacities": opacities.view(-1, height, width),
            "base": base.view(groups, height, width, -1),
            "coefficients": coefficients.view(groups, height, width, -1),
        }
        table = DirectionTable.of(planes.basis, Settings(**history.settings).directions, scene.device)
        return cls(history, scene.space, tensors | table.tensors(), scene.device)

    @property
    def sizes(self) -> dict[str, int]:
        return {"planes": self.pictures.frustum.planes, "resolution": max(self.pictures.width, self.pictures.height)}

    def trace(self, rays: Rays) -> Pixels:
        pixels = Pixels.empty(len(rays.origin), 3, self.device)
        warp_planes(
            len(rays.origin), self.pictures, rays.origin.contiguous(), rays.direction.contiguous(), rays.span, pixels
        )
        return pixels

    def tensors(self) -> dict[str, Tensor]:
        return dict(self._stored)
