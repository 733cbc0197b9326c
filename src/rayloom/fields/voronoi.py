"""DeRF's field: the cells of a Voronoi diagram, each with a network of its own."""

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, bit_mask, lowest_bit, smallest
from rayloom.fields.many_networks import ManyNetworks, ManyShader
from rayloom.fields.networks import Design
from rayloom.fields.sine_field import encode_points
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Samples, Shading

MAX_SITES = 32


def blend(points: Tensor, sites: Tensor, hardness: float) -> Tensor:
    """(points, sites) the share of each head: softmax(-β |x - site|). The field is its limit for a large β."""
    return torch.softmax(-hardness * (points[:, None] - sites).norm(dim=2), dim=1)


def imbalance(points: Tensor, weights: Tensor, sites: Tensor, hardness: float) -> Tensor:
    """The mean over heads of their squared contribution, which is least when all contribute alike."""
    return (weights @ blend(points, sites, hardness) / weights.sum()).square().mean()


@kernel
def find_nearest_sites(sample: int, columns: Buffer, positions: Buffer, nearest: Buffer) -> None:
    """|x - s|² / 2 is |s|² / 2 - x·s, but for a term that is the same for all sites."""
    position = positions[sample]
    far = columns[3] - position.x * columns[0] - position.y * columns[1] - position.z * columns[2]
    nearest[sample] = min(lowest_bit(bit_mask(far <= smallest(far))), len(far) - 1)


class VoronoiField(ManyNetworks):
    """The `sites` (heads, 3) are not in contracted space, so that cells are convex along straight rays."""

    def __init__(self, design: Design, space: Space, sites: Tensor, weights: Tensor, device: torch.device) -> None:
        super().__init__(design, space, weights, device)
        self.columns = torch.empty(4, len(sites), device=device)
        self.move(sites.to(device, torch.float32))

    @property
    def sites(self) -> Tensor:
        return self.columns[:3].T.contiguous()

    def move(self, sites: Tensor) -> None:
        self.columns[:3], self.columns[3] = sites.T, sites.square().sum(1) / 2

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "_VoronoiShader":
        return _VoronoiShader(self, rays, samples, shading)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"sites": self.sites}


class _VoronoiShader(ManyShader):
    field: VoronoiField

    def encode(self, over: int | Tensor) -> None:
        field = self.field
        encode_points(over, field.waves, field.space.bounded, field.space.boxes > 1, self.samples, self.encoded)
        find_nearest_sites(over, field.columns, self.samples.position, self.networks)
