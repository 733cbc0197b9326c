"""NeX's multiplane image: a texel's colour is k0 + Σ k_n H_n(direction).

A network of the texel and its group of planes gives the k_n, and an opacity for each plane of the group. A second one
gives the basis H. The base colour k0 is an explicit picture for each group, which keeps the fine texture.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayloom.compute import devices, graphs
from rayloom.compute.kernels import kernel
from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    clamp,
    dot,
    exp,
    function,
    log,
    to_float,
    to_int,
    total,
    vector,
    xyz,
)
from rayloom.encodings.sines import Waves, sines
from rayloom.encodings.textures import Square, add_bilinear, bilinear, square_at
from rayloom.fields.factored import Factors
from rayloom.fields.networks import Design, Encoded, NetworkMedium, NetworkShader
from rayloom.geometry.frustum import Frustum, in_axes
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Samples, Shading
from rayloom.training.optimiser import Parameter
from rayloom.volume.tracer_gradient import SampleGradients

_CLEAR_ODDS = math.exp(-5)  # an opacity is sigmoid(raw - 5)
_OPAQUE = 30.0  # an optical depth


class _Stack(NamedTuple):
    frustum: Frustum
    base: Buffer  # (groups · height · width, 4) the logits of k0, and a spare
    width: int
    height: int
    group: int  # planes in each
    smoothing: float


class _Texels(NamedTuple):
    """For each sample."""

    place: Buffer
    plane: Buffer
    odds: Buffer  # of each plane in its group
    factors: Factors  # as sigmoids
    base: Buffer


@function
def _tanh(sigmoid: Vector) -> Vector:
    """Of half the sigmoid's argument."""
    return 2.0 * sigmoid - 1.0


