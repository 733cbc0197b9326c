"""Rays from between the training cameras, which only a teacher can colour."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Vector, dot, function, normalised, sqrt, total
from rayloom.geometry.level import distances
from rayloom.geometry.rays import Rays
from rayloom.scene.protocols import Pixels
from rayloom.training.batches import LOSS_SCALE, Targets
from rayloom.volume.compositing import Blend

NEIGHBOURS = 4


@function
def shift_ray(rays: Rays, ray: int, shift: Vector) -> None:
    """It turns with the move, so that it still shows about the same part of the inner box."""
    origin = rays.origin[ray]
    direction = normalised(max(sqrt(dot(origin, origin)), 1.0) * rays.direction[ray] - shift)
    rays.origin[ray], rays.direction[ray] = origin + shift, direction


@kernel
def compare_renderings(ray: int, first: int, wanted: Pixels, pixels: Pixels, d_pixels: Blend, targets: Targets) -> None:
    """The squared error, in the mean over backdrops from black to white."""
    light = pixels.transmittance[ray] - wanted.transmittance[first + ray]
    error = pixels.colour[ray] - wanted.colour[first + ray] + 0.5 * light
    d_pixels.colour[ray] = LOSS_SCALE * error
    d_pixels.transmittance[ray] = LOSS_SCALE * (0.5 * total(error) + 0.25 * light)
    targets.error[ray] = dot(error, error) / 3.0
    targets.tally[ray, 1] = targets.tally[ray, 0] * targets.error[ray]


def nearest_cameras(positions: Sequence[np.ndarray]) -> Tensor:
    """(cameras, NEIGHBOURS). With too few cameras, some are their own neighbours."""
    places = np.array(positions)
    orders = (distances(part, places).argsort(1) for part in np.array_split(places, len(places) // 256 + 1))
    return torch.from_numpy(np.concatenate([o.take(range(1, NEIGHBOURS + 1), 1, mode="wrap") for o in orders])).int()
