"""A folder of captures of one kind of thing, as one capture whose views say which member they show."""

import itertools
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rayloom.captures import checks
from rayloom.captures.capture import Capture, View
from rayloom.captures.finding import list_folders
from rayloom.errors import RayloomError
from rayloom.geometry.gaze import poses_of, subject

MAX_VIEWS = 1_000_000

_SPLIT = re.compile(r"(?:^|[_\-. ])(train|val|test)(?:ing|idation)?(?:$|[_\-. ])", re.IGNORECASE)
_DEEPEST_SPLIT = 2  # SRN has chairs_train/chairs_2.0_train
_MOST_NOTES = 3
_STRAY = 4  # times the usual distance


def find_members(folder: Path, is_capture: Callable[[Path], bool], depth: int = 0) -> Iterator[tuple[Path, bool]]:
    """The folders in it, and in those that are named as splits; each with whether it is a capture."""
    for entry in list_folders(folder):
        if not (found := is_capture(entry)) and depth < _DEEPEST_SPLIT and _SPLIT.search(entry.name):
            yield from find_members(entry, is_capture, depth + 1)
        else:
            yield entry, found


def _split(member: Path) -> str:
    matches = (_SPLIT.search(name) for name in member.parts[:-1])
    return next((match[1].lower() for match in matches if match), "train")


def read_family(folder: Path, folders: Mapping[Path, bool], load: Callable[[Path], Capture]) -> Capture:
    """Members in a test folder are held out, or failing that those in a validation folder."""
    members = [each for each, is_capture in folders.items() if is_capture]
    splits = {member: _split(member.relative_to(folder)) for member in members}
    held_out = "test" if "test" in splits.values() else "val"
    views, formats, notes = list[View](), Counter[str](), list[str]()
    for member in (each for each, split in splits.items() if split in ("train", held_out)):
        capture, name = load(member), member.relative_to(folder).as_posix()
        views += [_in_family(view, name, held_out=splits[member] == held_out) for view in capture.views]
        notes += [f"{name}: {note}" for note in capture.notes]
        formats[capture.format] += 1
        if len(views) > MAX_VIEWS:
            raise RayloomError(f"{folder}: has too many images; keep at most {MAX_VIEWS:,} in a folder of captures")
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"there are {len(notes) - _MOST_NOTES} more such notes"]
    if skipped := [each.relative_to(folder).as_posix() for each, is_capture in folders.items() if not is_capture]:
        notes.append(f"{len(skipped)} folders have no camera file and were skipped, such as {skipped[0]}")
    if unused := len(members) - formats.total():
        notes.append(f"{unused} captures for validation are not used, because there are some for testing")
    return Capture(folder, f"folder of {formats.most_common(1)[0][0]}", tuple(views), tuple(notes))


def _in_family(view: View, member: str, *, held_out: bool) -> View:
    camera = view.camera if view.time is None else replace(view.camera, time=None)
    return replace(
        view, name=f"{member}/{view.name}", camera=camera, held_out=held_out or view.held_out, depth=None, member=member
    )


def by_member(views: Sequence[View]) -> list[list[View]]:
    return [list(group) for _, group in itertools.groupby(views, lambda view: view.member)]


def check_one_world(family: Capture) -> None:
    """A member belongs if its cameras look at the family's subject from the usual distance, or else stand where the
    others' do. Poses that were recovered for each member alone do neither, and would teach a prior nothing."""
    members = by_member(family.views)
    poses = [poses_of([view.camera for view in views]) for views in members]
    places = [each[:, :3, 3] for each in poses]
    middles, spreads = np.array([each.mean(0) for each in places]), np.array([each.std(0).sum() for each in places])
    usual = np.median(spreads)
    belongs = np.linalg.norm(middles - np.median(middles, 0), axis=1) <= _STRAY * usual
    belongs &= spreads <= _STRAY * usual
    if not usual:  # single pictures, or cameras that only turn, say nothing of their units
        belongs[:] = True
    elif (centre := subject(family.cameras)) is not None:
        offsets = [np.einsum("nij,ni->nj", each[:, :3, :3], centre - each[:, :3, 3]) for each in poses]
        aside, depth = np.array([(np.median(np.hypot(*e.T[:2])), np.median(e[:, 2])) for e in offsets]).T
        belongs = (aside < depth / 2) & (depth < _STRAY * np.median(depth)) & (depth > np.median(depth) / _STRAY)
    if not belongs.all():
        raise RayloomError(
            f"{family.source / (members[int(belongs.argmin())][0].member or '')}: has another origin or unit than the "
            "other captures; centre and scale all of them alike"
        )


def fingerprint(views: Sequence[View]) -> int:
    """Tells a member from others, wherever it is moved and whatever it is called."""
    image = next((view for view in views if not view.held_out), views[0]).image
    with checks.reading(image, checks.MAX_DATA_BYTES):
        return zlib.crc32(image.read_bytes())
