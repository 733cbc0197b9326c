"""mip-NeRF 360's distortion loss (eq. 15), which draws a ray's weights together and so clears fog.

L = Σ w_i w_j |s_i - s_j| + Σ w_i² δ_i / 3, where s = t / (t + 2) runs from 0 at the camera to 1 at the sky. `moments`
are the running sums (Σ w_i s_i, L, Σ w_i), from which each sample's gradient follows without another walk.
"""

from rayloom.compute.language import Vector, function, vector
from rayloom.volume.compositing import SKY_STEP, Blend

MOMENTS = 3
_HALFWAY = 2.0  # the width of the inner box


@function
def normalised_interval(distance: float, step: float) -> tuple[float, float]:
    """A sample's s and δ."""
    inverse = 1.0 / (distance + _HALFWAY)
    return distance * inverse, 0.0 if step >= SKY_STEP else step * _HALFWAY * inverse * inverse


@function
def gather_moments(moments: Vector, before: Blend, after: Blend, distance: float, step: float) -> Vector:
    (place, length), weight = normalised_interval(distance, step), before.transmittance - after.transmittance
    return moments + weight * vector(place, 2.0 * (place * moments.z - moments.x) + weight * length / 3.0, 1.0)


@function
def distortion_slope(
    moments: Vector, final: Vector, before: Blend, after: Blend, distance: float, step: float
) -> float:
    """dL / d density of a sample that `moments` already includes."""
    (place, length), weight = normalised_interval(distance, step), before.transmittance - after.transmittance
    behind = final - moments
    d_weight = 2.0 * (place * (moments.z - behind.z) - moments.x + behind.x + weight * length / 3.0)
    weighted_behind = 2.0 * (behind.y - moments.z * behind.x + moments.x * behind.z)  # Σ w_j dL/dw_j
    return step * (after.transmittance * d_weight - weighted_behind)
