"""A fitted signed distance field."""

import threading
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rayloom.geometry.boxes import ENDLESS
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene import model_file
from rayloom.scene.protocols import Pixels
from rayloom.scene.scene import History
from rayloom.signals.fitted import Fitted, Restorer, level_axes
from rayloom.signals.grids import ScalarGrid
from rayloom.signals.regression import Domain, Regressor
from rayloom.signals.sphere_tracing import UNIT, Guide, SphereTracer
from rayloom.volume.occupancy import grown, packed, resampled, unpacked

DOMAIN = Domain((1.0, 1.0, 1.0), 1)
NORMAL_REACH = 0.003
CLAY = (0.80, 0.72, 0.62)

_GUIDE_SIDE, _NEAR = 64, 1.1  # the latter in cells; half a diagonal is 0.87
_TETRAHEDRON = ((1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1))
_SUN = np.array([-0.5, -0.5, 0.7]) / np.linalg.norm([-0.5, -0.5, 0.7])  # to the left of, before and above the shape
_SUNLIGHT, _SKYLIGHT, _BACKLIGHT, _LEAST_LIGHT = 0.8, 0.2, 0.2, 0.04
_SHADOW_START, _GAMMA = 0.01, 2.2


def cell_middles(side: int, device: torch.device) -> Tensor:
    """(side³, 3) in [-1, 1]³."""
    return torch.cartesian_prod(*[(torch.arange(side, device=device) + 0.5) * (2 / side) - 1] * 3)


def crossed_cells(distance: Tensor, reach: float) -> Tensor:
    """Those within `reach` cells of the surface, by the distances at their middles. Across a hole in a mesh, the sign
    changes far from any face."""
    changing = grown((distance < 0)[None]) & grown((distance > 0)[None])
    return (distance.abs() < reach * 2 / len(distance)) | changing[0]


