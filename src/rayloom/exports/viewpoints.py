"""Choosing which training cameras look at a region, and at what size, so that the work is bounded for any capture."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rayloom.exports.region import Region
from rayloom.geometry.cameras import Array, Camera
from rayloom.geometry.rays import pixels_of
from rayloom.geometry.space import Space

_MOST_VIEWS, _MOST_RAYS = 400, 32_000_000

_WHOLE_VIEWS = 64  # the budget is enough for this many views of the whole region
_PIXELS_PER_CELL = 1.2  # along each side of a picture
_LARGEST_VIEW = 2  # in whole views
_SMALLEST_SIDE = 32
_PROBES = 9  # along each side of the region


class _Window(NamedTuple):
    """The part of a picture that shows the region, and how many pixels it needs to tell the cells apart."""

    camera: Camera
    pixels: float


def viewpoints(cameras: Sequence[Camera], space: Space, region: Region, resolution: int) -> list[Camera]:
    """Well-spread cameras, cut to the region and resized.

    Cameras that each see all of it are few and large. Those that see a small part, as a drone's do, are many and small.
    """
    whole = (_PIXELS_PER_CELL * resolution) ** 2
    budget, probes = min(_WHOLE_VIEWS * whole, _MOST_RAYS), region.sample(_PROBES)
    pixel = region.side / resolution / _PIXELS_PER_CELL
    seeing = filter(None, (_window(camera, probes - space.normalise(camera.position), pixel) for camera in cameras))
    windows = [_Window(camera, float(np.clip(pixels, _SMALLEST_SIDE**2, whole))) for camera, pixels in seeing]
    chosen, spent = [], 0.0
    for index in itertools.islice(in_spread_order([window.camera for window in windows]), _MOST_VIEWS):
        if spent >= budget:
            break
        chosen.append(windows[index])
        spent += windows[index].pixels
    return [with_pixels(camera, min(pixels * budget / spent, _LARGEST_VIEW * whole)) for camera, pixels in chosen]


def _window(camera: Camera, offsets: Array, pixel: float) -> _Window | None:
    """From the offsets of points throughout the region, and the width that a pixel should have there."""
    places, size = pixels_of(camera, offsets), np.array([camera.width, camera.height])
    shown = ~np.isnan(places[:, 0])
    if not shown.any():
        return None
    low, high = np.zeros(2), size
    if shown.all() and camera.lens == "perspective":  # otherwise the region may wrap around the lens
        low, high = np.floor(places.min(0)).clip(0, size), np.ceil(places.max(0)).clip(0, size)
    width, height = (int(side) for side in high - low)
    if min(width, height) < 1:
        return None
    within = ((places >= 0) & (places <= size)).all(1)
    distance = np.median(np.linalg.norm(offsets[within if within.any() else shown], axis=1))
    cut = replace(camera, width=width, height=height, cx=camera.cx - low[0], cy=camera.cy - low[1])
    return _Window(cut, width * height / (camera.fx * camera.fy) * (distance / pixel) ** 2)


def in_spread_order(cameras: Sequence[Camera]) -> Iterator[int]:
    """Each next camera is the one that differs most from those before it, in place and in direction."""
    if not cameras:
        return
    positions = np.array([camera.position - cameras[0].position for camera in cameras])
    spread = np.linalg.norm(positions.std(0)) or 1
    traits = np.column_stack([positions / spread, [camera.forward for camera in cameras]])
    gaps = np.full(len(cameras), np.inf)
    for _ in cameras:
        yield (index := int(gaps.argmax()))
        gaps = np.minimum(gaps, np.linalg.norm(traits - traits[index], axis=1))
        gaps[index] = -1


def with_pixels(camera: Camera, pixels: float) -> Camera:
    scale = math.sqrt(pixels / (camera.width * camera.height))
    return camera.resized(max(2, round(camera.width * scale)), max(2, round(camera.height * scale)))
