"""The colour of points on a surface, as the cameras that see them find it."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, absolute, dot, normalised, to_float, vector
from rayloom.exports.mesh import Floats
from rayloom.exports.views import Views, sight
from rayloom.geometry.rays import Rays
from rayloom.scene.metrics import to_bytes
from rayloom.scene.scene import Scene

_POINTS_AT_ONCE = 2**19
_LEAST_WEIGHT = 1e-6  # of a view that cannot see a point, so that even a hidden one takes a colour from nearby


class Testimony(NamedTuple):
    """Of the views that see each point from its front: their number, their mean direction and their mean colour."""

    witnesses: Buffer
    towards: Buffer
    colour: Buffer


@kernel
def ask_views(point: int, views: Views, positions: Buffer, normals: Buffer, reach: float, said: Testimony) -> None:
    position, normal = positions[point], normals[point]
    witnesses, weights, direction, colour = 0.0, 1e-30, normal * _LEAST_WEIGHT, vector(0.0, 0.0, 0.0)
    for view in range(views.length):
        pixel, gap, _, towards = sight(views, view, position)
        if pixel < 0:
            continue
        facing, miss = max(dot(normal, towards), 0.0), absolute(gap) / reach
        weight = _LEAST_WEIGHT / (1.0 + miss * miss)
        if facing > 0.0 and miss < 1.0:
            witnesses, weight = witnesses + 1.0, weight + facing * facing * (1.0 - miss)
            direction += weight * towards
        weights, colour = weights + weight, colour + weight * to_float(views.colour[pixel])
    said.witnesses[point], said.towards[point] = witnesses, normalised(direction)
    said.colour[point] = colour / (255.0 * weights)


class Painter(NamedTuple):
    """Looks for the scene's surface within `reach` of each point. `cell` is the width of the detail that is wanted."""

    scene: Scene
    views: Views
    cell: float
    reach: float

    def witnesses(self, positions: Floats, normals: Floats) -> Floats:
        """(points,) how many views see each from its front."""
        return self._ask(self._tensor(positions), self._tensor(normals)).witnesses.cpu().numpy()

    def colours(self, positions: Floats, normals: Floats) -> NDArray[np.uint8]:
        """(points, 3) sRGB."""
        parts = (slice(first, first + _POINTS_AT_ONCE) for first in range(0, len(positions), _POINTS_AT_ONCE))
        found = (self._colours(self._tensor(positions[part]), self._tensor(normals[part])) for part in parts)
        return np.concatenate([to_bytes(colours).cpu().numpy() for colours in found])

    def _colours(self, positions: torch.Tensor, normals: torch.Tensor) -> torch.Tensor:
        """A short ray through each point is sharper than the views are. It comes from amid the cameras, since a field's
        colours are arbitrary from elsewhere. The views supply what it misses, as beside a wire."""
        said, count = self._ask(positions, normals), len(positions)
        span = positions.new_tensor([1 - self.reach, 1 + self.reach]).repeat(count, 1)
        footprint, condition = positions.new_full((count,), self.cell), positions.new_zeros(count)
        pixels = self.scene.trace(Rays(positions + said.towards, -said.towards, footprint, condition, span))
        return pixels.colour + pixels.transmittance[:, None] * said.colour

    def _ask(self, positions: torch.Tensor, normals: torch.Tensor) -> Testimony:
        said = Testimony(positions.new_empty(len(positions)), torch.empty_like(positions), torch.empty_like(positions))
        ask_views(len(positions), self.views, positions, normals, self.reach, said)
        return said

    def _tensor(self, values: Floats) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(values, np.float32)).to(self.scene.device)
