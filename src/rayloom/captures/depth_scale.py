"""Checking depth maps against the poses. Files seldom state their unit, and recovered poses have none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rayloom.captures.capture import View
from rayloom.geometry.cameras import Array, Camera
from rayloom.geometry.rays import camera_rays, pixels_of

_VIEWS, _SIDE, _PICKS = 12, 96, 192  # each view is held against two others, at so many pixels
_WIDEST, _COARSE, _FINE = np.log(1e4), 0.03, 0.002  # of the scale's logarithm
_DEPTH_NOISE, _COLOUR_NOISE = 0.03, 0.15
_CLEARLY_BETTER, _LEAST_CHANGE, _FEWEST_PIXELS, _LEAST_AGREEMENT = 1.3, 0.04, 100, 0.1


class Sketch(NamedTuple):
    """A view in small: for each pixel, its colour, and the offset from the camera of what it shows, or NaN."""

    camera: Camera
    colour: Array
    offset: Array

    @classmethod
    def of(cls, view: View) -> "Sketch":
        camera = view.camera.downscaled(max(view.camera.width / _SIDE, 1))
        small, directions = replace(view, camera=camera), camera_rays(camera).direction.double().numpy()
        if camera.depth_axis is not None:
            directions /= (directions @ camera.depth_axis)[:, None]
        depth = np.array(small.read_depth(), np.float64).reshape(-1, 1)
        return cls(camera, small.read()[..., :3].reshape(-1, 3) / 255, depth * directions)


def depth_scale(views: Sequence[View]) -> float | None:
    """What the depth maps must be multiplied by to fit the poses: 1 unless another scale clearly fits better, and None
    if none fits. Neighbours in name are sure to overlap, and more distant views tell scales apart."""
    views = sorted((view for view in views if view.has_depth), key=lambda view: view.name)
    firsts = range(0, len(views) - 1, -(-len(views) // _VIEWS) or 1)
    indices = {(at, min(at + gap, len(views) - 1)) for at in firsts for gap in (1, 1 + len(views) // _VIEWS)}
    sketches = {at: Sketch.of(views[at]) for at in {at for pair in indices for at in pair}}
    pairs = [(sketches[first], sketches[second]) for first, second in sorted(indices)]
    if not pairs:
        return 1.0

    def search(logs: Array) -> tuple[float, float, float]:
        fits, met = np.sum([_agreement(*pair, np.exp(logs)) for pair in pairs], axis=0)
        return logs[fits.argmax()], fits.max(), met[fits.argmax()]

    rough = search(np.arange(-_WIDEST, _WIDEST, _COARSE))[0]
    best, fit, met = search(rough + np.arange(-2 * _COARSE, 2 * _COARSE, _FINE))
    if met < _FEWEST_PIXELS:
        return 1.0
    if fit < _LEAST_AGREEMENT * met:
        return None
    return float(np.exp(best)) if abs(best) > _LEAST_CHANGE and fit > _CLEARLY_BETTER * search(np.zeros(1))[1] else 1.0


def _agreement(first: Sketch, second: Sketch, scales: Array) -> tuple[Array, Array]:
    """For each scale: how many of some pixels of `first` land on the same distance and colour in `second`, and how
    many land on any. Distance alone would not do, since a flat floor fits at every scale."""
    known = np.flatnonzero(np.isfinite(first.offset[:, 0]))
    picks, camera = np.random.default_rng(0).permutation(known)[:_PICKS], second.camera
    offsets = first.camera.position - camera.position + scales[:, None, None] * first.offset[picks]
    x, y = np.moveaxis(pixels_of(camera, offsets.reshape(-1, 3)).reshape(*offsets.shape[:2], 2), -1, 0)
    inside = (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
    landed = np.where(inside, np.floor(y) * camera.width + np.floor(x), 0).astype(int)
    distances = np.where(inside, np.linalg.norm(second.offset, axis=1)[landed], np.nan) * scales[:, None]
    misfit = ((np.linalg.norm(offsets, axis=-1) / distances - 1) / _DEPTH_NOISE) ** 2
    misfit += np.square((second.colour[landed] - first.colour[picks]) / _COLOUR_NOISE).mean(-1)
    return np.nansum(np.exp(-misfit), axis=1), np.isfinite(misfit).sum(1).astype(np.float64)
