"""Volumetric primitives in plain PyTorch, one box after another: what their marcher is held and timed against."""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

_FARTHEST = 6.0


def random_boxes(count: int, side: int, size: float, density: float, seed: int, device: object) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    centres, sizes = torch.rand(2, count, 3, generator=generator)
    axes = torch.linalg.qr(torch.randn(count, 3, 3, generator=generator)).Q
    voxels = torch.randn(count, side, side, side, 4, generator=generator) + torch.tensor([0, 0, 0, math.log(density)])
    return [each.to(device) for each in (1.4 * centres - 0.7, axes, size * (0.5 + sizes), voxels)]


def march_by_loop(
    origins: Tensor, directions: Tensor, *boxes: Tensor, step: float, jitter: float = 0.5
) -> tuple[Tensor, Tensor]:
    """Colours and opacities, for the arguments of `nn.march_primitives`."""
    distances = (torch.arange(math.ceil(_FARTHEST / step), device=origins.device) + jitter) * step
    points = (origins[:, None] + distances[:, None] * directions[:, None]).view(-1, 3)
    added = points.new_zeros(len(points), 4)
    for centre, axes, size, voxels in zip(*boxes, strict=True):
        local = (points - centre) @ axes.T / size
        (inside,) = (local.abs().amax(1) < 1).nonzero(as_tuple=True)
        local = local[inside]
        values = grid_sample(voxels.movedim(3, 0)[None], local.view(1, 1, 1, -1, 3), align_corners=True)[0, :, 0, 0].T
        opacity = values[:, 3:].exp() * (-8 * local.pow(8).sum(1, keepdim=True)).exp() * step
        added = added.index_add(0, inside, torch.cat([values[:, :3].sigmoid() * opacity, opacity], 1))
    colours, opacities = added.view(len(origins), -1, 4).split([3, 1], 2)
    reached = opacities.cumsum(1).clamp(max=1)
    gained = reached.diff(dim=1, prepend=torch.zeros_like(reached[:, :1]))
    shares = torch.where(reached < 1, 1, gained / opacities.clamp(min=1e-12))
    return (colours * shares).sum(1), reached[:, -1, 0]
