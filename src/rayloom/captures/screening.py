"""Faults that no single file shows: a stray camera, depth in another unit than the poses, and a folded scene."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rayloom.captures.capture import Capture, View
from rayloom.captures.depth_scale import depth_scale
from rayloom.captures.family import check_one_world

_SMALL_TURN, _LEAP = np.radians(20), np.radians(100)
_MOST_PAIRS, _THUMBNAIL_SIDE = 8, 24
_ALIKE = 1.3  # times the usual difference between successive pictures
_STRAY, _MOST_STRAYS = 12, 0.1  # times as far from the cameras' middle as all but that share of them


def screened(capture: Capture) -> Capture:
    """The capture as it should be trained on, with notes on what was changed or seems wrong."""
    if capture.members:
        check_one_world(capture)
        return capture
    capture.points()  # adds a note if they are damaged
    capture = _with_fitting_depth(_without_strays(capture))
    return replace(capture, notes=(*capture.notes, *fold_notes(capture.views)))


def _without_strays(capture: Capture) -> Capture:
    """A failed registration can put a camera anywhere, and the space would stretch to hold it."""
    if len(views := capture.training) < 1 / _MOST_STRAYS:
        return capture
    positions = np.array([view.camera.position for view in views])
    distances = np.linalg.norm(positions - np.median(positions, axis=0), axis=1)
    usual = np.quantile(distances, 1 - _MOST_STRAYS, method="lower")
    strays = {view.name for view, distance in zip(views, distances, strict=True) if distance > _STRAY * usual > 0}
    if not strays:
        return capture
    note = f"{len(strays)} cameras lie far from all the others and were skipped, such as that of {min(strays)}"
    return replace(capture, views=tuple(v for v in capture.views if v.name not in strays), notes=(*capture.notes, note))


def _with_fitting_depth(capture: Capture) -> Capture:
    if (scale := depth_scale(capture.training)) == 1:
        return capture
    if scale is None:
        note = "the depth maps fit the poses at no scale, and are not used"
    else:
        note = f"the depth maps are in another unit than the poses, and were multiplied by {scale:.3g}"
    views = (
        replace(view, depth=replace(view.depth, unit=view.depth.unit * scale) if view.depth and scale else None)
        for view in capture.views
    )
    return replace(capture, views=tuple(views), notes=(*capture.notes, note))


def fold_notes(views: Sequence[View]) -> list[str]:
    """A subject that repeats itself folds other programs' poses.

    In a smooth sequence, a camera cannot leap to the far side while its picture hardly changes.
    """
    pairs = list(itertools.pairwise(sorted(views, key=lambda view: view.name)))
    pairs = [pair for pair in pairs if (pair[0].time or 0) <= (pair[1].time or 0)]  # or else another camera begins
    turns = np.array([_turn(*pair) for pair in pairs])
    if len(pairs) < _MOST_PAIRS or np.percentile(turns, 75) > _SMALL_TURN or turns.max() < _LEAP:
        return []
    usual = np.median([_difference(*pair) for pair in pairs[:: len(pairs) // _MOST_PAIRS]])
    leaps = (pairs[index] for index in np.flatnonzero(turns > _LEAP)[:_MOST_PAIRS])
    return [
        f"{first.name} and {second.name} look alike, but their cameras are {np.degrees(_turn(first, second)):.0f}° "
        "apart; the scene may come out folded, and `rayloom poses` on the images would mend that"
        for first, second in leaps
        if _difference(first, second) < _ALIKE * usual
    ][:1]


def _turn(first: View, second: View) -> float:
    """Of the optical axis: a drone that turns round at the end of a row still looks down."""
    return float(np.arccos(np.clip(first.camera.forward @ second.camera.forward, -1, 1)))


def _difference(*views: View) -> float:
    first, second = (replace(v, camera=v.camera.resized(_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)).read() for v in views)
    return float(np.abs(first.astype(int) - second).mean())
