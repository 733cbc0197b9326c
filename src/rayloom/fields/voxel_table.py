"""Trainable values at the corners of sparse voxels."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from rayloom.compute import devices
from rayloom.compute.language import Vector
from rayloom.encodings.sparse_voxels import NO_ROW, Gradients, SparseVoxels
from rayloom.geometry.space import Space
from rayloom.scene.model_file import expect
from rayloom.training.optimiser import Parameter, no_marks
from rayloom.volume.occupancy import doubled, packed, unpacked

_FEW_ROWS = 2**18  # each then gets more gradients in a step than float16 could sum


class VoxelTable:
    def __init__(self, voxels: SparseVoxels, values: Tensor) -> None:
        self.voxels, self.corners, device = voxels, voxels.corners, voxels.places.device
        self.values = devices.large_zeros(*values.shape, dtype=devices.compact_float(device), device=device)
        self.values.copy_(values)[NO_ROW] = 0
        self._parameter: Parameter | None = None

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], space: Space, width: int, device: torch.device) -> Self:
        """Raises ValueError if the tensors do not fit."""
        cells = unpacked(tensors, "voxels", space.boxes)
        if len(tensors["table"]) <= cells.count_nonzero():  # before their corners are listed
            raise ValueError("its table has fewer rows than it has voxels")
        voxels = SparseVoxels(cells.to(device), sky=space.sky)
        return cls(voxels, expect(tensors, "table", len(voxels.places), width))

    def tensors(self) -> dict[str, Tensor]:
        return {"voxels": packed(self.voxels.cells), "table": self.values}

    def subdivided(self, kept: Tensor) -> Self:
        """The same values in those voxels that are `kept`, each split in eight."""
        finer = SparseVoxels(doubled(kept & self.voxels.cells), sky=self.corners.sky)
        return type(self)(finer, finer.inherit(self.voxels, self.values))

    def parameter(self, rate: Vector) -> Parameter:
        if self._parameter is None:
            values = self.values
            kind = torch.float32 if len(values) < _FEW_ROWS else devices.gradient_float(values.device)
            gradient = devices.large_zeros(*values.shape, dtype=kind, device=values.device)
            self._parameter = Parameter(values, gradient, rate, touched=no_marks(values))
        return self._parameter

    def collect(self, parts: Sequence[Gradients]) -> None:
        assert self._parameter is not None
        self.voxels.add_gradient(parts, self._parameter.gradient, self._parameter.touched)
