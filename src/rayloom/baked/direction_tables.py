"""A learned function of the direction, tabulated on the same unfolded square as a sky."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rayloom.baked.sky import every_direction, unfolded
from rayloom.compute.language import Buffer, Vector, function
from rayloom.encodings.textures import bilinear, square_at
from rayloom.scene.model_file import expect
from rayloom.training.settings import setting

MAX_SIDE = 1024


def side_setting() -> int:
    return setting(256, 2, MAX_SIDE, "entries across the table of directions")


class DirectionTable(NamedTuple):
    entries: Buffer  # (side², width)
    side: int

    @classmethod
    def of(cls, values: Callable[[Tensor], Tensor], side: int, device: torch.device) -> "DirectionTable":
        return cls(values(every_direction(side, device)).half(), side)

    def tensors(self) -> dict[str, Tensor]:
        return {"directions": self.entries.view(self.side, self.side, -1)}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], width: int, device: torch.device) -> "DirectionTable":
        if not 2 <= (side := tensors["directions"].shape[0]) <= MAX_SIDE:
            raise ValueError("its table of directions is out of range")
        return cls(expect(tensors, "directions", side, side, width).to(device, torch.float16).view(-1, width), side)


@function
def look_up(table: DirectionTable, direction: Vector) -> Vector:
    return bilinear(table.entries, 0, square_at(unfolded(direction), table.side, table.side))
