"""AutoInt's sampling network, which cuts each ray into sections of lengths that it learns."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, vector
from rayloom.compute.mlp.network import Network, plain_network
from rayloom.fields.integral_networks import Lines, waves
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Medium
from rayloom.volume.even_sampling import PassSampler
from rayloom.volume.marching import put_sample
from rayloom.volume.occupancy import Occupancy
from rayloom.volume.tracer import LEFT, NO_RUN, Batch, Tracer, begin_run, clear_pixel, end_run, path_in_grid

_WIDTH, _FREQUENCIES = 64, 3
_EVEN_SHARE = 0.1  # of a ray is always shared evenly, since a very short section's difference is only rounding
_SHORTEST_PATH = 1e-3


def section_network(sections: int) -> Network:
    """From a ray's two ends and their sines, to a logit for each section."""
    return plain_network((7, 12 * _FREQUENCIES), 2, _WIDTH, sections)


@kernel
def measure_paths(ray: int, batch: Batch, ends: Buffer) -> None:
    path = path_in_grid(batch, batch.grid, ray)[0]
    ends[ray] = vector(path.start, path.start + path.length) if path.length > _SHORTEST_PATH else vector(0.0, 0.0)


@kernel
def place_sections(ray: int, batch: Batch, sections: int, edges: Buffer) -> None:
    clear_pixel(batch, ray)
    meets_sky = path_in_grid(batch, batch.grid, ray)[1]
    count = sections if edges[ray, sections] > edges[ray, 0] else 0
    first = begin_run(batch, ray, count, meets_sky)
    if first == NO_RUN:
        return
    for section in range(count):
        near, far = edges[ray, section], edges[ray, section + 1]
        middle = 0.5 * (near + far)
        position = batch.rays.origin[ray] + middle * batch.rays.direction[ray]
        put_sample(batch.samples, first + section, ray, position, middle, max(far - near, 1e-7))
    end_run(batch, ray, first, count, meets_sky, LEFT)


class SectionSampler(PassSampler):
    def __init__(self, field: Medium, sections: int, weights: Tensor, space: Space, device: torch.device) -> None:
        super().__init__(field, field, space, device, 2 / sections, side=4)
        self.sections, self.weights, self.bounded = sections, weights.to(device, torch.float32), space.bounded
        self._network = section_network(sections)

    def _edges(self, tracer: Tracer, weights: Tensor, rays: Tensor | slice) -> tuple[Lines, Tensor]:
        """Of the sections of some of the tracer's rays, as the lines' parameter: (rays, sections + 1)."""
        batch = tracer.batch
        ends = batch.jitter.new_empty(len(batch.jitter), 2)
        measure_paths(tracer.ray_span, batch, ends)
        lines = Lines.of(batch.rays.origin[rays], batch.rays.direction[rays], self.bounded)
        near, far = lines.parameter(ends[rays]).split(1, 1)
        points = torch.cat([lines.points(near)[0], lines.points(far)[0]], 1)
        sines = waves(points / 2, _FREQUENCIES)[0].sin().flatten(1)
        (logits,) = self._network.evaluate(weights, pad(points, (0, 1), value=1), sines)
        shares = (1 - _EVEN_SHARE) * logits.softmax(1) + _EVEN_SHARE / self.sections
        return lines, near + (far - near) * pad(shares.cumsum(1), (1, 0))

    def tracer(self, *, rays: int, samples: int, unpruned: Occupancy | None = None) -> Tracer:
        def place(tracer: Tracer) -> None:
            count = int(tracer.ray_span[1])
            lines, edges = self._edges(tracer, self.weights, slice(count))
            place_sections(count, tracer.batch, self.sections, lines.distance(edges))

        return self.one_pass(self.field, place, (rays, samples), unpruned)

    @torch.enable_grad()
    def gradient(self, tracer: Tracer, kept: Tensor, d_edges: Tensor) -> Tensor:
        """Of its weights, from that of the near and far ends (kept, 2) of some of the last samples."""
        samples, weights = tracer.batch.samples, self.weights.detach().requires_grad_()
        rays, owners = samples.ray[kept].unique(return_inverse=True)
        lines, edges = self._edges(tracer, weights, rays)
        middles = samples.distance[kept, None]
        section = (lines.distance(edges.detach())[owners, 1:] < middles).sum(1, keepdim=True)
        ends = torch.cat([section, section + 1], 1).clamp(max=self.sections)  # the sky's are those of the ray
        return torch.autograd.grad((edges[owners].gather(1, ends) * d_edges).sum(), weights)[0]

    def tensors(self) -> dict[str, Tensor]:
        return {"section_weights": self.weights, "bounds": self.boxes.grid.bounds}
