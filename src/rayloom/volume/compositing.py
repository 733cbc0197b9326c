"""The one compositor: emission and absorption along a ray, and its derivative."""

from typing import Any, NamedTuple

from rayloom.compute.language import Vector, dot, exp, function

SKY_STEP = 1e30  # the sky is a ray's last sample, and long enough to be opaque at any density


class Blend(NamedTuple):
    """What a ray has gathered so far, and the share of light that still passes; or buffers of both."""

    colour: Vector
    transmittance: Any


@function
def absorb(before: Blend, density: float, step: float, colour: Vector) -> Blend:
    """Adds one sample, with the weight w = T (1 - exp(-density step))."""
    transmittance = 0.0 if step >= SKY_STEP else before.transmittance * exp(-density * step)
    return Blend(before.colour + (before.transmittance - transmittance) * colour, transmittance)


@function
def absorb_backward(
    before: Blend, after: Blend, final: Blend, d_final: Blend, step: float, colour: Vector
) -> tuple[float, Vector]:
    """Gradients for a sample's density and colour. More density shows more of its colour, and less of all behind."""
    behind = final.colour - after.colour
    d_depth = dot(d_final.colour, after.transmittance * colour - behind) - d_final.transmittance * final.transmittance
    return 0.0 if step >= SKY_STEP else d_depth * step, (before.transmittance - after.transmittance) * d_final.colour
