"""Samples to pixels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, zeros_like
from rayloom.nn.marching import RaySamples
from rayloom.scene.protocols import Shading
from rayloom.volume.compositing import Blend, absorb, absorb_backward


class Composited(NamedTuple):
    """Sums over each ray's samples, with the weights w_i = T_i (1 - exp(-density_i step_i)).

    Attributes:
        colour: (rays, channels) Σ w_i colour_i. Add (1 - opacity) times a background.
        opacity: (rays,) Σ w_i.
        distance: (rays,) Σ w_i distance_i. Divide by the opacity for the mean distance.
    """

    colour: Tensor
    opacity: Tensor
    distance: Tensor


@kernel
def blend_rays(ray: int, offsets: Buffer, step: Buffer, shading: Shading, result: Blend) -> None:
    blend = Blend(zeros_like(result.colour[ray]), 1.0)
    for sample in range(offsets[ray], offsets[ray + 1]):
        blend = absorb(blend, shading.density[sample], step[sample], shading.colour[sample])
    result.colour[ray], result.transmittance[ray] = blend


@kernel
def blend_rays_backward(
    ray: int, offsets: Buffer, step: Buffer, shading: Shading, result: Blend, d_result: Blend, d_shading: Shading
) -> None:
    final = Blend(result.colour[ray], result.transmittance[ray])
    d_final = Blend(d_result.colour[ray], d_result.transmittance[ray])
    before = Blend(zeros_like(final.colour), 1.0)
    for sample in range(offsets[ray], offsets[ray + 1]):
        length, colour = step[sample], shading.colour[sample]
        after = absorb(before, shading.density[sample], length, colour)
        d_shading.density[sample], d_shading.colour[sample] = absorb_backward(
            before, after, final, d_final, length, colour
        )
        before = after


class _Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, offsets: Tensor, step: Tensor, density: Tensor, colour: Tensor) -> tuple[Tensor, Tensor]:
        rays = len(offsets) - 1
        result = colour.new_empty(rays, colour.shape[1]), colour.new_empty(rays)
        blend_rays(rays, offsets, step, Shading(density, colour), Blend._make(result))
        ctx.save_for_backward(offsets, step, density, colour, *result)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_result: Tensor) -> tuple[Tensor | None, ...]:
        offsets, step, density, colour, *result = ctx.saved_tensors
        d_shading = Shading(torch.empty_like(density), torch.empty_like(colour))
        d_blend = Blend._make(each.contiguous() for each in d_result)
        blend_rays_backward(
            len(offsets) - 1, offsets, step, Shading(density, colour), Blend(*result), d_blend, d_shading
        )
        return None, None, *d_shading


def composite(density: Tensor, colour: Tensor, samples: RaySamples) -> Composited:
    """Volume rendering of `density` (samples,) and `colour` (samples, channels), with gradients for both.

    One sample of density 2 and step 0.5 has the opacity 1 - exp(-1) = 0.632.
    """
    total, counts = len(samples.step), samples.count
    if density.shape not in ((total,), (total, 1)) or colour.dim() != 2 or len(colour) != total:
        shapes = f"{tuple(density.shape)} and {tuple(colour.shape)}"
        raise ValueError(f"density and colour must have the shapes ({total},) and ({total}, channels), not {shapes}")
    if counts.sum() != total or (counts < 0).any():
        raise ValueError(f"the rays' counts must add up to the {total} samples")
    offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).long()
    channels = torch.cat([colour.float(), samples.distance[:, None].float()], 1)
    step, density = (each.reshape(total).float().contiguous() for each in (samples.step, density))
    blended, transmittance = _Blend.apply(offsets, step, density, channels)
    return Composited(blended[:, :-1], 1 - transmittance, blended[:, -1])