@function
def _put_texel(waves: Waves, stack: _Stack, place: Vector, plane: int, encoded: Encoded, row: int) -> None:
    depth = to_float(plane // stack.group * stack.group) / to_float(stack.frustum.planes)
    point = 2.0 * vector(clamp(place, 0.0, 1.0), depth) - 1.0
    encoded.plain[row], encoded.sines[row], encoded.unit[row] = vector(point, 1.0), sines(waves, point), _CLEAR_ODDS


@kernel
def encode_texels(
    sample: int, waves: Waves, stack: _Stack, samples: Samples, texels: _Texels, encoded: Encoded
) -> None:
    frustum = stack.frustum
    seen = in_axes(frustum, samples.position[sample] - frustum.origin)
    place = (vector(seen.x, seen.y) / seen.z - frustum.low) / frustum.extent
    plane = to_int(clamp((frustum.nearest - 1.0 / seen.z) / frustum.spacing + 0.5, 0.0, to_float(frustum.planes - 1)))
    texels.place[sample], texels.plane[sample] = place, plane
    _put_texel(waves, stack, place, plane, encoded, sample)


@function
def _base_square(stack: _Stack, texels: _Texels, sample: int) -> tuple[int, Square]:
    start = texels.plane[sample] // stack.group * stack.width * stack.height
    return start, square_at(texels.place[sample], stack.width, stack.height)


@function
def _is_backing(stack: _Stack, plane: int) -> bool:
    return stack.frustum.backed and plane == stack.frustum.planes - 1


@kernel
def expand_basis(sample: int, stack: _Stack, texels: _Texels, steps: Buffer, shading: Shading) -> None:
    """An opacity of odds / (1 + odds) is an optical depth of log(1 + odds)."""
    plane, factors, (start, square) = texels.plane[sample], texels.factors, _base_square(stack, texels, sample)
    depth = _OPAQUE if _is_backing(stack, plane) else log(1.0 + texels.odds[sample, plane % stack.group])
    basis = _tanh(factors[3][sample])
    red, green, blue = _tanh(factors[0][sample]), _tanh(factors[1][sample]), _tanh(factors[2][sample])
    texels.base[sample] = base = 1.0 / (1.0 + exp(-xyz(bilinear(stack.base, start, square))))
    shading.density[sample] = depth / steps[sample]
    shading.colour[sample] = base + vector(dot(red, basis), dot(green, basis), dot(blue, basis))


@kernel
def split_texel_gradient(
    row: int, stack: _Stack, texels: _Texels, steps: Buffer, gradients: SampleGradients, d_odds: Buffer, slopes: Factors
) -> None:
    sample, factors, d_colour = gradients.sample[row], texels.factors, 2.0 * gradients.shading.colour[row]
    plane, basis = texels.plane[sample], _tanh(factors[3][sample])
    d_odds[row] = 0.0
    if not _is_backing(stack, plane):
        passing = 1.0 / (1.0 + texels.odds[sample, plane % stack.group])
        d_odds[row, plane % stack.group] = _CLEAR_ODDS * passing * gradients.shading.density[row] / steps[sample]
    slopes[0][row], slopes[1][row], slopes[2][row] = d_colour.x * basis, d_colour.y * basis, d_colour.z * basis
    red, green, blue = _tanh(factors[0][sample]), _tanh(factors[1][sample]), _tanh(factors[2][sample])
    slopes[3][row] = d_colour.x * red + d_colour.y * green + d_colour.z * blue


@kernel
def add_base_gradient(row: int, stack: _Stack, texels: _Texels, gradients: SampleGradients, d_base: Buffer) -> None:
    """Texels are smoothed in proportion to how hard their samples pull, so that neither outweighs the other."""
    sample = gradients.sample[row]
    base, (start, square) = texels.base[sample], _base_square(stack, texels, sample)
    slope = gradients.shading.colour[row] * base * (1.0 - base)
    add_bilinear(d_base, start, square, vector(slope, 0.0), stack.smoothing * total(absolute(slope)), stack.base)


@kernel
def encode_strip(texel: int, waves: Waves, stack: _Stack, plane: int, first: int, encoded: Encoded) -> None:
    row, column = divmod(first + texel, stack.width)
    place = to_float(vector(column, row)) / to_float(vector(stack.width - 1, stack.height - 1))
    _put_texel(waves, stack, place, plane, encoded, texel)


class PlaneStack(NetworkMedium):
    """`base` is (groups, height, width, 4). Its design has a `basis`, and a density for each plane of a group."""

    def __init__(
        self,
        design: Design,
        space: Space,
        stored_frustum: Tensor,
        weights: Tensor,
        base: Tensor,
        device: torch.device,
    ) -> None:
        super().__init__(design, space, weights, device)
        self.stored_frustum, self.base = stored_frustum, base.to(device, devices.compact_float(device))
        self.groups, height, width, _ = base.shape
        self.frustum = Frustum.of(stored_frustum, self.groups * design.densities, backed=space.sky)
        self.stack = _Stack(self.frustum, self.base.view(-1, 4), width, height, design.densities, 0.0)
        self.base_rate = 1.0

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "_PlaneShader":
        return _PlaneShader(self, rays, samples, shading)

    def textures(self, group: int, texels: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
        """At some of its texels: the opacities (planes, texels), k0 (texels, 3), and the k_n (texels, 3, basis)."""
        count = len(base := self.base[group].view(-1, 4)[texels, :3])
        shader = self.shader(Rays(None, None), Samples.zeros(count, self.device), Shading(None, None))
        odds, factors = shader.texels.odds, shader.texels.factors[:3]
        encode_strip(count, self.waves, self.stack, group * self.stack.group, texels.start or 0, shader.encoded)
        self.network.forward(count, shader.inputs, (odds, *factors, None))
        opacities = 1 - 1 / (1 + _CLEAR_ODDS * odds.T)
        if self.frustum.backed and group == self.groups - 1:
            opacities[-1].fill_(1)
        return opacities, base.float().sigmoid(), 2 * torch.stack(factors, 1) - 1

    def basis(self, directions: Tensor) -> Tensor:
        return 2 * super().basis(directions) - 1

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"frustum": self.stored_frustum, "base": self.base}

    @cached_property
    def _base(self) -> Parameter:
        gradient = torch.zeros_like(self.stack.base, dtype=devices.gradient_float(self.device))
        return Parameter(self.stack.base, gradient, self.base_rate, is_table=True)

    @property
    def parameters(self) -> list[Parameter]:
        return [*super().parameters, self._base]

    def collect(self, parts: Sequence[tuple[Any, SampleGradients]]) -> None:
        def add(parts: Sequence[tuple[Any, SampleGradients]]) -> None:
            for shader, gradients in parts:
                add_base_gradient(gradients.span, self.stack, shader.texels, gradients, self._base.gradient)

        super().collect(parts)
        graphs.each([parts], add)


class _PlaneShader(NetworkShader):
    field: PlaneStack

    def __init__(self, field: PlaneStack, rays: Rays, samples: Samples, shading: Shading) -> None:
        super().__init__(field, rays, samples, shading)
        place, base = (samples.step.new_empty(len(samples.ray), width) for width in (2, 3))
        odds, *factors = self.new_outputs()
        self.texels = _Texels(place, torch.empty_like(samples.ray), odds, tuple(factors), base)

    def encode(self, over: int | Tensor) -> None:
        encode_texels(over, self.field.waves, self.field.stack, self.samples, self.texels, self.encoded)

    def shade(self, span: Tensor) -> None:
        self.encode_directions(span)
        self.evaluate(span, self.texels.odds, *self.texels.factors)
        expand_basis(span, self.field.stack, self.texels, self.samples.step, self.shading)

    def backward(self, gradients: SampleGradients) -> None:
        (span, rows, _), (d_odds, *slopes) = gradients, self.d_outputs
        split_texel_gradient(span, self.field.stack, self.texels, self.samples.step, gradients, d_odds, tuple(slopes))
        self.network.backward(span, rows, self.inputs, self.d_outputs, self.d_inputs, self.d_weights)
