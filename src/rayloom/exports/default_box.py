"""Which part of a scene is meshed when the user names none."""

import itertools

import numpy as np
from numpy.typing import NDArray

from rayloom.exports.viewpoints import in_spread_order, with_pixels
from rayloom.geometry.boxes import Box
from rayloom.geometry.rays import camera_rays
from rayloom.progress import log
from rayloom.scene.scene import Scene

_SURVEY_VIEWS, _SURVEY_PIXELS = 32, 32 * 32
_LEAST_INNER_SHARE = 0.25  # of all that the cameras see
_GROWN_SHARE = 0.8  # the rest is too far away for its depth to be known well


def default_box(scene: Scene) -> Box:
    """The inner box. It grows if what the cameras see lies beyond it, as when they all face one way."""
    space, growth = scene.space, 1.0
    if not space.bounded:
        norms = _norms_of_hits(scene)
        if len(norms) and (space.kind == "forward-facing" or (norms <= 1).mean() < _LEAST_INNER_SHARE):
            growth = max(1.0, float(np.quantile(norms, _GROWN_SHARE)))
        corners = space.denormalise([[-growth], [growth]])
        log.info(
            "the scene is unbounded, so only %s is exported: --crop %s; change that for another part",
            "its inner box" if growth == 1 else "a box around most of what the cameras see",
            " ".join(f"{value:.{space.decimals}f}" for value in corners.flat),
        )
    return Box(space.centre, [2 * growth * space.radius] * 3)


def _norms_of_hits(scene: Scene) -> NDArray[np.float32]:
    """For a sample of what the cameras see, the half-width of the smallest box that holds each point."""
    cameras, norms = scene.history.viewpoints, [np.empty(0, np.float32)]
    for index in itertools.islice(in_spread_order(cameras), _SURVEY_VIEWS):
        rays = camera_rays(with_pixels(cameras[index], _SURVEY_PIXELS), scene.device, scene.space)
        found = (rays.origin + scene.trace(rays).distance[:, None] * rays.direction).abs().amax(1)
        norms.append(found[found.isfinite() & (rays.footprint > 0)].cpu().numpy())
    return np.concatenate(norms)
