"""NSVF's field: embeddings at the corners of sparse voxels are interpolated, encoded, and read by one network."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer
from rayloom.encodings.sines import Waves, sines, sines_backward
from rayloom.encodings.sparse_voxels import Corners, Gradients, Spots, find_spots, values_at
from rayloom.fields.networks import Design, Encoded, NetworkField, NetworkShader, density_unit
from rayloom.fields.voxel_table import VoxelTable
from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Samples, Shading
from rayloom.training.optimiser import Parameter
from rayloom.volume.tracer_gradient import SampleGradients

_EMBEDDING_RATE = 64.0  # beside the network's; halved for each frequency, since those magnify a step


@kernel
def encode_embeddings(
    sample: int,
    corners: Corners,
    table: Buffer,
    spots: Spots,
    room: int,
    waves: Waves,
    nested: bool,
    positions: Buffer,
    encoded: Encoded,
) -> None:
    embedding = values_at(corners, table, spots, sample, room)
    encoded.plain[sample], encoded.sines[sample] = embedding, sines(waves, embedding)
    encoded.unit[sample] = density_unit(positions[sample], nested) if spots.corner[sample] >= 0 else 0.0


@kernel
def join_gradients(
    row: int, waves: Waves, samples: Buffer, embeddings: Buffer, d_plain: Buffer, d_sines: Buffer
) -> None:
    d_plain[row] += sines_backward(waves, embeddings[samples[row]], d_sines[row])


class EmbeddingField(NetworkField):
    """It is empty outside its voxels."""

    def __init__(self, design: Design, space: Space, weights: Tensor, table: VoxelTable) -> None:
        super().__init__(design, space, weights, table.values.device)
        self.table = table

    def subdivided(self, kept: Tensor) -> Self:
        return type(self)(self.design, self.space, self.weights, self.table.subdivided(kept))

    def shader(self, rays: Rays, samples: Samples, shading: Shading) -> "EmbeddingShader":
        return EmbeddingShader(self, rays, samples, shading)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self.table.tensors()

    @property
    def parameters(self) -> list[Parameter]:
        return [*super().parameters, self.table.parameter(_EMBEDDING_RATE / 2**self.design.settings.frequencies)]

    def collect(self, parts: Sequence[tuple[Any, SampleGradients]]) -> None:
        super().collect(parts)
        self.table.collect([Gradients(*found[:2], shader.spots, shader.d_inputs[0]) for shader, found in parts])


class EmbeddingShader(NetworkShader):
    field: EmbeddingField

    def __init__(self, field: EmbeddingField, rays: Rays, samples: Samples, shading: Shading) -> None:
        super().__init__(field, rays, samples, shading)
        self.spots = Spots.zeros(len(samples.ray), field.device)

    def encode(self, over: int | Tensor) -> None:
        field, table, positions = self.field, self.field.table, self.samples.position
        find_spots(over, table.corners, positions, self.spots)
        voxels, nested = (table.corners, table.values, self.spots, len(positions)), field.space.boxes > 1
        encode_embeddings(over, *voxels, field.waves, nested, positions, self.encoded)

    @cached_property
    def d_inputs(self) -> list[Tensor | None]:
        return [*(torch.empty_like(each, dtype=torch.float32) for each in self.encoded[:2]), None]

    def backward(self, gradients: SampleGradients) -> None:
        super().backward(gradients)
        join_gradients(gradients.span, self.field.waves, gradients.sample, self.encoded.plain, *self.d_inputs[:2])
