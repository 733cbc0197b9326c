"""Recovering the camera poses of photographs or a video, and keeping them for the next run."""

import hashlib
import os
import sys
import time
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rayloom.captures import checks
from rayloom.captures.capture import Capture
from rayloom.captures.load import load_capture
from rayloom.captures.poses import folder, shots
from rayloom.captures.poses.levelling import levelled
from rayloom.captures.poses.worker import Job, Solution, solve_apart
from rayloom.captures.transforms_writer import write_transforms
from rayloom.compute import cache, threads
from rayloom.errors import RayloomError
from rayloom.files import FilePath, check_free
from rayloom.progress import Progress, silent

_NAMES_IN_A_NOTE = 10
_SAMPLES, _SAMPLE_BYTES = 8, 8192


@dataclass(frozen=True)
class RecoveredPoses:
    """What `recover_poses` did.

    Attributes:
        images: how many were given a pose, and written.
        dropped: the names of the others.
        reprojection_error: the mean, in the images' pixels.
        attempts: how often the scene was mapped.
        notes: one-line messages about what was chosen, dropped or mended.
    """

    images: int
    dropped: tuple[str, ...]
    reprojection_error: float
    attempts: int
    seconds: float
    notes: tuple[str, ...]


def recover_poses(
    source: FilePath, output: FilePath, *, force: bool = False, progress: Progress = silent
) -> RecoveredPoses:
    """Makes the folder `output` a capture, from a video or a folder of photographs.

    Args:
        force: replace an earlier result. Other files are never deleted.
    """
    began, source, output = time.perf_counter(), Path(source), Path(output)
    files = shots.source_files(source)
    fingerprint = _fingerprint(files)
    check_free(output, force=force)
    folder.replaceable(output, files)
    with folder.scratch_for(output) as scratch:
        if source.is_dir():
            taken, notes = shots.from_photographs(source, files), list[str]()
        else:
            taken, notes = shots.from_video(source, scratch, progress)
        solution = solve_apart(Job(source, taken, scratch, threads.count(), filmed=not source.is_dir()), progress)

        finished = scratch / "finished"
        paths = folder.store_images([taken[index] for index in solution.cameras], finished)
        cameras, points = levelled(list(solution.cameras.values()), solution.points)
        write_transforms(finished / folder.CAMERAS, cameras, paths, points=points)
        names = [shot.file.name for shot in taken]
        dropped = tuple(name for index, name in enumerate(names) if index not in solution.cameras)
        notes += _notes(solution, names, dropped)
        seconds = time.perf_counter() - began
        report = RecoveredPoses(len(cameras), dropped, solution.error, solution.attempts, seconds, tuple(notes))
        folder.write_record(finished, source=fingerprint, **asdict(report))
        folder.publish(finished, output, files)
    return report


def posed_capture(source: FilePath, *, progress: Progress = silent) -> Capture:
    """The capture of a video or a folder of photographs, whose poses are recovered once and kept while it is unchanged.

    They are kept beside it as NAME.poses, or in Rayloom's cache directory if that cannot be written. Poses of
    an earlier state are left, since models were trained in their world: new ones go to NAME.poses-2, and so on.
    """
    if capture := kept_capture(source):
        return capture
    beside, cached = (_numbered(place)[-1] for place in _places(Path(source)))
    try:
        check_free(beside, force=False)
        place = beside
    except RayloomError:
        place = cached
    recover_poses(source, place, progress=progress)
    return _loaded(place, f"poses were recovered, and are kept in {place}")


def kept_capture(source: FilePath) -> Capture | None:
    """What `posed_capture` has kept of this source, if that has not changed since. Recovers and writes nothing."""
    fingerprint = _fingerprint(shots.source_files(Path(source)))
    for place in (each for first in _places(Path(source)) for each in _numbered(first)[:-1]):
        record = folder.read_record(place)
        if record.get("source") == fingerprint and all((place / str(name)).is_file() for name in record["files"]):
            return _loaded(place, f"poses were recovered earlier, and read from {place}")
    return None


def _places(source: Path) -> tuple[Path, Path]:
    whole = Path(os.path.abspath(source))  # noqa: PTH100 (a link's poses belong beside the link)
    digest = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:12]
    return whole.parent / f"{whole.name}.poses", cache.directory() / "poses" / f"{whole.name[:40]}-{digest}"


def _numbered(first: Path) -> list[Path]:
    """The places of that name that are taken, and then the next one."""
    places = [first]
    while os.path.lexists(places[-1]):
        places.append(first.with_name(f"{first.name}-{len(places) + 1}"))
    return places


def _fingerprint(files: Sequence[Path]) -> str:
    """Of names, sizes and samples of the contents. Times would change with every copy."""
    digest = hashlib.sha256()
    for file in files:
        with checks.reading(file, sys.maxsize), file.open("rb") as data:
            size = file.stat().st_size
            digest.update(ascii((unicodedata.normalize("NFC", file.name), size)).encode())
            for sample in range(_SAMPLES):
                data.seek(size * sample // _SAMPLES)
                digest.update(data.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _loaded(place: Path, note: str) -> Capture:
    capture = load_capture(place)
    return replace(capture, notes=(note, *folder.read_record(place).get("notes", []), *capture.notes))


def _notes(solution: Solution, names: Sequence[str], dropped: Sequence[str]) -> list[str]:
    notes = []
    if solution.mended:
        places = _some([f"{names[a]} and {names[b]}" for a, b in solution.mended])
        notes.append(
            f"the first poses jumped between {places}, as when a subject repeats itself, and were recovered again"
        )
    if solution.leaps:
        places = _some([f"{names[a]} and {names[b]}" for a, b in solution.leaps])
        notes.append(f"the camera leaps between {places}; unless the video has a cut there, check the scene")
    if dropped:
        notes.append(f"{len(dropped)} of {len(names)} images did not fit the others and were dropped: {_some(dropped)}")
    return notes


def _some(items: Sequence[str]) -> str:
    more = len(items) - _NAMES_IN_A_NOTE
    return ", ".join(items[:_NAMES_IN_A_NOTE]) + (f" and {more} more" if more > 0 else "")
