"""Finding the faint skin of a glossy solid.

A field imitates a reflection with a half-transparent skin, and the mirror image inside the solid. A ray's distance,
where half of its light is stopped, then lies in a cavern that the solid does not have.
"""

import torch
from torch import Tensor

from rayloom.geometry.rays import Rays
from rayloom.scene.scene import Scene

_OPACITY = 0.15  # that makes a skin
_DEEPEST = 0.2  # how far before the distance a skin is looked for, in normalised space
_THICKNESS = 0.008  # of an ordinary surface in the inner box, whose distance is left as it is
_HALVINGS = 5


def at_skins(scene: Scene, rays: Rays, distance: Tensor) -> Tensor:
    """The rays' distances, brought forward to just within any skin that lies before them."""

    def stopped(chosen: Tensor, end: Tensor) -> Tensor:
        span = torch.stack([distance[chosen] - _DEEPEST, end], 1).clamp(min=0)
        some = Rays._make([*(column.index_select(0, chosen) for column in rays[:-1]), span])
        return scene.trace(some).transmittance < 1 - _OPACITY

    # Beyond the inner box, surfaces grow thicker as the samples' steps do.
    thickness = _THICKNESS * (rays.origin + distance[:, None] * rays.direction).abs().amax(1).clamp(min=1)
    chosen = (thickness < _DEEPEST).nonzero()[:, 0]  # which leaves out the NaN of a ray that hit nothing
    chosen = chosen[stopped(chosen, (distance - thickness)[chosen])]
    step = (_DEEPEST - thickness[chosen]) / 2
    skin = distance[chosen] - _DEEPEST + step
    for _ in range(_HALVINGS):
        step /= 2
        skin += torch.where(stopped(chosen, skin), -step, step)
    return distance.index_put((chosen,), skin + thickness[chosen])
