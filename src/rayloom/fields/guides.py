"""Where primitives start: a surface is cut into patches, and each patch is followed by one triangle of a guide mesh."""

from typing import NamedTuple

import torch
from torch import Tensor

_SURVEYED_MOMENTS = 8
_TIMID = 0.02  # a patch that is thinner than about a seventh of its length says nothing of how it turns across itself
_OVERLAP, _LEAST_THICKNESS = 1.35, 0.75


class Guides(NamedTuple):
    """Attributes:
    triangles: (moments, boxes, 3, 3) a patch's middle, and two more corners that span it.
    sizes: (boxes, 3) half of the box that holds the patch, along the triangle's first side, across it and normal to it.
    """

    triangles: Tensor
    sizes: Tensor


def _patches(places: Tensor, count: int) -> Tensor:
    """Each row's patch. Every next seed is the row that is farthest from all before it."""
    squares, nearest = places.square().sum(1), torch.full_like(places[:, 0], torch.inf)
    patches, seed = torch.zeros_like(nearest, dtype=torch.int64), places[0]
    for patch in range(count):
        distances = torch.addmv(squares + seed.square().sum(), places, seed, alpha=-2)
        patches.masked_fill_(distances < nearest, patch)
        seed = places[torch.minimum(nearest, distances, out=nearest).argmax()]
    return patches.unique(return_inverse=True)[1]


def guides_for(tracks: Tensor, count: int) -> Guides:
    """At most `count`, for points (moments, points, 3). Parts that move apart never share a patch."""
    surveyed = tracks[:: -(-len(tracks) // _SURVEYED_MOMENTS)]
    patches = _patches(surveyed.transpose(0, 1).flatten(1), count)
    members = patches.bincount()

    def means(values: Tensor) -> Tensor:
        sums = values.new_zeros(len(members), *values.shape[1:]).index_add_(0, patches, values)
        return sums / members.view(-1, *[1] * (values.dim() - 1))

    offsets = tracks[0] - means(tracks[0])[patches]
    variances, axes = torch.linalg.eigh(means(offsets[:, :, None] * offsets[:, None]))
    variances, axes = variances.flip(1).clamp(min=0), axes.flip(2).mT
    local = (axes[patches] * offsets[:, None]).sum(2)
    extents = torch.zeros_like(variances).scatter_reduce(0, patches[:, None].expand(-1, 3), local.abs(), "amax")
    usual = extents[:, 0].quantile(0.75).clamp(min=0.01)
    shares = local[:, :2] / (variances[:, :2] + _TIMID * usual**2)[patches]  # a least-squares fit of an affine map
    triangles = []
    for points in tracks:
        middles = means(points)
        moved = points - middles[patches] - offsets
        sides = usual * (axes[:, :2] + means(shares[:, :, None] * moved[:, None]))
        triangles.append(torch.cat([middles[:, None], middles[:, None] + sides], 1))
    least = usual * extents.new_tensor([1, 1, _LEAST_THICKNESS])
    return Guides(torch.stack(triangles), _OVERLAP * extents.maximum(least))
