"""AutoInt's pair of networks: Φ, and the grad network dΦ/ds, which has the same weights.

The fused MLP has neither Swish nor derivatives, and a difference of Φ needs float32, so these run in PyTorch.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from rayloom.compute.products import batched_product, padded_rows

_WAVE_GAIN = 6.0  # at one, the waves are too faint beside the direction to bend any unit, and detail comes late
_NESTED_RADIUS = 2.0  # lines are contracted from about this far out


class Lines(NamedTuple):
    """Rays, along which a parameter s grows. It is the distance from a line's point that is nearest to the middle,
    or in a space that is not `bounded` the angle that this subtends, which ends at π / 2.

    Attributes:
        nearest: (lines, 3) that point.
        to_nearest: (lines, 1) how far along its ray it is.
    """

    nearest: Tensor
    direction: Tensor
    to_nearest: Tensor
    bounded: bool

    @classmethod
    def of(cls, origin: Tensor, direction: Tensor, bounded: bool) -> "Lines":
        to_nearest = -(origin * direction).sum(1, keepdim=True)
        return cls(origin + to_nearest * direction, direction, to_nearest, bounded)

    def chosen(self, rows: Tensor | slice) -> "Lines":
        return Lines(self.nearest[rows], self.direction[rows], self.to_nearest[rows], self.bounded)

    @property
    def _height(self) -> Tensor:
        return (self.nearest.square().sum(1, keepdim=True) + _NESTED_RADIUS**2).sqrt()

    def parameter(self, distance: Tensor) -> Tensor:
        """From distances (lines, n) along the rays."""
        along = distance - self.to_nearest
        return along if self.bounded else (along / self._height).atan()

    def distance(self, s: Tensor) -> Tensor:
        return self.to_nearest + (s if self.bounded else s.tan() * self._height)

    def points(self, s: Tensor) -> tuple[Tensor, Tensor]:
        """At s (lines, 1), and their derivatives by s. Contraction, x / √(|x|² + r²), makes a line an ellipse."""
        if self.bounded:
            return self.nearest + s * self.direction, self.direction
        aside, cosine, sine = self.nearest / self._height, s.cos(), s.sin()
        return aside * cosine + self.direction * sine, self.direction * cosine - aside * sine


class IntegralShape(NamedTuple):
    """Two trunks of this shape, one for the density and one for the colour, which are multiplied as one batch."""

    layers: int
    width: int
    frequencies: int
    direction_frequencies: int

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """Inputs and outputs. The first inputs are those that change along a ray."""
        inputs = 8 + 6 * (self.frequencies + self.direction_frequencies)
        return [(inputs, self.width), *[(self.width, self.width)] * (self.layers - 1), (self.width, 3)]

    @property
    def size(self) -> int:
        return 2 * sum(map(math.prod, self.matrices))

    def split(self, weights: Tensor) -> list[Tensor]:
        parts = weights.split([2 * math.prod(shape) for shape in self.matrices])
        return [part.view(2, *shape) for part, shape in zip(parts, self.matrices, strict=True)]

    def initial_weights(self, generator: torch.Generator) -> Tensor:
        weights = torch.randn(self.size, generator=generator)
        for matrix in self.split(weights):
            matrix *= math.sqrt((0.1 if matrix.shape[2] == 3 else 2) / matrix.shape[1])
        return weights


def waves(values: Tensor, frequencies: int) -> tuple[Tensor, Tensor]:
    """The angles (n, values, 2 · frequencies) whose sines are NeRF's encoding, and their rates."""
    rates = (math.pi * 2.0 ** torch.arange(frequencies, device=values.device)).repeat(2)
    phases = math.pi / 2 * (torch.arange(2 * frequencies, device=values.device) >= frequencies)
    return torch.addcmul(phases, values[:, :, None], rates), rates


def _inputs(shape: IntegralShape, lines: Lines, s: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Each wave of the point is divided by its rate, so that all have derivatives of one amplitude."""
    (angles, rates), turned = (
        waves(points, shape.frequencies),
        waves(lines.direction / 2, shape.direction_frequencies)[0],
    )
    steady = lines.direction, turned.sin().flatten(1), torch.ones_like(s)
    return torch.cat([s, points, (angles.sin() * (_WAVE_GAIN / rates)).flatten(1), *steady], 1), angles


def _joined(results: Tensor) -> Tensor:
    return torch.cat([results[0, :, :1], results[1]], 1)


def integral(shape: IntegralShape, weights: Tensor, lines: Lines, s: Tensor) -> Tensor:
    """Φ (lines, 4) at s (lines, 1): of the raw density, and of the raw colour."""
    *hidden, last = shape.split(weights)
    inputs = _inputs(shape, lines, s, lines.points(s)[0])[0]
    values = pad(inputs, (0, 0, 0, padded_rows(len(s)) - len(s))).expand(2, -1, -1)
    for matrix in hidden:
        values = silu(batched_product(values, matrix), inplace=not torch.is_grad_enabled())
    return _joined(torch.bmm(values, last))[: len(s)]


def integrand(shape: IntegralShape, weights: Tensor, lines: Lines, s: Tensor) -> Tensor:
    """The grad network, dΦ/ds: each layer carries its values' derivatives beside them."""
    (first, *others), (points, tangents) = shape.split(weights), lines.points(s)
    values, angles = _inputs(shape, lines, s, points)
    slopes = torch.cat(
        [torch.ones_like(s), tangents, (angles.cos() * (_WAVE_GAIN * tangents[:, :, None])).flatten(1)], 1
    )
    sums = torch.bmm(values.expand(2, -1, -1), first)
    slopes = torch.bmm(slopes.expand(2, -1, -1), first[:, : slopes.shape[1]])
    for matrix in others:
        gate = sums.sigmoid()
        values = sums * gate
        slopes = torch.bmm(slopes * torch.lerp(values, gate.new_ones(()), gate), matrix)  # Swish' = v + g (1 - v)
        sums = sums if matrix is others[-1] else torch.bmm(values, matrix)
    return _joined(slopes)
