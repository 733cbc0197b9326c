"""Products in float32, for networks that the fused MLP cannot run."""

import torch
from torch import Tensor

_LEAST_WORK = 2**22  # multiplications; less would not pay for oneDNN's set-up
_ROW_MULTIPLE = 128  # oneDNN compiles for each new shape


def batched_product(values: Tensor, matrices: Tensor) -> Tensor:
    """`torch.bmm`. On AMD's CPUs its library runs at half the speed of oneDNN, which a 1×1 convolution reaches."""
    (batch, rows, inputs), outputs = values.shape, matrices.shape[2]
    suits = values.device.type == "cpu" and values.dtype == torch.float32 and rows % _ROW_MULTIPLE == 0
    if not (suits and values.numel() * outputs >= _LEAST_WORK and torch.backends.mkldnn.is_available()):
        return torch.bmm(values, matrices)
    picture = values.transpose(0, 1).reshape(1, rows, 1, -1).permute(0, 3, 1, 2)
    filters = matrices.mT.reshape(-1, inputs, 1, 1)
    result = torch.mkldnn_convolution(picture, filters, None, (0, 0), (1, 1), (1, 1), batch)
    return result.permute(0, 2, 3, 1).reshape(rows, batch, outputs).transpose(0, 1)


def padded_rows(count: int) -> int:
    """The next number of rows that `batched_product` is fast for."""
    return count + -count % _ROW_MULTIPLE
