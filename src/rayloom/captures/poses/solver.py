"""From shots to checked poses: match, map, and map again with fewer pairs or the other mapper if that fails."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap

from rayloom.captures.poses import checks, features, mapping, matching, pairs
from rayloom.captures.poses.pairs import Pair
from rayloom.captures.poses.shots import MIN_SHOTS, Shot
from rayloom.captures.poses.worker import Job, Solution
from rayloom.errors import RayloomError
from rayloom.progress import Progress, Status

_PARTNERS = 8  # for each shot, beside its neighbours in the sequence
_PARTNERS_OF_LONELY = 30  # for a shot outside the largest group of overlapping ones
_SATISFYING_SHARE = 0.9  # of that group; with fewer registered, the other mapper has a try
_MIN_DEPTH_ANGLE = 2.0  # degrees

Mapper = Callable[[Path, int], list[pycolmap.Reconstruction]]
Geometries = dict[Pair, pycolmap.TwoViewGeometry]


@dataclass(frozen=True)
class _Attempt:
    """A mapper's pieces, largest first, and the shots and tears of the largest."""

    pieces: list[pycolmap.Reconstruction]
    model: checks.Model
    tears: list[Pair]

    @property
    def merit(self) -> int:
        return 0 if self.tears else len(self.model)


class _Search:
    """Attempts to map one database."""

    def __init__(self, job: Job, database: Path, overlaps: checks.Overlaps, progress: Progress) -> None:
        self._job, self._database, self._progress = job, database, progress
        self._neighbours = checks.Neighbourhood(overlaps, len(job.shots), filmed=job.filmed)
        self.attempts = 0
        self.tears: list[Pair] = []  # of the first attempt that had any

    def unfolded(self, mapper: Mapper, geometries: Geometries) -> _Attempt:
        first = self._attempt(mapper, geometries, geometries, "all pairs")
        if not first.tears:
            return first
        self.tears = self.tears or first.tears
        chain = self._attempt(mapper, geometries, self._neighbours.pairs, "neighbours only")
        if not chain.merit:
            return chain
        # Neighbours alone drift, so that a second round misses the first. Now the true far pairs can be told apart.
        agreeing = self._neighbours.agreeing([mapping.placed(piece) for piece in chain.pieces])
        closed = self._attempt(mapper, geometries, agreeing, "pairs that agree")
        return closed if closed.merit >= _SATISFYING_SHARE * chain.merit else chain

    def _attempt(self, mapper: Mapper, geometries: Geometries, allowed: Collection[Pair], detail: str) -> _Attempt:
        self._progress(Status("mapping", 1 - 0.5**self.attempts, detail))
        self.attempts += 1
        matching.write_geometries(self._database, {pair: geometries[pair] for pair in geometries if pair in allowed})
        pieces = mapper(self._database, self._job.threads)
        if not pieces:
            return _Attempt([], {}, [])
        model = mapping.placed(pieces[0])
        mapping.drop(pieces[0], strays := self._neighbours.strays(model))
        model = {index: shot for index, shot in model.items() if index not in strays}
        return _Attempt(pieces, model, self._neighbours.tears(model))


def solve(job: Job, progress: Progress) -> Solution:
    shots, database = job.shots, job.scratch / "features.db"
    features.extract(shots, database, job.threads, progress)
    matched = _match(job, database, progress)
    reachable = len(pairs.largest_group(matched, len(shots)))
    if reachable < _needed(shots):
        raise _unmatched(job, reachable)
    if _stands_still(database, matched):
        raise _no_depth(job)

    mapping.calibrate(database)
    search = _Search(job, database, matching.overlaps(database, matched), progress)
    best = search.unfolded(mapping.map_globally, matching.read_geometries(database))
    if best.merit < _SATISFYING_SHARE * reachable:
        best = max(best, search.unfolded(mapping.map_incrementally, matched), key=lambda attempt: attempt.merit)
    if best.merit < _needed(shots):
        raise _folded(job, search.tears[0]) if search.tears else _unmatched(job, best.merit)
    piece = best.pieces[0]
    if mapping.depth_angle(piece) < _MIN_DEPTH_ANGLE:
        raise _no_depth(job)
    mapping.polish(piece, job.threads)
    progress(Status("mapping", 1, f"{best.merit} of {len(shots)} images"))

    model = mapping.placed(piece)
    reduction = np.mean([shots[index].size[0] / shot.camera.width for index, shot in model.items()])
    return Solution(
        cameras={index: model[index].camera.resized(*shots[index].size) for index in sorted(model)},
        points=np.array([point.xyz for point in piece.points3D.values()]),
        error=piece.compute_mean_reprojection_error() * float(reduction),
        attempts=search.attempts,
        mended=search.tears,
        leaps=checks.leaps(model) if job.filmed else [],
    )


def _match(job: Job, database: Path, progress: Progress) -> Geometries:
    count = len(job.shots)
    with pycolmap.Database.open(database) as tables:
        likeness = pairs.likeness(lambda index: tables.read_descriptors(index + 1).data, count)
    tried = pairs.in_sequence(count, checks.REACH)
    tried |= pairs.most_alike(likeness, _PARTNERS, tried)
    matching.match(database, tried, job.threads, progress)
    # Many shots from one place are one another's partners, and may need introducing to the rest.
    inside = np.isin(np.arange(count), pairs.largest_group(matching.read_geometries(database), count))
    across = np.where(~inside[:, None] & inside, likeness, -np.inf)
    if further := pairs.most_alike(across, _PARTNERS_OF_LONELY, tried):
        matching.match(database, further, job.threads, progress)
    return matching.read_geometries(database)


def _stands_still(database: Path, matched: Geometries) -> bool:
    """Asked before mapping, since a mapper makes up depths where there is no parallax."""
    cameras, pixels = matching.read_features(database)
    sizes = [np.array([camera.width, camera.height]) for camera in cameras]
    centred = [(each - size / 2) / size.max() for each, size in zip(pixels, sizes, strict=True)]
    return checks.stands_still({pair: geometry.inlier_matches for pair, geometry in matched.items()}, centred)


def _needed(shots: Sequence[Shot]) -> float:
    return max(MIN_SHOTS, len(shots) / 2)


def _unmatched(job: Job, fitting: int) -> RayloomError:
    return RayloomError(
        f"{job.source}: {f'only {fitting}' if fitting > 1 else 'none'} of its {len(job.shots)} images fit together; "
        "take sharp pictures of one still, textured scene, in small steps, so that each shows most of the last"
    )


def _no_depth(job: Job) -> RayloomError:
    return RayloomError(
        f"{job.source}: the camera stands still or only turns on the spot, which shows no depth; "
        "walk around the subject, or step sideways between pictures"
    )


def _folded(job: Job, tear: Pair) -> RayloomError:
    first, second = (job.shots[index].file.name for index in tear)
    return RayloomError(
        f"{job.source}: the poses jump between {first} and {second} even with stricter matching, as when the subject "
        "repeats itself or moves; capture it again in small steps, with distinctive things around it"
    )
