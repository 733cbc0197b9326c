"""pixelNeRF's encoder: a residual network whose stages, from fine to coarse, are joined in one map of features."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, conv2d, group_norm, interpolate

from rayloom.training.autograd import Tensors
from rayloom.training.photos import IGNORED

_GROWTH = 1, 1.5, 2, 3  # of each stage's width
_STAGES, _FINE_STAGES = len(_GROWTH), 2
_GROUPS, _WHOLE_SIDE = 4, 4


def as_input(pictures: Sequence[Tensor], side: int) -> Tensor:
    """(pictures, side, side, 4): premultiplied colour and alpha from -1 to 1, whatever size and shape each has."""
    if len({picture.shape for picture in pictures}) > 1:
        return torch.cat([as_input([picture], side) for picture in pictures])
    colour, alpha = torch.stack(list(pictures)).split([3, 1], -1)
    alpha = alpha * (alpha != IGNORED) / 255
    values = torch.cat([colour * alpha / 255, alpha], -1)
    if values.shape[1:3] != (side, side):
        values = interpolate(values.movedim(3, 1), (side, side), mode="bilinear", antialias=True).movedim(1, 3)
    return 2 * values - 1


def _enlarged(values: Tensor, like: Tensor) -> Tensor:
    return interpolate(values, like.shape[2:], mode="bilinear")


class Encoder(NamedTuple):
    """Four stages, each of which halves the picture. The last two, which are cheap, have so many residual `blocks`."""

    width: int
    blocks: int
    features: int

    def _blocks(self, stage: int) -> list[str]:
        return [f"block{stage}_{block}" for block in range(self.blocks if stage >= _FINE_STAGES else 0)]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes, before = dict[str, tuple[int, ...]](), 6
        for stage, width in enumerate(int(self.width * growth) for growth in _GROWTH):
            shapes[f"down{stage}"], shapes[f"out{stage}"] = (width, before, 3, 3), (self.features, width, 1, 1)
            shapes |= dict.fromkeys(self._blocks(stage), (width, width, 3, 3))
            if stage >= _FINE_STAGES:
                shapes[f"up{stage}"] = (before, width, 3, 3)
            before = width
        values = _WHOLE_SIDE**2 * before
        return shapes | {"whole": (before, values), "spread": (values, before), "bias": (self.features,)}

    def initial(self, generator: torch.Generator) -> dict[str, Tensor]:
        tensors = {name: torch.randn(shape, generator=generator) for name, shape in self.shapes().items()}
        for name, tensor in tensors.items():
            tensor *= (0.3 if name.startswith(("out", "bias")) else 1) / math.prod(tensor.shape[1:]) ** 0.5
        return tensors

    def encode(self, weights: Tensors, pictures: Tensor) -> Tensor:
        """(pictures, side / 2, side / 2, features) of what `as_input` gives.

        What the whole picture shows, such as the pose, flows back up, since so few layers would not see that far.
        Projecting each stage before it is enlarged equals the paper's projection of all of them side by side.
        """
        across = torch.linspace(-1, 1, pictures.shape[1], device=pictures.device)
        places = torch.stack(torch.meshgrid(across, across, indexing="xy"), -1).expand(len(pictures), -1, -1, -1)
        values, stages = torch.cat([pictures, places], -1).movedim(3, 1), []
        for stage in range(_STAGES):
            values = group_norm(conv2d(values, weights[f"down{stage}"], stride=2, padding=1), _GROUPS).relu()
            for block in self._blocks(stage):
                values = (values + conv2d(values, weights[block], padding=1)).relu()
            stages.append(values)
        whole = (adaptive_avg_pool2d(values, _WHOLE_SIDE).flatten(1) @ weights["whole"].T).relu()
        spread = (whole @ weights["spread"].T).view(len(values), -1, _WHOLE_SIDE, _WHOLE_SIDE)
        stages[-1] = (values + interpolate(spread, values.shape[2:])).relu()
        for stage in range(_STAGES - 1, _FINE_STAGES - 1, -1):
            finer, found = stages[stage - 1], conv2d(stages[stage], weights[f"up{stage}"], padding=1)
            stages[stage - 1] = (finer + _enlarged(found, finer)).relu()
        features = conv2d(stages[-1] + whole[..., None, None], weights[f"out{_STAGES - 1}"], weights["bias"])
        for stage, values in reversed(list(enumerate(stages[:-1]))):
            features = _enlarged(features, values) + conv2d(values, weights[f"out{stage}"])
        return features.movedim(1, 3).contiguous()
