"""Normals from a picture's depth, for scenes that have no density to take a gradient of."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def _tangents(points: Tensor, axis: int) -> Tensor:
    """Towards the nearer of the two neighbours, so that an edge in depth tilts neither of its sides."""
    steps, beyond = points.diff(dim=axis), torch.full_like(points.narrow(axis, 0, 1), torch.nan)
    before, after = torch.cat([beyond, steps], axis), torch.cat([steps, beyond], axis)
    back, forth = (each.norm(dim=-1, keepdim=True).nan_to_num(torch.inf) for each in (before, after))
    return torch.where(back < forth, before, after)


def normals_of_picture(points: Tensor, directions: Tensor) -> Tensor:
    """Both are (height, width, 3), and `points` are NaN where nothing is hit. A lone point faces its ray."""
    normals = normalize(torch.linalg.cross(_tangents(points, 0), _tangents(points, 1)), dim=-1, eps=1e-30)
    facing = (normals * directions).sum(-1, keepdim=True)
    return torch.where(facing.abs() > 0, -facing.sign() * normals, -directions)
