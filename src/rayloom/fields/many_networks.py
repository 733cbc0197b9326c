"""Fields in which each place belongs to one of many networks of the same shape."""

from abc import ABC
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rayloom.compute.mlp.groups import Grouping, Groups
from rayloom.errors import RayloomError
from rayloom.fields.networks import Design, NetworkField, NetworkShader, scale_density_gradient
from rayloom.geometry.rays import Rays
from rayloom.scene.protocols import Samples, Shading
from rayloom.volume.tracer_gradient import SampleGradients

MAX_WEIGHTS = 2**28


def copies(weights: Tensor, count: int) -> Tensor:
    """For `count` networks that all start alike."""
    if count * len(weights) > MAX_WEIGHTS:
        raise RayloomError(f"{count:,} networks of {len(weights):,} weights are too many; --set fewer or smaller ones")
    return weights.repeat(count)


class ManyNetworks(NetworkField, ABC):
    """Its `weights` are those of all its networks, end to end."""

    design: Design

    @property
    def count(self) -> int:
        return len(self.weights) // self.design.network().size

    def collect(self, parts: Sequence[tuple[Any, SampleGradients]]) -> None:
        """A copy of so large a gradient for each thread would cost more than the pass, so threads share out the
        networks instead."""
        for shader, (_, rows, d_shading) in parts:
            groups, total = shader.grouping.groups, self._own_weights.gradient
            self.network.backward(groups, rows, shader.inputs, d_shading, shader.d_inputs, total)


class ManyShader(NetworkShader, ABC):
    """Its `encode` also fills `networks`, with the number of each sample's."""

    def __init__(self, field: ManyNetworks, rays: Rays, samples: Samples, shading: Shading) -> None:
        super().__init__(field, rays, samples, shading)
        self.networks = torch.zeros_like(samples.ray)
        self.grouping = Grouping(field.count, len(samples.ray), field.device)

    def arranged(self, over: int | Tensor) -> Groups:
        return self.grouping.sort(over, self.networks)

    def backward(self, gradients: SampleGradients) -> None:
        scale_density_gradient(gradients.span, self.encoded.unit, gradients)
        self.grouping.sort(gradients.span, self.networks, gradients.sample)
