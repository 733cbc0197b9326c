"""FastNeRF's field: a colour is the inner product of components of the position with weights of the direction."""

from functools import cached_property

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, dot, exp, vector
from rayloom.fields.networks import scale_density_gradient
from rayloom.fields.sine_field import SineField, SineShader
from rayloom.geometry.rays import Rays
from rayloom.scene.protocols import Samples, Shading
from rayloom.volume.tracer_gradient import SampleGradients

Factors = tuple[Buffer, ...]  # the red, green and blue components, and their weights


@kernel
def combine_factors(sample: int, factors: Factors, colour: Buffer) -> None:
    red, green, blue, weights = factors[0][sample], factors[1][sample], factors[2][sample], factors[3][sample]
    colour[sample] = 1.0 / (1.0 + exp(-vector(dot(red, weights), dot(green, weights), dot(blue, weights))))


@kernel
def split_gradient(row: int, gradients: SampleGradients, colour: Buffer, factors: Factors, slopes: Factors) -> None:
    sample = gradients.sample[row]
    d_sum, weights = gradients.shading.colour[row] * colour[sample] * (1.0 - colour[sample]), factors[3][sample]
    slopes[0][row], slopes[1][row], slopes[2][row] = d_sum.x * weights, d_sum.y * weights, d_sum.z * weights
    slopes[3][row] = d_sum.x * factors[0][sample] + d_sum.y * factors[1][sample] + d_sum.z * factors[2][sample]


class FactoredField(SineField):
    """Its design has a `basis`."""

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "_FactoredShader":
        return _FactoredShader(self, rays, samples, shading)

    def components(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The position network alone: the density (points,), and the components (points, basis, 3)."""
        samples = Samples.zeros(len(positions), self.device)._replace(position=positions)
        shader = self.shader(Rays(None, None), samples, Shading(None, None))
        density = positions.new_empty(len(positions))
        shader.evaluate(len(positions), density, *shader.factors[:3])
        return density, torch.stack(shader.factors[:3], 2)


class _FactoredShader(SineShader):
    @cached_property
    def factors(self) -> tuple[Tensor, ...]:
        return tuple(self.new_outputs()[1:])

    def shade(self, span: Tensor) -> None:
        self.encode_directions(span)
        self.evaluate(span, self.shading.density, *self.factors)
        combine_factors(span, self.factors, self.shading.colour)

    def backward(self, gradients: SampleGradients) -> None:
        (span, rows, (d_density, _)), slopes = gradients, tuple(self.d_outputs[1:])
        scale_density_gradient(span, self.encoded.unit, gradients)
        split_gradient(span, gradients, self.shading.colour, self.factors, slopes)
        self.network.backward(span, rows, self.inputs, (d_density, *slopes), self.d_inputs, self.d_weights)
