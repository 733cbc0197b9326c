"""One sample wherever a ray crosses a plane of a multiplane image."""

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import vector
from rayloom.geometry.boxes import ENDLESS
from rayloom.geometry.frustum import Frustum, crossing, sightline
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Medium
from rayloom.volume.even_sampling import PassSampler
from rayloom.volume.marching import put_sample
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.tracer import LEFT, NO_RUN, Batch, Tracer, begin_run, clear_pixel, end_run

_THICKNESS = 0.01  # of a plane, as a share of its distance; its medium gives the density that makes up its opacity


@kernel
def place_on_planes(ray: int, batch: Batch, frustum: Frustum) -> None:
    clear_pixel(batch, ray)
    origin, direction = batch.rays.origin[ray], batch.rays.direction[ray]
    line, count = sightline(frustum, origin, direction), 0
    span = vector(0.0, ENDLESS) if batch.training else batch.rays.span[ray]
    for plane in range(frustum.planes):
        count += 1 if crossing(frustum, line, plane, span)[2] else 0
    sample = first = begin_run(batch, ray, count, False)
    if first == NO_RUN:
        return
    for plane in range(frustum.planes):
        _, distance, met = crossing(frustum, line, plane, span)
        if met and sample < first + count:
            put_sample(batch.samples, sample, ray, origin + distance * direction, distance, _THICKNESS * distance)
            sample += 1
    end_run(batch, ray, first, sample - first, False, LEFT)


class PlaneSampler(PassSampler):
    def __init__(self, field: Medium, frustum: Frustum, space: Space, device: torch.device) -> None:
        super().__init__(field, field, space, device, 2 / frustum.planes, side=4)
        self.frustum = frustum

    def tracer(self, *, rays: int, samples: int, unpruned: Occupancy | None = None) -> Tracer:
        def place(tracer: Tracer) -> None:
            place_on_planes(tracer.ray_span, tracer.batch, self.frustum)

        return self.one_pass(self.field, place, (rays, samples), unpruned)

    def tensors(self) -> dict[str, Tensor]:
        return {}
