"""NeRF's field: a network over a position and its sines."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.kernels import kernel
from rayloom.compute.language import absolute, function, largest, vector
from rayloom.compute.mlp.tensor_cores import WIDEST_STREAMED
from rayloom.encodings.sines import Waves, expected_sines, sines
from rayloom.fields.networks import Design, Encoded, NetworkField, NetworkSettings, NetworkShader, density_unit
from rayloom.geometry.cones import cone_slice
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space, to_unit_cube
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Samples, Shading
from rayloom.training.bounds import pixels_across
from rayloom.training.stages import Job
from rayloom.volume.compositing import SKY_STEP

_LONG_EFFORT = 2000  # an hour on an H100


def sine_design(settings: NetworkSettings, *, harmonic: bool = False) -> Design:
    """A constant goes with the position, and serves as a bias."""
    return Design(settings, plain=4, encoded=3, harmonic=harmonic)


def stored_weights(tensors: Mapping[str, Tensor], design: Design, name: str = "weights") -> Tensor:
    return expect(tensors, name, design.network().size)


def usable_width(width: float, job: Job) -> int:
    """Near `width`. On a GPU, networks that are too wide to be fused pay only in long runs."""
    if not devices.is_gpu(job.photos.device):
        return 16 * round(width / 16)
    return 2 ** round(math.log2(width if job.effort > _LONG_EFFORT else min(width, WIDEST_STREAMED)))


def network_for(job: Job, width_share: float = 1) -> dict[str, Any]:
    """Settings for a network that the budget can train, with frequencies up to what the photographs resolve."""
    effort = job.effort
    width = usable_width(min(max(112 * effort**0.2 * width_share, 32), 256 * width_share), job)
    layers = min(max(round(4.4 + math.log(effort, 4)), 3), 8)
    detail = pixels_across(job.space, job.photos.cameras) * (1 if job.space.bounded else 2)
    return {
        "width": width,
        "layers": layers,
        "skip": layers // 2 + 1 if layers > 5 else 0,
        "colour_width": width // 2,
        "frequencies": min(max(round(math.log2(detail) + 0.5), 6), 12),
        "rate": min(0.5 / width, 0.01) * (4 / max(layers, 4)),
    }


@function
def _shrinkage(norm: float, bounded: bool) -> float:
    """Of lengths across the radius, from normalised space to the encoding's."""
    return 1.0 if bounded else 0.5 * (2.0 - 1.0 / max(norm, 1.0)) / max(norm, 1.0)


@kernel
def encode_points(sample: int, waves: Waves, bounded: bool, nested: bool, samples: Samples, encoded: Encoded) -> None:
    point = 2.0 * to_unit_cube(samples.position[sample], bounded) - 1.0
    encoded.plain[sample], encoded.sines[sample] = vector(point, 1.0), sines(waves, point)
    encoded.unit[sample] = density_unit(samples.position[sample], nested)


@kernel
def encode_cones(
    sample: int, waves: Waves, bounded: bool, nested: bool, blur: float, rays: Rays, samples: Samples, encoded: Encoded
) -> None:
    ray, position, step = samples.ray[sample], samples.position[sample], samples.step[sample]
    variance = blur * blur * _shrinkage(0.0, bounded) * _shrinkage(0.0, bounded) * vector(1.0, 1.0, 1.0)
    if rays.footprint[ray] > 0.0 and step < SKY_STEP:
        shift, variance = cone_slice(rays.direction[ray], rays.footprint[ray], samples.distance[sample], step)
        position += shift * rays.direction[ray]
        shrinkage = _shrinkage(largest(absolute(position)), bounded)
        variance *= shrinkage * shrinkage
    point = 2.0 * to_unit_cube(position, bounded) - 1.0
    encoded.plain[sample], encoded.sines[sample] = vector(point, 1.0), expected_sines(waves, point, variance)
    encoded.unit[sample] = density_unit(position, nested)


class SineField(NetworkField):
    """With a `blur`, its encoding is integrated over each sample's slice of its pixel's cone. A point that lies on no
    cone gets a Gaussian of that deviation."""

    def __init__(
        self, design: Design, space: Space, weights: Tensor, device: torch.device, blur: float | None = None
    ) -> None:
        super().__init__(design, space, weights, device)
        self.blur = blur

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "SineShader":
        return SineShader(self, rays, samples, shading)


class SineShader(NetworkShader):
    field: SineField

    def encode(self, over: int | Tensor) -> None:
        field = self.field
        shared = field.waves, field.space.bounded, field.space.boxes > 1
        if field.blur is None:
            encode_points(over, *shared, self.samples, self.encoded)
        else:
            encode_cones(over, *shared, field.blur, self.rays, self.samples, self.encoded)
