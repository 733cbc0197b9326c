"""Whether recovered poses can be believed.

A subject that repeats itself matches its own far side, and the mappers then fold the scene with no rise in their
reprojection error. The fold shows where it ends: as a tear between two shots whose pictures are nearly the same.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rayloom.captures.poses.pairs import Pair, most_alike
from rayloom.geometry.cameras import Camera

Array = NDArray[np.float64]

REACH = 3  # shots this close in a sequence are neighbours

_STRONG_IN_SEQUENCE = 0.4  # of the matches that the two shots have with their other neighbours
_STRONG_IN_SET = 0.7  # of the matches that each of the two has with its best partner
_MIN_WITNESSES = 8
_MAX_MISS = np.radians(2)  # between a feature's ray and the point of its match; right poses give a twentieth of it
_MAX_DISAGREEMENT = np.radians(30)  # one pair's own rotation is a rough one
_LEAP = np.radians(60)
_MIN_PARALLAX = 0.002  # of the picture's longer side
_FOCAL_GUESSES = np.geomspace(0.35, 2, 24)  # of the longer side; with longer ones a turn looks like a step sideways


@dataclass(frozen=True)
class Overlap:
    """What two shots have in common.

    Attributes:
        features: (matches, 2) indices of the features that agree with one motion of the camera.
        rotation: (3, 3) from the first camera's axes to the second's, by these matches alone.
    """

    features: NDArray[np.uint32]
    rotation: Array


@dataclass(frozen=True)
class Placed:
    """A registered shot.

    Attributes:
        rays: (features, 3) unit directions in the world.
        points: (features, 3) where each feature was triangulated; NaN if it was not.
    """

    camera: Camera
    rays: Array
    points: Array


Overlaps = Mapping[Pair, Overlap]
Model = Mapping[int, Placed]


class Neighbourhood:
    """Which shots were taken side by side: by their order if they have one, or else by the number of their matches.

    Attributes:
        pairs: the overlaps of neighbours, which a repeating subject is least likely to have made.
        seams: those so strong that poses must agree with them. A cut, or a walk to the other side, makes none.
    """

    def __init__(self, overlaps: Overlaps, count: int) -> None:
        self._overlaps, self._matches = overlaps, np.zeros((count, count), np.float32)
        for (a, b), overlap in overlaps.items():
            self._matches[a, b] = self._matches[b, a] = len(overlap.features)
        best = self._matches.max(axis=1)
        near = np.tril(np.triu(self._matches, -REACH), REACH).max(axis=1)
        beside = np.maximum(*(np.pad(self._matches.diagonal(1), side) for side in ((0, 1), (1, 0))))
        self.ordered = bool(np.mean((near == best) & (beside > _STRONG_IN_SET * best)) > 0.5)
        if self.ordered:
            self.pairs = {(a, b) for a, b in overlaps if b - a <= REACH}
            self.seams = {pair for pair in self.pairs if self._is_strong_in_sequence(*pair)}
        else:
            self.pairs = most_alike(self._matches, REACH, set()) & overlaps.keys()
            self.seams = {(a, b) for a, b in self.pairs if self._matches[a, b] >= _STRONG_IN_SET * best[[a, b]].max()}

    def _is_strong_in_sequence(self, a: int, b: int) -> bool:
        outer = [self._matches[c, c + b - a] for c in (2 * a - b, b) if 0 <= c < len(self._matches) - (b - a)]
        return bool(self._matches[a, b] >= _STRONG_IN_SEQUENCE * min(filter(None, outer), default=0))

    def strays(self, model: Model) -> set[int]:
        """Shots that are misplaced alone: at odds with several seams, and in agreement with none."""
        verdicts = defaultdict(list)
        for pair in self.seams:
            if (torn := _is_torn(model, pair, self._overlaps[pair])) is not None:
                for index in pair:
                    verdicts[index].append(torn)
        return {index for index, torn in verdicts.items() if all(torn) and len(torn) > 1}

    def tears(self, model: Model) -> list[Pair]:
        """The neighbours that the poses part, although their pictures join them."""
        if not self.ordered:
            return sorted(pair for pair in self.seams if _is_torn(model, pair, self._overlaps[pair]))
        return [pair for pair in itertools.pairwise(sorted(model)) if self._is_torn_in_sequence(model, *pair)]

    def _is_torn_in_sequence(self, model: Model, a: int, b: int) -> bool:
        if (a, b) in self.seams and (torn := _is_torn(model, (a, b), self._overlaps[a, b])) is not None:
            return torn
        # Mappers often drop the shots at a tear, but those still say how far the camera can have turned.
        steps = list(itertools.pairwise(range(a, b + 1)))
        if not self.seams.issuperset(steps):
            return False
        return _turn(model, a, b) > _LEAP + sum(_angle(self._overlaps[step].rotation) for step in steps)


def leaps(model: Model) -> list[Pair]:
    """Successive shots that face very different ways."""
    return [pair for pair in itertools.pairwise(sorted(model)) if _turn(model, *pair) > _LEAP]


def agreeing(overlaps: Overlaps, pieces: Sequence[Model], count: int) -> set[Pair]:
    """The pairs whose own rotation is that of the pieces' poses. Pieces are joined by their strongest pair."""
    piece, axes = np.arange(count) + len(pieces), np.tile(np.eye(3), (count, 1, 1))
    for number, model in enumerate(pieces):
        for index, placed in model.items():
            piece[index], axes[index] = number, placed.camera.pose[:3, :3]
    kept = set()
    for (a, b), overlap in sorted(overlaps.items(), key=lambda item: -len(item[1].features)):
        correction = axes[a] @ overlap.rotation.T @ axes[b].T  # turns the world of `b` into that of `a`
        if piece[a] != piece[b]:
            joined = piece == piece[b]
            piece[joined], axes[joined] = piece[a], correction @ axes[joined]
        elif _angle(correction) > _MAX_DISAGREEMENT:
            continue
        kept.add((a, b))
    return kept


