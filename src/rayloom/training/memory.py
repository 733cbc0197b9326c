"""How much memory the training photographs take, and reducing them to fit."""

import itertools
from collections.abc import Sequence

import torch

from rayloom.captures.capture import View
from rayloom.compute import devices
from rayloom.compute.team import SOLO, Team
from rayloom.progress import log

_MOST_BYTES = {"cpu": 4 * 10**9, "cuda": 8 * 10**9}  # the latter keeps a pixel's index within 32 bits
_MOST_SHARE = 1 / 3  # of the device's memory
_COLOUR_BYTES, _DEPTH_BYTES = 4, 2
_WITH_TILES, _OTHER_BYTES = 1.1, {"cpu": 1e9, "cuda": 2.5e9}


def photo_budget(device: torch.device) -> int:
    return min(_MOST_BYTES[device.type], int(_MOST_SHARE * devices.memory(device)))


def photo_bytes(views: Sequence[View], downscale: int = 1) -> int:
    cameras = (view.camera.downscaled(downscale) for view in views)
    each = _COLOUR_BYTES + _DEPTH_BYTES * any(view.has_depth for view in views)
    return each * sum(camera.width * camera.height for camera in cameras)


def downscale_to_fit(views: Sequence[View], budget: int) -> int:
    """The smallest whole factor."""
    least = max(1, int((photo_bytes(views) / budget) ** 0.5))
    return next(factor for factor in itertools.count(least) if photo_bytes(views, factor) <= budget)


def fitted(views: Sequence[View], device: torch.device, team: Team = SOLO) -> Sequence[View]:
    """The views, reduced if they would not fit in the device's budget. No pixel is read."""
    budget = photo_budget(device) * (team.size if devices.is_gpu(device) else team.machines)
    if (factor := int(team.numbers(downscale_to_fit(views, budget), how="max")[0])) == 1:
        return views
    log.warning(
        "the photographs would take %.1f GB, so each side is divided by %d to fit in %.1f GB",
        *(photo_bytes(views) / 1e9, factor, budget / 1e9),
    )
    return [view.downscaled(factor) for view in views]


def training_bytes(photographs: int, device: torch.device) -> float:
    """About the peak of a run with default settings, whose photographs take so many bytes."""
    return _WITH_TILES * photographs + _OTHER_BYTES[device.type]