class FittedShape(Fitted):
    """Clay, under a sun that casts soft shadows.

    Args:
        inside: (side, side, side) signs, for a regressor that is not defined everywhere.
        up: which axis points up.
    """

    kind = "mesh"

    def __init__(self, regressor: Regressor, inside: Tensor | None, up: int, space: Space, history: History) -> None:
        super().__init__(space, history, regressor.device)
        self.regressor, self.inside, self.up = regressor, inside, up
        self._guided: tuple[Regressor, int, Guide] | None = None
        self._tracer: SphereTracer | None = None
        self._turn = threading.Lock()

    @classmethod
    def restore(cls, contents: model_file.Contents, space: Space, history: History, regressor: Restorer) -> Self:
        field, up = regressor(DOMAIN), range(3)[history.settings["up_axis"]]
        inside = None if field.cells is None else unpacked(contents.tensors, "inside", 1)[0].to(field.device)
        return cls(field, inside, up, space, history)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | ({} if self.inside is None else {"inside": packed(self.inside[None])})

    @property
    def guide(self) -> Guide:
        if self._guided is None or self._guided[:2] != (self.regressor, self.history.steps):
            self._guided = self.regressor, self.history.steps, self._make_guide()
        return self._guided[2]

    def _make_guide(self) -> Guide:
        side = _GUIDE_SIDE if self.inside is None else len(self.inside)
        middles = cell_middles(side, self.device)
        if self.inside is None:
            distance = self._network(middles).view(side, side, side)
            near = crossed_cells(distance, _NEAR)
        else:
            from scipy.ndimage import distance_transform_edt  # type: ignore[import-untyped]

            cells = self.regressor.cells
            assert cells is not None
            defined, distance = resampled(cells[None], side)[0], 1 - 2.0 * self.inside
            distance[defined] = self._network(middles[defined.view(-1)]).nan_to_num()
            near = defined & crossed_cells(distance, _NEAR)
            apart = torch.from_numpy(distance_transform_edt(~near.cpu().numpy(), 2 / side)).to(distance)
            distance = distance.where(defined, distance * apart)
        return Guide(ScalarGrid.of(near.view(torch.uint8)), ScalarGrid.of(distance))

    def _network(self, points: Tensor) -> Tensor:
        return UNIT * self.regressor(0.5 * points + 0.5)[:, 0]

    def field(self, points: Tensor, *, rough_afar: bool = False) -> Tensor:
        """(points,) signed distance in normalised space. `rough_afar` asks the network only near the surface."""
        within = points.clamp(-1, 1)
        if self.inside is None and not rough_afar:
            values = self._network(within)
        else:
            near, rough = self.guide
            x, y, z = ((within + 1) / near.cell).int().clamp_(max=int(near.last[0])).unbind(1)
            cells = x * int(near.strides[0]) + y * int(near.strides[1]) + z
            values, asked = rough.values[cells], near.values[cells].nonzero()[:, 0]
            exact = self._network(within[asked])
            values[asked] = exact.where(exact.isfinite(), values[asked])
        return values + (points - within).norm(dim=1)

    def distance(self, points: ArrayLike) -> Tensor:
        """(...,) signed distance, negative inside, at `points` (..., 3); both in the mesh's own units."""
        given = np.asarray(points.cpu() if isinstance(points, Tensor) else points, np.float64)
        if given.shape[-1:] != (3,) or not np.isfinite(given).all():
            raise ValueError(f"distance takes finite points of the shape (..., 3), not {given.shape}")
        normalised = torch.from_numpy(self.space.normalise(given).reshape(-1, 3)).to(self.device, torch.float32)
        return self.field(normalised).view(given.shape[:-1]) * self.space.radius

    def normals(self, points: Tensor, directions: Tensor) -> Tensor:
        corners = points.new_tensor(_TETRAHEDRON)
        values = self._network((points[:, None] + NORMAL_REACH / 3**0.5 * corners).view(-1, 3)).view(-1, 4)
        slopes = (values @ corners).nan_to_num() - 1e-9 * directions  # with no gradient, face the ray
        return torch.nn.functional.normalize(slopes, dim=1)

    def trace(self, rays: Rays) -> Pixels:
        endless = rays.origin.new_tensor([0, ENDLESS]).expand(len(rays.origin), 2)
        distance = self._walk(rays.origin, rays.direction, endless if rays.span is None else rays.span, shadows=False)
        hit = distance.isfinite().nonzero()[:, 0]
        directions, colour = rays.direction[hit], torch.zeros_like(rays.origin)
        points = rays.origin[hit] + distance[hit, None] * directions
        light = self._light(points, self.normals(points, directions))
        colour[hit] = light[:, None] ** (1 / _GAMMA) * light.new_tensor(CLAY)
        return Pixels(colour, distance.isnan().float(), distance)

    def _light(self, points: Tensor, normals: Tensor) -> Tensor:
        axes = level_axes(self.up)
        sun, up = (points.new_tensor(way) for way in (_SUN @ axes, axes[2]))
        facing = normals @ sun
        lit = (facing > 0).nonzero()[:, 0]
        spans = points.new_tensor([_SHADOW_START, ENDLESS]).expand(len(lit), 2)
        shown = self._walk(points[lit] + _SHADOW_START * normals[lit], sun.expand(len(lit), 3), spans, shadows=True)
        light = _LEAST_LIGHT + _SKYLIGHT * (0.5 + 0.5 * (normals @ up)) + _BACKLIGHT * (-facing).clamp(min=0)
        return light.index_add_(0, lit, _SUNLIGHT * facing[lit] * shown * shown * (3 - 2 * shown))

    @torch.inference_mode(False)  # its buffers outlive the caller's mode
    def _walk(self, origins: Tensor, directions: Tensor, spans: Tensor, *, shadows: bool) -> Tensor:
        with self._turn:
            if self._tracer is None or self._tracer.guide is not self.guide:
                self._tracer = SphereTracer(self.regressor, self.guide)
            return self._tracer.trace(origins, directions, spans, shadows=shadows)

    def __getstate__(self) -> Mapping[str, Any]:
        return vars(self) | {"_tracer": None, "_turn": None}  # graphs hold addresses

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, _turn=threading.Lock())
