"""A field with a sampler is a scene."""

import torch
from torch import Tensor

from rayloom.geometry.rays import Rays
from rayloom.geometry.space import Space
from rayloom.scene.protocols import Field, Medium, Pixels, Sampler
from rayloom.scene.scene import History, Scene

_NORMAL_REACH = 0.008  # in the inner box; a learned density is rough at smaller scales


class TracedScene[AnyMedium: Medium, AnySampler: Sampler](Scene):
    """It can be trained and shown, but its field cannot be used without its sampler."""

    def __init__(
        self, field: AnyMedium, sampler: AnySampler, space: Space, history: History, device: torch.device
    ) -> None:
        super().__init__(space, history, device)
        self.field, self.sampler = field, sampler

    def trace(self, rays: Rays) -> Pixels:
        return self.sampler.trace(rays)

    def tensors(self) -> dict[str, Tensor]:
        return self.field.tensors() | self.sampler.tensors()


class VolumeScene[AnyField: Field, AnySampler: Sampler](TracedScene[AnyField, AnySampler]):
    """Its field can also be baked, distilled, edited and meshed."""

    def normals(self, points: Tensor, directions: Tensor) -> Tensor:
        """Down the density's gradient, from the corners of a small cube. Density is first turned into opacity, since
        how far it rises inside a solid, where no ray goes, means nothing."""
        reach = _NORMAL_REACH * points.abs().amax(1, keepdim=True).clamp(min=1)
        corners = torch.cartesian_prod(*[points.new_tensor([-1.0, 1.0])] * 3)
        normals = -1e-3 * directions  # where there is no gradient, face the ray
        for corner in corners:
            normals += corner * torch.exp(-self.field.density(points + 0.5 * reach * corner)[:, None] * reach * 0.5)
        away = (normals * directions).sum(1, keepdim=True).clamp(min=0)  # as at the back of a thin shell
        return torch.nn.functional.normalize(normals - 2 * away * directions, dim=1)
