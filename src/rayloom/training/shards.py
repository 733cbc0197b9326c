"""A part of a batch, from drawing its rays to the gradients of its samples."""

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer
from rayloom.training.batches import Source, Targets, compare, draw_rays
from rayloom.training.evidence import Evidence, gather_evidence
from rayloom.volume.compositing import Blend
from rayloom.volume.marcher import Marcher
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.tracer_gradient import SampleGradients, Shaping, backward_through_pieces


@kernel
def begin_batch(_: int, seed: Buffer, stride: int, kept: Buffer) -> None:
    seed[0] += stride
    kept[1] = 0


class Shard:
    """On the CPU it goes from pixels to gradients on one thread, and stays in its cache."""

    def __init__(self, marcher: Marcher, unpruned: Occupancy, room: int, evidence: Evidence) -> None:
        device, rays = marcher.step.device, room // 4
        self.tracer = marcher.tracer(rays=rays, samples=room, unpruned=unpruned)
        self.targets = Targets.zeros(rays, device)
        self.d_pixels = Blend._make(torch.zeros_like(each) for each in self.tracer.batch.pixels[:2])
        self.gradients = SampleGradients.zeros(room, marcher.field.channels, device)
        self.seed, self.evidence = torch.zeros(1, dtype=torch.int32, device=device), evidence

    def run(self, source: Source, shaping: Shaping, shards: int) -> None:
        tracer, batch = self.tracer, self.tracer.batch
        begin_batch(1, self.seed, shards, self.gradients.span)
        draw_rays(tracer.ray_span, source, self.seed, batch, self.targets)
        tracer.trace()
        compare(tracer.ray_span, source, self.targets, batch.pixels, self.d_pixels)
        backward_through_pieces(
            batch.pieces.used, batch, self.d_pixels, self.targets.regularisers, self.seed, shaping, self.gradients
        )
        tracer.shader.backward(self.gradients)  # type: ignore[attr-defined]
        gather_evidence(self.evidence.span, source, self.targets, batch, self.evidence)

    def figures(self, rays: int) -> Tensor:
        """Of the last step: samples wanted, samples kept, and the sums of `tally`."""
        return torch.cat(
            [self.tracer.batch.samples_used[1:], self.gradients.span[1:], self.targets.tally[:rays].sum(0)]
        )
