"""From the gradient of traced pixels to that of the samples which matter."""

from typing import NamedTuple

import torch

from rayloom.compute.counters import new_span
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, absolute, arange, reserve, total, uniform
from rayloom.scene.protocols import Shading
from rayloom.volume.compositing import SKY_STEP, Blend, absorb, absorb_backward
from rayloom.volume.marching import cell_at
from rayloom.volume.regularisers import depth_slope, distortion_slope, gather_moments
from rayloom.volume.tracer import DROPPED, Batch

_SIGMOID_SLOPE = 0.25


class Shaping(NamedTuple):
    """How the gradient departs from that of the pixels alone."""

    worth: Buffer  # (1,) a sample whose gradient is smaller is kept only with a chance in proportion
    faint: float  # the density below which a place is empty enough
    noticeable: float  # a sample with more weight than this marks its cell in `hits`
    hits: Buffer
    near: Buffer  # (1,) gradients fade towards the camera from this distance on
    least_slope: float = 0.0  # of the density by its parameter; under an exponential, that slope is the density
    opacity: float = 0.0  # the weight of half the square of the light that reaches the sky


class SampleGradients(NamedTuple):
    """Row i of `shading` is the gradient of sample `sample[i]`, for the rows in `span`."""

    span: Buffer
    sample: Buffer
    shading: Shading

    @classmethod
    def zeros(cls, count: int, channels: int, device: torch.device) -> "SampleGradients":
        sample = torch.zeros(count, dtype=torch.int32, device=device)
        return cls(new_span(device), sample, Shading.zeros(count, channels, device))


@kernel
def backward_through_pieces(
    piece: int,
    batch: Batch,
    d_pixels: Blend,
    regularisers: Buffer,
    seed: Buffer,
    shaping: Shaping,
    gradients: SampleGradients,
) -> None:
    """Most samples carry little of the gradient. Russian roulette drops many of those and raises the others by as
    much, which leaves the expected gradient as it is and spares the field most of its backward pass.

    `regularisers` has each ray's weights of the distortion loss and the depth loss, and its measured distance.
    """
    place, samples = batch.pieces.place[piece], batch.samples
    ray = place.x
    final = Blend(batch.pixels.colour[ray], batch.pixels.transmittance[ray])
    if final.transmittance == DROPPED:
        return
    d_final = Blend(d_pixels.colour[ray], d_pixels.transmittance[ray])
    before = Blend(batch.pieces.before.colour[piece], batch.pieces.before.transmittance[piece])
    moments, credit = batch.pieces.moments[piece], uniform(~seed[0], piece, arange(1)).x
    d_distortion, d_depth, measured = regularisers[ray, 0], regularisers[ray, 1], regularisers[ray, 2]
    near, passing = shaping.near[0], batch.sky_light[ray]
    for sample in range(place.y, place.z):
        density, colour, step = batch.shading.density[sample], batch.shading.colour[sample], samples.step[sample]
        after = absorb(before, density, step, colour)
        d_density, d_colour = absorb_backward(before, after, final, d_final, step, colour)
        if step < SKY_STEP:
            distance = samples.distance[sample]
            moments = gather_moments(moments, before, after, distance, step)
            spread = d_distortion * distortion_slope(moments, batch.moments[ray], before, after, distance, step)
            if distance < near:
                # A camera samples the space before its lens far more densely than others do, and would fill it with
                # floaters that only suit itself (Philip and Deschaintre 2023). The distortion loss may still clear
                # that space at full strength, but not close it.
                damping = distance * distance / (near * near)
                d_density, d_colour, spread = d_density * damping, d_colour * damping, max(spread, spread * damping)
            d_density += spread - shaping.opacity * passing * passing * step
            d_density += d_depth * depth_slope(before, after, density, distance, step, measured)
            if before.transmittance - after.transmittance > shaping.noticeable:
                position = samples.position[sample]
                shaping.hits[cell_at(batch.grid, position.x, position.y, position.z)[0]] = 1
        if density < shaping.faint:
            # Under an exponential, a faint density has almost no slope. Pushed further down, or left without a
            # pull, thin parts could never grow back.
            d_density = min(d_density, 0.0) * (shaping.faint / max(density, 1e-20))
        size = absolute(d_density) * max(density, shaping.least_slope) + _SIGMOID_SLOPE * total(absolute(d_colour))
        chance = min(size / shaping.worth[0], 1.0)
        credit += chance
        if credit >= 1.0:
            credit -= 1.0
            row = reserve(gradients.span, 1)
            gradients.sample[row] = sample
            gradients.shading.density[row], gradients.shading.colour[row] = d_density / chance, d_colour / chance
        if after.transmittance < batch.cutoff:
            return
        before = after
