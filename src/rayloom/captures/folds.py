"""Noticing given poses that fold the scene, as another program's may when the subject repeats itself."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rayloom.captures.capture import View

_SMALL_TURN, _LEAP = np.radians(20), np.radians(100)
_MOST_PAIRS, _THUMBNAIL_SIDE = 8, 24
_ALIKE = 1.3  # times the usual difference between successive pictures


def fold_notes(views: Sequence[View]) -> list[str]:
    """In a smooth sequence, a camera cannot leap to the far side while its picture hardly changes."""
    pairs = list(itertools.pairwise(sorted(views, key=lambda view: view.name)))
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
    trace = np.sum(first.camera.pose[:3, :3] * second.camera.pose[:3, :3])
    return float(np.arccos(np.clip((trace - 1) / 2, -1, 1)))


def _difference(*views: View) -> float:
    first, second = (replace(v, camera=v.camera.resized(_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)).read() for v in views)
    return float(np.abs(first.astype(int) - second).mean())
