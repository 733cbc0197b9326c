"""The occupancy marcher as a sampler."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.scene.protocols import Field
from rayloom.volume.marching import MAX_STEPS_ACROSS
from rayloom.volume.occupancy import Occupancy, packed, unpacked
from rayloom.volume.sampling import TracingSampler
from rayloom.volume.tracer import Tracer

CUTOFF = 0.01

# The most samples that a ray gets in each round. A round costs a GPU more than a few wasted samples do.
_GPU_QUOTAS, _CPU_QUOTAS = (4, 4, 8, 16, 32, 64, 128), (3, 3, 4, 8, 16, 32, 64)


class Marcher(TracingSampler):
    """Samples `field` at intervals of `step` in the cells of `occupancy`, and at the sky if the space has one.

    A ray ends when its transmittance falls below `cutoff`; with zero, it never ends early.
    """

    field: Field

    def __init__(
        self, field: Field, space: Space, device: torch.device, *, resolution: int, step: float, cutoff: float = CUTOFF
    ) -> None:
        super().__init__(field, space, device, step)
        self.occupancy, self.cutoff = Occupancy(resolution, space.boxes, device), float(cutoff)

    def tracer(self, *, rays: int, samples: int, unpruned: Occupancy | None = None) -> Tracer:
        quotas = _GPU_QUOTAS if devices.is_gpu(self.device) else _CPU_QUOTAS
        return Tracer(
            self.field,
            self.occupancy,
            self.step,
            sky=self.sky,
            unpruned=unpruned,
            rays=rays,
            samples=samples,
            quotas=quotas if self.cutoff else (),
            cutoff=self.cutoff,
        )

    def occupied(self) -> Tensor:
        return self.occupancy.cells

    def tensors(self) -> dict[str, Tensor]:
        return {"occupancy": packed(self.occupancy.cells), "step": self.step}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.step.copy_(expect(tensors, "step", 1))
        cells = unpacked(tensors, "occupancy", self.occupancy.boxes)
        if cells.shape[1] > self.occupancy.resolution or not 1.99 / MAX_STEPS_ACROSS < float(self.step) <= 2:
            raise ValueError("its occupancy grid or its step is out of range")
        self.occupancy.assign(cells.to(self.device))
