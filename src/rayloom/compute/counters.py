"""Counts that stay on the device, so that a graph can change them."""

import torch
from torch import Tensor

from rayloom.compute.kernels import kernel
from rayloom.compute.language import Buffer


def new_span(device: torch.device) -> Tensor:
    """The first row and the end of a launch."""
    return torch.zeros(2, dtype=torch.int32, device=device)


@kernel
def clear_span(_: int, span: Buffer) -> None:
    span[1] = 0


@kernel
def count_up(_: int, counter: Buffer) -> None:
    counter[0] += 1
