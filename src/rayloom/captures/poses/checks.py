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
from rayloom.geometry.cameras import Array, Camera

REACH = 3  # shots this close in a sequence are neighbours

_NEARLY_BEST, _STRONG = 0.8, 0.6  # of the strength of a shot's best overlap
_TRUST_IN_ORDER, _TRUST_IN_FILM = 2, 3  # how many times an overlap of neighbours counts
_MIN_SEAM_STRENGTH = 10
_MIN_WITNESSES = 8
_CELLS = 16  # a side
_MAX_MISS = np.radians(2)  # between a feature's ray and the point of its match; right poses give a twentieth of it
_MAX_DISAGREEMENT = np.radians(30)  # one pair's own rotation is a rough one
_LEAP = np.radians(60)
_MIN_PARALLAX = 0.002  # of the picture's longer side
# Focal lengths in longer sides, each with a barrel distortion. With longer ones a turn looks like a step sideways.
_LENS_GUESSES = np.array(
    [(focal, 0.0) for focal in np.geomspace(0.35, 2, 24)]
    + [(focal, barrel) for focal in np.geomspace(0.35, 0.9, 12) for barrel in (-0.06, 0.06, 0.12, 0.2, 0.3)]
)


@dataclass(frozen=True)
class Overlap:
    """What two shots have in common.

    Attributes:
        features: (matches, 2) indices of the features that agree with one motion of the camera.
        rotation: (3, 3) from the first camera's axes to the second's, by these matches alone.
        strength: how much of the pictures the matches cover; see `coverage`.
    """

    features: NDArray[np.uint32]
    rotation: Array
    strength: int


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
    """Which shots were taken side by side, by the strength of their overlaps and by their order if they have one.

    The most trusted pairs that hold all shots together form a tree. A cut, or a walk to the other side, is no edge of
    it even if it matches by chance, because stronger pairs join its two ends another way.

    Attributes:
        pairs: the tree, and the neighbours that agree with it. A repeating subject is least likely to have made these.
        seams: the edges of the tree that poses must agree with.
    """

    def __init__(self, overlaps: Overlaps, count: int, *, filmed: bool = False) -> None:
        strengths = np.zeros((count, count), np.float32)
        for (a, b), overlap in overlaps.items():
            strengths[a, b] = strengths[b, a] = overlap.strength
        best = strengths.max(axis=1)
        successive = np.maximum(*(np.pad(strengths.diagonal(1), side) for side in ((0, 1), (1, 0))))
        self.ordered = filmed or bool(np.mean(successive > _NEARLY_BEST * best) > 0.5)
        in_order = {(a, b) for a, b in overlaps if self.ordered and b - a <= REACH}
        bonus = _TRUST_IN_FILM if filmed else _TRUST_IN_ORDER
        self._overlaps, self._count = overlaps, count
        self._ranked = sorted(overlaps, key=lambda pair: -overlaps[pair].strength * (bonus if pair in in_order else 1))

        tree, consistent = self._grown([])
        self.pairs = tree | (consistent & (in_order or most_alike(strengths, REACH, set())))
        strong = {pair for pair in tree if strengths[pair] >= _STRONG * best[list(pair)].min()}
        self.seams = {pair for pair in strong | (tree & in_order) if strengths[pair] >= _MIN_SEAM_STRENGTH}

    def strays(self, model: Model) -> set[int]:
        """Shots that are misplaced alone: at odds with several neighbours, and in agreement with none."""
        verdicts = defaultdict(list)
        for pair in self.pairs:
            if (torn := _is_torn(model, pair, self._overlaps[pair])) is not None:
                for index in pair:
                    verdicts[index].append(torn)
        return {index for index, torn in verdicts.items() if all(torn) and len(torn) > 1}

    def tears(self, model: Model) -> list[Pair]:
        """The neighbours that the poses part, although their pictures join them."""
        # Mappers often drop the shots at a tear. Those are turned as their seams say, to carry the check across.
        axes = {index: shot.camera.pose[:3, :3] for index, shot in model.items()}
        while loose := sorted((a, b) for a, b in self.seams if (a in axes) != (b in axes)):
            for a, b in loose:
                if b not in axes:
                    axes[b] = axes[a] @ self._overlaps[a, b].rotation.T
                axes.setdefault(a, axes[b] @ self._overlaps[a, b].rotation)

        def is_torn(a: int, b: int) -> bool:
            by_points = _is_torn(model, (a, b), self._overlaps[a, b])
            return (
                _angle(axes[a] @ self._overlaps[a, b].rotation.T @ axes[b].T) > _LEAP
                if by_points is None
                else by_points
            )

        return sorted((a, b) for a, b in self.seams if a in axes and is_torn(a, b))

    def agreeing(self, pieces: Sequence[Model]) -> set[Pair]:
        """`pairs`, and all others whose own rotation is that of the pieces' poses."""
        return self.pairs | self._grown(pieces)[1]

    def _grown(self, pieces: Sequence[Model]) -> tuple[set[Pair], set[Pair]]:
        """Kruskal's tree over pieces and loose shots, and all pairs that agree with the rotations along it."""
        piece, axes = np.arange(self._count) + len(pieces), np.tile(np.eye(3), (self._count, 1, 1))
        for number, model in enumerate(pieces):
            for index, placed in model.items():
                piece[index], axes[index] = number, placed.camera.pose[:3, :3]
        tree, closing = set(), set()
        for a, b in self._ranked:
            correction = axes[a] @ self._overlaps[a, b].rotation.T @ axes[b].T  # turns b's world into a's
            if piece[a] != piece[b]:
                joined = piece == piece[b]
                piece[joined], axes[joined] = piece[a], correction @ axes[joined]
                tree.add((a, b))
            elif _angle(correction) < _MAX_DISAGREEMENT:
                closing.add((a, b))
        return tree, tree | closing


def coverage(positions: Array) -> int:
    """How many cells of a grid hold a match, given (matches, 2) shares of a picture's width and height.

    A look-alike can have more matches than a true neighbour, but only the neighbour's lie in the background too.
    """
    return len(np.unique((positions * _CELLS).astype(int) @ (1, _CELLS)))


def leaps(model: Model) -> list[Pair]:
    """Successive shots that face very different ways."""
    return [pair for pair in itertools.pairwise(sorted(model)) if _turn(model, *pair) > _LEAP]


def stands_still(matches: Mapping[Pair, NDArray[np.uint32]], pixels: Sequence[Array]) -> bool:
    """Whether turning the camera explains the matches of most shots. `pixels` are from the centre, in longer sides."""
    parallaxes = defaultdict(list)
    for (a, b), features in matches.items():
        some = features[:: len(features) // 48 + 1]
        parallax = _parallax(pixels[a][some[:, 0]], pixels[b][some[:, 1]])
        parallaxes[a].append(parallax)
        parallaxes[b].append(parallax)
    return bool(np.median([np.percentile(each, 75) for each in parallaxes.values()]) < _MIN_PARALLAX)


def _parallax(first: Array, second: Array) -> float:
    """The median shift that the best turn leaves unexplained, through the lens that leaves least."""
    focals, barrels = _LENS_GUESSES.T[..., None]
    pixels = np.stack([first, second])[:, None]
    rays = np.empty((2, len(focals), len(first), 3))
    rays[..., :2], rays[..., 2] = pixels, focals - barrels * np.square(pixels).sum(axis=-1) / focals
    before, after = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
    left, _, right = np.linalg.svd(before.swapaxes(1, 2) @ after)
    return float(np.median(np.linalg.norm(before @ left @ right - after, axis=-1) * focals, axis=1).min())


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
