"""Volumetric primitives, with gradients for their poses and their voxels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rayloom.compute import graphs
from rayloom.geometry.rays import Rays
from rayloom.nn.compositing import Composited
from rayloom.nn.inputs import rows_of
from rayloom.scene.protocols import Pixels
from rayloom.volume.box_cells import BoxCells, frames_of
from rayloom.volume.compositing import Blend
from rayloom.volume.primitives import Ends, Mixture, march_mixture, march_mixture_backward


class _March(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frames: Tensor, voxels: Tensor, side: int, rays: Rays, step: float, jitter: float) -> Any:
        count, cells = len(rays.origin), BoxCells.of(frames)
        pixels = Pixels.empty(count, 3, frames.device)
        ends = Ends(cells.ends.new_empty(count), frames.new_empty(count, 4))
        march_mixture(count, Mixture(frames, voxels, side), cells, rays, step, jitter, pixels, ends)
        ctx.save_for_backward(frames, voxels)
        ctx.mark_non_differentiable(pixels.distance)
        ctx.side, ctx.march = side, (cells, rays, step, jitter, ends)
        return tuple(pixels)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_colour: Tensor, d_transmittance: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        frames, voxels = ctx.saved_tensors
        mixture, d_pixels = (
            Mixture(frames, voxels, ctx.side),
            Blend(d_colour.contiguous(), d_transmittance.contiguous()),
        )
        d_mixture = Mixture(torch.zeros_like(mixture.frames), torch.zeros_like(mixture.voxels), ctx.side)
        graphs.each(
            [d_mixture], lambda sums: march_mixture_backward(len(d_colour), mixture, *ctx.march, d_pixels, sums)
        )
        return d_mixture.frames, d_mixture.voxels, None, None, None, None


def march_primitives(
    origins: Tensor,
    directions: Tensor,
    centres: Tensor,
    axes: Tensor,
    sizes: Tensor,
    voxels: Tensor,
    *,
    step: float,
    jitter: float = 0.5,
) -> Composited:
    """Rays through oriented boxes of voxels within [-4, 4]³, whose opacity adds up and stops at 1.

    Its `distance` is where the opacity passes a half, or NaN, and has no gradient.

    Args:
        origins, directions: (rays, 3), the latter of unit length.
        centres, axes, sizes: (boxes, 3); (boxes, 3, 3), a rotation's rows; (boxes, 3), half the length along each.
        voxels: (boxes, z, y, x, 4) with equal sides: the logits of the colour, and the log of the density. That fades
            by exp(-8 (x⁸ + y⁸ + z⁸)) towards the box's faces at ±1.
        jitter: from 0 to 1. Samples lie at (k + jitter) · step.
    """
    boxes, side = len(centres), voxels.shape[1] if voxels.dim() == 5 else 0
    shapes = [tuple(each.shape) for each in (centres, axes, sizes, voxels)]
    if shapes != [(boxes, 3), (boxes, 3, 3), (boxes, 3), (boxes, side, side, side, 4)] or side < 2 or not boxes:
        raise ValueError(f"centres, axes, sizes and voxels of a side of 2 or more cannot have the shapes {shapes}")
    if origins.shape != directions.shape or not step > 0 or voxels.numel() >= 2**33:
        raise ValueError("origins and directions need one shape, the step must be positive, and voxels fewer than 2³¹")
    rays = Rays(rows_of("origins", origins.detach(), 3), rows_of("directions", directions.detach(), 3))
    frames, rows = rows_of("frames", frames_of(centres, axes, sizes), 12), rows_of("voxels", voxels, 4)
    colour, transmittance, distance = _March.apply(frames, rows, side, rays, float(step), float(jitter))
    return Composited(colour, 1 - transmittance, distance)
