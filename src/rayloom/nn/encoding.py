"""Encodings of positions and directions."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer, arange, dot, select, to_float, zeros_like
from rayloom.encodings.hash_grid import HashGrid
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.nn.inputs import rows_of


class _Interpolate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grid: HashGrid, table: Tensor, positions: Tensor) -> Tensor:
        features = positions.new_empty(len(positions), grid.width)
        grid.encode(len(positions), table, positions, features)
        ctx.grid = grid
        ctx.save_for_backward(table, positions)
        return features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_features: Tensor) -> tuple[Tensor | None, ...]:
        (table, positions), d_features = ctx.saved_tensors, d_features.contiguous()
        d_table = d_positions = None
        if ctx.needs_input_grad[1]:
            d_table = torch.zeros_like(table)
            ctx.grid.add_table_gradient([(len(positions), positions, None, d_features)], d_table)
        if ctx.needs_input_grad[2]:
            d_positions = torch.empty_like(positions)
            ctx.grid.write_position_gradient(table, positions, d_features, d_positions)
        return None, d_table, d_positions


class HashEncoding(nn.Module):
    """Instant-NGP's multiresolution hash encoding: (..., dimensions) in the unit cube → (..., `width`).

    Each of `levels` grids, from `coarsest` to `finest` vertices a side, holds `features` trainable values at each
    vertex, in at most 2^`log2_entries` rows. Positions outside the cube are clamped to it.

    >>> HashEncoding(levels=8, features=4)(torch.rand(100, 3)).shape
    torch.Size([100, 32])
    """

    def __init__(
        self,
        dimensions: int = 3,
        *,
        levels: int = 8,
        features: int = 4,
        log2_entries: int = 17,
        coarsest: int = 16,
        finest: int = 512,
    ) -> None:
        super().__init__()
        self.grid = HashGrid(
            dimensions, levels=levels, features=features, log2_entries=log2_entries, coarsest=coarsest, finest=finest
        )
        self.width = self.grid.width
        self.table = nn.Parameter(self.grid.initial_table())

    def forward(self, positions: Tensor) -> Tensor:
        if self.table.shape != self.grid.shape:
            raise ValueError(f"the table must keep the shape {self.grid.shape}")
        points = rows_of("positions", positions, self.grid.dimensions)
        return _Interpolate.apply(self.grid, self.table.float(), points).view(*positions.shape[:-1], self.width)


@kernel
def evaluate_harmonics(row: int, directions: Buffer, values: Buffer) -> None:
    values[row] = harmonics(directions[row])


@kernel
def differentiate_harmonics(row: int, directions: Buffer, d_values: Buffer, d_directions: Buffer) -> None:
    """The functions are cubics, for which the five-point difference is exact at any spacing."""
    direction = directions[row]
    gradient = zeros_like(direction)
    for axis in range(3):
        along = to_float(select(arange(3) == axis, 1, 0))
        near = harmonics(direction + 0.5 * along) - harmonics(direction - 0.5 * along)
        far = harmonics(direction + along) - harmonics(direction - along)
        gradient += along * dot(d_values[row], (8.0 * near - far) / 6.0)
    d_directions[row] = gradient


class _Harmonics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, directions: Tensor) -> Tensor:
        values = directions.new_empty(len(directions), HARMONICS)
        evaluate_harmonics(len(directions), directions, values)
        ctx.save_for_backward(directions)
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_values: Tensor) -> Tensor:
        (directions,) = ctx.saved_tensors
        d_directions = torch.empty_like(directions)
        differentiate_harmonics(len(directions), directions, d_values.contiguous(), d_directions)
        return d_directions


def spherical_harmonics(directions: Tensor) -> Tensor:
    """The real spherical harmonics of degrees 0 to 3: unit vectors (..., 3) → (..., 16)."""
    return _Harmonics.apply(rows_of("directions", directions, 3)).view(*directions.shape[:-1], HARMONICS)
