"""Kernels do not check indices, so the building blocks check shapes."""

from torch import Tensor


def rows_of(name: str, tensor: Tensor, width: int) -> Tensor:
    """`tensor` (..., width) as contiguous float32 rows."""
    if tensor.dim() == 0 or tensor.shape[-1] != width:
        raise ValueError(f"{name} must have the shape (..., {width}), not {tuple(tensor.shape)}")
    return tensor.reshape(-1, width).float().contiguous()
