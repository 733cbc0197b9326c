"""Losses on where a ray's weights lie.

mip-NeRF 360's distortion loss (eq. 15) draws them together, and so clears fog:
L = Σ w_i w_j |s_i - s_j| + Σ w_i² δ_i / 3, where s = t / (t + 2) runs from 0 at the camera to 1 at the sky.

`moments` are the running sums (Σ w_i s_i, L, Σ w_i), from which each sample's gradient follows without another walk.

Where a distance t* was measured, the depth loss lowers the density before it and raises it just behind:
D = Σ T_i v_i c_i, with the transmittance T_i held fixed. The vote v_i runs from 1 before t* to -1 behind it. Behind,
c_i is the sample's opacity. Before, it is log(1 + density_i step_i), which still has a slope where that is opaque: a
loss on the weights could not move a surface that formed too near, since nothing behind it is sampled.
"""

import numpy as np
from torch import Tensor

from rayloom.compute.language import Vector, clamp, function, vector
from rayloom.volume.compositing import SKY_STEP, Blend

MOMENTS = 3
_NOISE, _THICKNESS = 0.01, 0.1  # of a measurement and of what lies behind it, as shares of its distance
_HALFWAY = 2.0  # the width of the inner box


@function
def normalised_interval(distance: float, step: float) -> tuple[float, float]:
    """A sample's s and δ."""
    inverse = 1.0 / (distance + _HALFWAY)
    return distance * inverse, 0.0 if step >= SKY_STEP else step * _HALFWAY * inverse * inverse


@function
def mean_distance(moments: Vector) -> float:
    """The t of the mean s."""
    return _HALFWAY * (moments.x + 1e-6) / max(moments.z - moments.x, 1e-6)


def typical_distance(moments: Tensor) -> float:
    """Of a batch of rays; on the near side of the median, since many may show the sky."""
    places, _, weights = moments.cpu().numpy().T
    solid = weights > 0.5
    place = min(float(np.percentile(places[solid] / weights[solid], 35)), 0.8) if solid.any() else 0.5
    return _HALFWAY * place / (1 - place)


@function
def gather_moments(moments: Vector, before: Blend, after: Blend, distance: float, step: float) -> Vector:
    (place, length), weight = normalised_interval(distance, step), before.transmittance - after.transmittance
    spread = 2.0 * (place * moments.z - moments.x) + weight * length / 3.0
    return moments + weight * vector(place, spread, 1.0)


@function
def depth_slope(before: Blend, after: Blend, density: float, distance: float, step: float, measured: float) -> float:
    """dD / d density. A measured distance of zero stands for none."""
    if distance >= measured * (1.0 + _THICKNESS):
        return 0.0
    vote = clamp((measured - distance) / (_NOISE * measured), -1.0, 1.0)
    return vote * step * (before.transmittance / (1.0 + density * step) if vote > 0.0 else after.transmittance)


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
