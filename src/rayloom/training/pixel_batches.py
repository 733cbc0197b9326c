"""Pixels of the photographs, for a scene that gives a ray's colour in its own way and not through the tracer."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import torch
from torch import Tensor

from rayloom.compute import graphs
from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer
from rayloom.geometry.rays import Rays
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Pixels
from rayloom.training.batches import Source, Targets, compare, draw_pixel, remember_errors
from rayloom.volume.compositing import Blend


@kernel
def draw_photographed(ray: int, first: int, source: Source, seed: Buffer, rays: Rays, targets: Targets) -> None:
    draw_pixel(source, seed[0], first + ray, first + ray, rays, targets, ray)


class PixelBatch:
    """`count` rays of a step, from its ray `first` on. Its methods only launch kernels."""

    def __init__(self, source: Source, first: int, count: int) -> None:
        self.source, self.first, self.count, device = source, first, count, source.pixels.device
        self.rays, self.targets = Rays.empty(count, device), Targets.zeros(count, device)
        self.pixels = Pixels.empty(count, 3, device)
        self.d_pixels = Blend._make(torch.zeros_like(each) for each in self.pixels[:2])

    def draw(self, seed: Tensor) -> None:
        draw_photographed(self.count, self.first, self.source, seed, self.rays, self.targets)

    def compare(self) -> None:
        """Fills `d_pixels`, but for rays that are masked."""
        compare(self.count, self.source, self.targets, self.pixels, self.d_pixels, 1.0)


def remember(batches: Sequence[PixelBatch]) -> None:
    """On one thread, so that a run repeats exactly."""
    graphs.each([batches], lambda _: [remember_errors(each.count, each.source, each.targets) for each in batches])


def mean_error(batches: Sequence[PixelBatch]) -> float:
    weight, error = torch.cat([each.targets.tally for each in batches]).sum(0).tolist()
    return error / max(weight, 1e-9)


class PixelTrainer:
    """What trainers on such batches have in common: a checkpoint needs only where the photographs are still wrong."""

    source: Source
    figures: Mapping[str, float] = MappingProxyType({})

    def state(self) -> dict[str, Tensor]:
        return {"errors": self.source.errors}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.source.errors.copy_(expect(state, "errors", *self.source.errors.shape))
