"""A part of a batch, from drawing its rays to the gradients of its samples."""

from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer
from rayloom.training.batches import Source, Targets, compare, draw_rays
from rayloom.training.evidence import Evidence, gather_evidence
from rayloom.volume.compositing import Blend
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.sampling import TracingSampler
from rayloom.volume.tracer import Tracer
from rayloom.volume.tracer_gradient import SampleGradients, Shaping, backward_through_pieces


@kernel
def begin_batch(_: int, seed: Buffer, stride: int, first_kept: Buffer, last_kept: Buffer) -> None:
    seed[0] += stride
    first_kept[1] = last_kept[1] = 0


class Pass(NamedTuple):
    """One rendering of the rays, with its gradients."""

    tracer: Tracer
    d_pixels: Blend
    gradients: SampleGradients

    @classmethod
    def of(cls, tracer: Tracer) -> "Pass":
        batch = tracer.batch
        d_pixels = Blend._make(torch.zeros_like(each) for each in batch.pixels[:2])
        return cls(tracer, d_pixels, SampleGradients.zeros(batch.room, tracer.field.channels, batch.step.device))


class Shard:
    """On the CPU it goes from pixels to gradients on one thread, and stays in its cache."""

    def __init__(self, sampler: TracingSampler, unpruned: Occupancy, room: int, evidence: Evidence) -> None:
        self.tracer = sampler.tracer(rays=room // 4, samples=room, unpruned=unpruned)
        self.passes = [Pass.of(tracer) for tracer in self.tracer.passes]
        self.targets = Targets.zeros(room // 4, sampler.device)
        self.seed, self.evidence = torch.zeros(1, dtype=torch.int32, device=sampler.device), evidence

    def draw(self, source: Source, rays_per_view: int, shards: int) -> None:
        begin_batch(1, self.seed, shards, self.passes[0].gradients.span, self.passes[-1].gradients.span)
        draw_rays(self.tracer.ray_span, source, rays_per_view, self.seed, self.tracer.batch, self.targets)

    def learn(self, source: Source, shaping: Shaping) -> None:
        self.tracer.trace()
        for tracer, d_pixels, gradients in self.passes:
            batch, regularisers = tracer.batch, self.targets.regularisers
            compare(tracer.ray_span, source, self.targets, batch.pixels, d_pixels, tracer.loss_weight)
            backward_through_pieces(batch.pieces.used, batch, d_pixels, regularisers, self.seed, shaping, gradients)
            tracer.shader.backward(gradients)  # type: ignore[attr-defined]
        gather_evidence(self.evidence.span, source, self.targets, self.tracer.batch, self.evidence)

    def figures(self, rays: int) -> Tensor:
        """Of the last step: the sums of `tally`, and for each pass the samples wanted and those kept."""
        counts = (span[1:] for each in self.passes for span in (each.tracer.batch.samples_used, each.gradients.span))
        return torch.cat([self.targets.tally[:rays].sum(0), *counts])
