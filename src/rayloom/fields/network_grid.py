"""KiloNeRF's field: a regular grid, in which each cell that holds something has a tiny network of its own."""

from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, Vector, clamp, function, to_float, to_int, vector
from rayloom.encodings.sines import Waves, sines
from rayloom.fields.many_networks import ManyNetworks, ManyShader
from rayloom.fields.networks import Design, Encoded, density_unit
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space, to_unit_cube
from rayloom.scene.protocols import Samples, Shading
from rayloom.volume.pruning import position_in_cell

_INSET = 1e-3  # of an occupied cell, so that its corners do not reach into its neighbours


class _Owners(NamedTuple):
    numbers: Buffer  # for each cell its network, or -1
    side: int
    bounded: bool
    nested: bool


@function
def _cell_of(position: Vector, side: int, bounded: bool) -> tuple[int, Vector]:
    """The cell, and the place within it from -1 to 1. The grid lies over contracted space."""
    place = to_unit_cube(position, bounded) * to_float(side)
    cell = to_int(clamp(place, 0.0, to_float(side - 1)))
    return (cell.x * side + cell.y) * side + cell.z, 2.0 * (place - cell) - 1.0


@kernel
def mark_owners(index: int, occupied: Buffer, resolution: int, side: int, bounded: bool, owned: Buffer) -> None:
    for corner in range(8):
        within = _INSET + (1.0 - 2.0 * _INSET) * to_float(corner >> vector(2, 1, 0) & 1)
        owned[_cell_of(position_in_cell(occupied[index], resolution, within), side, bounded)[0]] = 1


@kernel
def encode_within_cells(
    sample: int, waves: Waves, owners: _Owners, samples: Samples, encoded: Encoded, networks: Buffer
) -> None:
    position = samples.position[sample]
    cell, point = _cell_of(position, owners.side, owners.bounded)
    encoded.plain[sample], encoded.sines[sample] = vector(point, 1.0), sines(waves, point)
    encoded.unit[sample] = density_unit(position, owners.nested) if owners.numbers[cell] >= 0 else 0.0
    networks[sample] = max(owners.numbers[cell], 0)


def owned_cells(occupied: Tensor, space: Space, side: int) -> Tensor:
    """(side, side, side), true where a network is needed: for the `occupied` cells of the boxes, or for the sky."""
    owned, indices = occupied.new_zeros(side, side, side), occupied.flatten().nonzero().view(-1)
    mark_owners(len(indices), indices, occupied.shape[1], side, space.bounded, owned.view(-1).view(torch.uint8))
    if space.sky:
        for axis in range(3):
            owned.select(axis, 0).fill_(True)
            owned.select(axis, -1).fill_(True)
    return owned


class NetworkGrid(ManyNetworks):
    """The networks are in the order of the cells that are true in `owned`. Other cells are empty."""

    def __init__(self, design: Design, space: Space, owned: Tensor, weights: Tensor, device: torch.device) -> None:
        super().__init__(design, space, weights, device)
        self.owned = owned.to(device)
        numbers = (self.owned.flatten().cumsum(0, dtype=torch.int32) * self.owned.flatten()) - 1
        self.owners = _Owners(numbers, len(owned), space.bounded, space.boxes > 1)

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "_GridShader":
        return _GridShader(self, rays, samples, shading)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {"owned": self.owned.byte()}


class _GridShader(ManyShader):
    field: NetworkGrid

    def encode(self, over: int | Tensor) -> None:
        encode_within_cells(over, self.field.waves, self.field.owners, self.samples, self.encoded, self.networks)
