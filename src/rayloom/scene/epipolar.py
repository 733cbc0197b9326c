"""What any scene's colours say as the eye moves sideways: epipolar images, and depth from their slopes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rayloom.geometry.rays import Rays

Colours = Callable[[Rays], Tensor]

_NEARBY = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))  # in pixels
_LEAST_CONTRAST = 0.03  # across two pixels
_LEAST_FIT, _MOST_DISAGREEMENT = 0.8, 0.1
_RAYS_AT_ONCE = 2**14


def _sideways(directions: Tensor) -> Tensor:
    """(2, rays, 3) unit vectors that are square to each direction and to each other."""
    helper = torch.nn.functional.one_hot(directions.abs().argmin(1), 3).to(directions.dtype)
    first = normalize(torch.linalg.cross(directions, helper))
    return torch.stack([first, torch.linalg.cross(directions, first)])


def _slopes(colours: Colours, origins: Tensor, directions: Tensor, angles: Tensor, reach: Tensor) -> tuple[Tensor, ...]:
    """(nearby, rays, 2 · channels) the change in colour as the eye shifts by `reach` times `angles`, and as the ray
    turns by those angles."""
    aside = _sideways(directions) * angles
    nearby = directions + torch.tensordot(directions.new_tensor(_NEARBY), aside, 1)
    moves = torch.stack([aside, -aside])[:, :, None].expand(2, 2, *nearby.shape)
    changes = []
    for shift, turn in ((reach, 0.0), (0.0, 1.0)):
        rays = Rays((origins + shift * moves).reshape(-1, 3), normalize(nearby + turn * moves, dim=-1).view(-1, 3))
        forth, back = colours(rays).view(*moves.shape[:-1], -1)
        changes.append(torch.cat((forth - back).unbind(), -1))
    return tuple(changes)


def _distances(colours: Colours, origins: Tensor, directions: Tensor, angles: Tensor) -> Tensor:
    reach = origins.norm(dim=1, keepdim=True).clamp(min=1)  # so that both moves are alike at the scene's middle
    by_shift, by_turn = _slopes(colours, origins, directions, angles, reach)
    shifts, turns, both = by_shift.square().sum(2), by_turn.square().sum(2), (by_shift * by_turn).sum(2)
    ratios = (turns / shifts).sqrt()
    ratio = ratios.median(0).values
    has_texture = turns[0] > _LEAST_CONTRAST**2
    is_diffuse = both.sum(0) > _LEAST_FIT * (shifts.sum(0) * turns.sum(0)).sqrt()
    agreed = (ratios / ratio - 1).abs().amax(0) < _MOST_DISAGREEMENT
    return torch.where(has_texture & is_diffuse & agreed, reach[:, 0] * ratio, torch.nan)


def distances_from_gradients(colours: Colours, rays: Rays) -> Tensor:
    """A diffuse point at the distance z keeps its colour if the eye shifts by e and the ray turns by -e / z. So z is
    the colour's slope in the angle, over its slope in the shift: D ∂t c / (∂s c + ∂t c), in two-plane coordinates.

    It is NaN where there is no texture, where the two slopes are not alike, or where five nearby rays disagree.
    """
    parts = zip(*(column.split(_RAYS_AT_ONCE) for column in (rays.origin, rays.direction, rays.footprint)), strict=True)
    return torch.cat(
        [_distances(colours, origins, directions, widths[:, None]) for origins, directions, widths in parts]
    )
