"""Scores of a picture against a reference. Pictures are (height, width, 3) uint8 tensors, both on one device."""

import importlib
import importlib.util
import math
import sys
import warnings
from contextlib import redirect_stdout
from functools import cache
from pickle import UnpicklingError

import torch
from torch import Tensor

from rayloom.errors import RayloomError

MAX_PSNR = 100.0  # what identical pictures score, since JSON has no infinity

_SSIM_TAPS = 11
_SSIM_SIGMA = 1.5
_SSIM_C1, _SSIM_C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_LPIPS_MIN_SIDE = 16  # VGG halves the picture four times


def to_bytes(rgb: Tensor) -> Tensor:
    """Values from 0 to 1 as the nearest uint8; those outside are clamped."""
    return (rgb.float().clamp(0, 1) * 255).round().to(torch.uint8)


def over_white(rgba: Tensor) -> Tensor:
    """(..., 4) uint8 with straight alpha, blended over white on its sRGB values, as (..., 3) uint8."""
    colour, alpha = rgba[..., :3].float(), rgba[..., 3:] / 255
    return (255 - (255 - colour) * alpha).round().to(torch.uint8)


def psnr(a: Tensor, b: Tensor, kept: Tensor | None = None) -> float:
    """Peak signal-to-noise ratio in decibels, at most `MAX_PSNR`; over the pixels that are `kept`, if given."""
    _check_sizes(a, b, "PSNR", 1)
    if kept is not None:
        a, b = a[kept], b[kept]
    return psnr_of(int((a.int() - b.int()).square().sum()) / (255**2 * max(a.numel(), 1)))


def psnr_of(mean_squared_error: float) -> float:
    """For values from 0 to 1."""
    return min(-10 * math.log10(mean_squared_error), MAX_PSNR) if mean_squared_error else MAX_PSNR


def ssim(a: Tensor, b: Tensor, kept: Tensor | None = None) -> float:
    """Structural similarity (Wang et al. 2004): an 11-tap Gaussian window of sigma 1.5, with no padding.

    With `kept`, each window counts by the share of it that is.
    """
    _check_sizes(a, b, "SSIM", _SSIM_TAPS)
    channels = zip(a.unbind(-1), b.unbind(-1), strict=True)
    windows = torch.stack([_channel_ssim(x.float(), y.float()) for x, y in channels]).mean(0)
    shares = torch.ones_like(windows) if kept is None else _blur(kept.float())
    return float((windows * shares).sum() / shares.sum().clamp(min=1e-9))


def _channel_ssim(x: Tensor, y: Tensor) -> Tensor:
    mean_x, mean_y = _blur(x), _blur(y)
    mean_product, mean_gap = mean_x * mean_y, (mean_x - mean_y).square()
    # Written with var(x - y) = var x + var y - 2 cov, whose terms are small for similar pictures and so keep precision.
    luminance, covariance = 2 * mean_product + _SSIM_C1, 2 * (_blur(x * y) - mean_product) + _SSIM_C2
    gap_variance = _blur((x - y).square()) - mean_gap
    return luminance / (luminance + mean_gap) * covariance / (covariance + gap_variance)


def _blur(plane: Tensor) -> Tensor:
    """Sums shifted copies, because a GPU's convolutions may round to 10 bits, which ruins the variances."""
    weights = [math.exp(-((tap - _SSIM_TAPS // 2) ** 2) / (2 * _SSIM_SIGMA**2)) for tap in range(_SSIM_TAPS)]
    for axis in (0, 1):
        shifted = plane.unfold(axis, _SSIM_TAPS, 1).unbind(-1)
        plane = plane.new_zeros(shifted[0].shape)
        for copy, weight in zip(shifted, weights, strict=True):
            plane.add_(copy, alpha=weight / sum(weights))
    return plane


def lpips_available() -> bool:
    """Whether the extra `lpips` is installed."""
    return importlib.util.find_spec("lpips") is not None


def lpips(a: Tensor, b: Tensor) -> float:
    """Learned perceptual distance (Zhang et al. 2018), version 0.1 with VGG. First use downloads VGG's weights."""
    _check_sizes(a, b, "LPIPS", _LPIPS_MIN_SIDE)
    network = _lpips_network().to(a.device)
    with torch.no_grad():
        return float(network(*(picture.permute(2, 0, 1)[None] / 127.5 - 1 for picture in (a, b))))


@cache
def _lpips_network() -> torch.nn.Module:
    # torch.hub announces downloads on standard output, and lpips calls torchvision in a deprecated way.
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        try:
            package = importlib.import_module("lpips")
        except (ImportError, RuntimeError) as error:  # the second comes from a torchvision built for another torch
            raise RayloomError(
                "LPIPS needs the package lpips and a torchvision that matches torch; run pip install 'rayloom[lpips]'"
            ) from error
        try:
            return package.LPIPS(net="vgg", verbose=False)
        except (OSError, RuntimeError, EOFError, UnpicklingError) as error:
            raise RayloomError(
                f"{torch.hub.get_dir()}: the VGG weights for LPIPS could not be downloaded or read; "
                "connect to the internet, and delete any damaged checkpoints/vgg16-*.pth there"
            ) from error


def _check_sizes(a: Tensor, b: Tensor, metric: str, min_side: int) -> None:
    if a.shape != b.shape or a.shape[2:] != (3,) or {a.dtype, b.dtype} != {torch.uint8}:
        given = " and ".join(f"{tuple(picture.shape)} {picture.dtype}" for picture in (a, b))
        raise ValueError(f"{metric} compares two (height, width, 3) uint8 pictures of one size, not {given}")
    height, width, _ = a.shape
    if min(height, width) < min_side:
        raise RayloomError(f"{metric} needs at least {min_side} pixels a side, not {width}x{height}; downscale less")