def stands_still(matches: Mapping[Pair, NDArray[np.uint32]], pixels: Sequence[Array]) -> bool:
    """Whether turning the camera explains the matches of most shots. `pixels` are from the centre, in longer sides."""
    parallaxes = defaultdict(list)
    for (a, b), features in matches.items():
        some = features[:: len(features) // 64 + 1]
        parallax = _parallax(pixels[a][some[:, 0]], pixels[b][some[:, 1]])
        parallaxes[a].append(parallax)
        parallaxes[b].append(parallax)
    return bool(np.median([np.percentile(each, 75) for each in parallaxes.values()]) < _MIN_PARALLAX)


def _parallax(first: Array, second: Array) -> float:
    """The median shift that the best turn leaves unexplained, at the focal length that leaves least."""
    rays = np.empty((2, len(_FOCAL_GUESSES), len(first), 3))
    rays[..., :2], rays[..., 2] = np.stack([first, second])[:, None], _FOCAL_GUESSES[:, None]
    before, after = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
    left, _, right = np.linalg.svd(before.swapaxes(1, 2) @ after)
    misses = np.linalg.norm(before @ left @ right - after, axis=-1)
    return float((np.median(misses, axis=1) * _FOCAL_GUESSES).min())


def _is_torn(model: Model, pair: Pair, overlap: Overlap) -> bool | None:
    """Whether the points of each shot's features miss the rays of their matches. None if there are too few to say."""
    if not all(index in model for index in pair):
        return None
    ends, cosines = [(model[index], features) for index, features in zip(pair, overlap.features.T, strict=True)], []
    for (owner, own), (viewer, matched) in (ends, ends[::-1]):
        offsets = owner.points[own] - viewer.camera.position
        cosines.append((offsets * viewer.rays[matched]).sum(axis=1) / np.linalg.norm(offsets, axis=1))
    known = (both := np.concatenate(cosines))[np.isfinite(both)]
    return bool(np.median(known) < np.cos(_MAX_MISS)) if len(known) >= _MIN_WITNESSES else None


def _turn(model: Model, a: int, b: int) -> float:
    return _angle(model[a].camera.pose[:3, :3].T @ model[b].camera.pose[:3, :3])


def _angle(rotation: Array) -> float:
    return float(np.arccos(np.clip((np.trace(rotation) - 1) / 2, -1, 1)))
