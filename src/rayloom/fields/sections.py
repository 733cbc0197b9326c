"""AutoInt's medium: a sample is a section of its ray, with a mean density and colour from two values of Φ."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from rayloom.compute import devices, threads
from rayloom.fields.integral_networks import IntegralShape, Lines, integral, integrand
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Samples, Shading
from rayloom.training.optimiser import Parameter
from rayloom.volume.compositing import SKY_STEP
from rayloom.volume.tracer_gradient import SampleGradients

_DENSITY_GAIN, _CLEAR_SHIFT = 10.0, 3.0
_SKY = (1.52, 1.62)  # a section around the end of every line
_SHORTEST = 1e-5
_CPU_ROWS = 2**11
_GPU_VALUES = 2**26  # of one trunk at a time; the backward pass keeps about 50 bytes for each


class _Sections(NamedTuple):
    lines: Lines
    near: Tensor  # (sections, 1), of the parameter s
    length: Tensor
    step: Tensor
    is_sky: Tensor


def _in_parts[Result](work: Callable[[slice], Result], count: int, rows: int, device: torch.device) -> list[Result]:
    """On the CPU, each part keeps to one thread and its cache."""
    workers = devices.workers(device)
    parts = workers * -(-count // (rows * workers))
    cuts = [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
    with threads.exclusive():
        return threads.side_by_side(work, cuts, workers=workers)


def _depth(mean: Tensor, length: Tensor) -> Tensor:
    """The optical depth of sections. Like the colour's sigmoid, the activation comes after the mean."""
    return _DENSITY_GAIN * softplus(mean[:, :1] - _CLEAR_SHIFT) * length


class SectionMedium:
    """Training samples the grad network `probes` times in a section."""

    channels, recordable = 3, False

    def __init__(self, shape: IntegralShape, probes: int, space: Space, weights: Tensor, device: torch.device) -> None:
        self.shape, self.probes, self.bounded, self.weights = (
            shape,
            probes,
            space.bounded,
            weights.to(device, torch.float32),
        )
        self.parameters = [Parameter(self.weights, torch.zeros_like(self.weights))]
        self.rows = _GPU_VALUES // (shape.layers * shape.width) if devices.is_gpu(device) else _CPU_ROWS
        self.generator = torch.Generator(device)

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "SectionShader":
        return SectionShader(self, rays, samples, shading)

    def tensors(self) -> dict[str, Tensor]:
        return {"weights": self.weights}

    def collect(self, parts: Sequence[tuple[Any, SampleGradients]]) -> None:
        """The shaders have added to the gradient already."""

    def after_update(self) -> None:
        """PyTorch reads the weights where they are."""


class SectionShader:
    """A ray's sections must follow each other without gaps. After `backward`, `d_edges` (rows, 2) has the gradient
    of each kept section's near and far end."""

    def __init__(self, medium: SectionMedium, rays: Rays, samples: Samples, shading: Shading) -> None:
        self.medium, self.rays, self.samples, self.shading = medium, rays, samples, shading
        self._means, self.d_edges = samples.step.new_empty(len(samples.step), 4), samples.step.new_zeros(0, 2)

    def _sections(self, rows: Tensor | slice) -> _Sections:
        ray, middle, step = self.samples.ray[rows], self.samples.distance[rows, None], self.samples.step[rows, None]
        lines, is_sky = Lines.of(self.rays.origin[ray], self.rays.direction[ray], self.medium.bounded), step >= SKY_STEP
        near, far = (
            lines.parameter(middle + half * step).masked_fill_(is_sky, s)
            for half, s in zip((-0.5, 0.5), _SKY, strict=True)
        )
        lines.nearest.masked_fill_(is_sky, 0)
        return _Sections(lines, near, (far - near).clamp_(min=_SHORTEST), step, is_sky)

    def shade(self, span: Tensor) -> None:
        (first, end), medium = span.tolist(), self.medium
        if end <= first:
            return
        rows = slice(first, end)
        lines, near, length, step, is_sky = self._sections(rows)
        # A section's far end is the next one's near end, so N of them take N + 1 values of Φ.
        ray, beyond = self.samples.ray[rows], is_sky.new_ones(1)
        last = torch.cat([(ray[1:] != ray[:-1]) | is_sky[1:, 0], beyond]).nonzero().view(-1)
        owners = torch.cat([torch.arange(end - first, device=ray.device), last])
        edges = torch.cat([near, (near + length)[last]])

        @torch.no_grad()
        def evaluate(part: slice) -> Tensor:
            return integral(medium.shape, medium.weights, lines.chosen(owners[part]), edges[part])

        values = torch.cat(_in_parts(evaluate, len(edges), medium.rows, ray.device))
        at_far = values[1 : len(near) + 1].index_put((last,), values[len(near) :])
        self._means[rows] = means = (at_far - values[: len(near)]) / length
        self.shading.density[rows] = (_depth(means, length) / step).masked_fill_(is_sky, 1)[:, 0]
        self.shading.colour[rows] = means[:, 1:].sigmoid()

    def backward(self, gradients: SampleGradients) -> None:
        """The weights learn through the grad network, at stratified points in each section."""
        medium, count = self.medium, int(gradients.span[1])
        rows, (d_density, d_colour) = gradients.sample[:count], (each[:count] for each in gradients.shading)
        self.d_edges = d_density.new_zeros(count, 2)
        if not count:
            return
        lines, near, length, step, _ = self._sections(rows)
        with torch.enable_grad():
            means, stretch = self._means[rows].requires_grad_(), length.clone().requires_grad_()
            pull = (_depth(means, stretch) * d_density[:, None] / step).sum() + (
                means[:, 1:].sigmoid() * d_colour
            ).sum()
            d_means, d_length = torch.autograd.grad(pull, (means, stretch))
        chance = torch.rand(count, 1, generator=medium.generator, device=rows.device)
        places = near + length * (torch.arange(medium.probes, device=rows.device) + chance) / medium.probes

        def probed(weights: Tensor, part: slice, s: Tensor) -> Tensor:
            each = lines.chosen(torch.arange(part.start, part.stop, device=s.device).repeat_interleave(s.shape[1]))
            return integrand(medium.shape, weights, each, s.reshape(-1, 1)).view(*s.shape, 4)

        @torch.enable_grad()
        def learn(part: slice) -> tuple[Tensor, Tensor]:
            weights, ends = medium.weights.detach().requires_grad_(), torch.cat([near[part], (near + length)[part]], 1)
            (d_weights,) = torch.autograd.grad(probed(weights, part, places[part]).mean(1), weights, d_means[part])
            return d_weights, probed(medium.weights, part, ends)

        d_weights, at_ends = zip(*_in_parts(learn, count, medium.rows // medium.probes, rows.device), strict=True)
        medium.parameters[0].gradient.add_(torch.stack(d_weights).sum(0))
        # Moving an end outwards takes in the integrand that lies there.
        growth = ((torch.cat(at_ends) - means.detach()[:, None]) * d_means[:, None]).sum(2) / length + d_length
        self.d_edges = growth * growth.new_tensor([-1, 1])
