"""Captures described by transforms files: Blender's and D-NeRF's one file for each split, or one `transforms.json`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rayloom.captures import checks
from rayloom.captures.capture import PointSource
from rayloom.captures.finding import ImageFinder, comparable
from rayloom.captures.frames import Frame, Listing
from rayloom.captures.layers import DepthMap, Mask
from rayloom.captures.points import check_ply, read_ply
from rayloom.captures.transforms_file import Entry, read_entries
from rayloom.errors import RayloomError

_MILLIMETRE = 1e-3
_TRANSPARENT = {"white_transparent": (255, 255, 255), "black_transparent": (0, 0, 0)}


def read_transforms(file: Path) -> Listing:
    """One file, with the split that its lists of names give."""
    entries, finder = read_entries(file), ImageFinder(file.parent)
    frames, notes = _frames([entries])
    train, test, val = (_split_list(entries[0], f"{split}_filenames") for split in ("train", "test", "val"))
    names = [comparable(frame.listed or "") for frame in frames]
    if unknown := (train | test | val) - set(names):
        notes.append(f"{len(unknown)} names in the split lists match no frame, such as {min(unknown)!r}")
    train = train or set(names) - test - val
    test = test or val or set(names) - train
    if unused := set(names) - train - test:
        notes.append(f"{len(unused)} of {len(names)} frames are in neither the training nor the held-out list")
    if both := train & test:
        notes.append(f"{len(both)} images are in both splits, and are only trained on")
    used = [replace(f, held_out=name not in train) for f, name in zip(frames, names, strict=True) if name not in unused]
    refusal = _refusal(entries)
    if train.isdisjoint(names):
        refusal = f'{file}: its split leaves no frame to train on; list some in "train_filenames"'
    return Listing(
        _format("transforms", frames), file, finder, frames, notes, _points(entries[0], finder), used, refusal
    )


def read_blender(training_file: Path) -> Listing:
    """`transforms_train.json`, then as held-out frames those of the test file, or else the val file."""
    finder, training = ImageFinder(training_file.parent), read_entries(training_file)
    scored: list[Entry] = []
    skipped = []
    for file in (training_file.with_name(f"transforms_{split}.json") for split in ("test", "val")):
        if not scored and file.is_file():
            entries = read_entries(file)
            if any(finder.find(entry.path("file_path") or "") for entry in entries):
                scored = entries
            else:
                skipped.append(entries)
    frames, notes = _frames([training, scored or next(iter(skipped), [])])
    notes += [f"all {len(split)} images of {split[0].file.name} are missing, so it was skipped" for split in skipped]
    used = frames[: len(training)] + [replace(frame, held_out=True) for frame in frames[len(training) :] if scored]
    points, refusal = _points(training[0], finder), _refusal(training + scored)
    return Listing(_format("blender", frames), training_file, finder, frames, notes, points, used, refusal)


def _format(still: str, frames: Sequence[Frame]) -> str:
    return still if frames[0].time is None else "d-nerf"


def _frames(files: Sequence[Sequence[Entry]]) -> tuple[list[Frame], list[str]]:
    """The frames of several files, which have times if any two differ in theirs."""
    stated = {entry.time for entries in files for entry in entries} - {None}
    moving = len(stated) > 1 and all(time is not None and 0 <= time <= 1 for time in stated)
    frames = []
    for entries in files:
        for entry in entries:
            time = entry.index / max(len(entries) - 1, 1) if entry.time is None else entry.time
            frames.append(_frame(entry, time if moving else None))
    ignored = len(stated) > 1 and not moving
    return frames, ['"time" does not stay within 0 to 1, so the scene is taken to be still'] if ignored else []


def _frame(entry: Entry, time: float | None) -> Frame:
    mask, circle = entry.path("mask_path"), None
    if "fisheye_crop_radius" in entry.keys and (circle := entry.number("fisheye_crop_radius")) < 1:
        raise entry.error(f'"fisheye_crop_radius" is {circle:g}; give the usable circle\'s radius in pixels')
    return Frame(
        entry.path("file_path"),
        entry.calibrate,
        states_size="w" in entry.keys and "h" in entry.keys,
        time=time,
        mask=Mask(path=Path(mask)) if mask else None,
        depth=_depth(entry),
        transparent=tuple(colour for key, colour in _TRANSPARENT.items() if entry.flag(key)),
        image_circle=circle,
    )


def _depth(entry: Entry) -> DepthMap | None:
    if listed := entry.path("depth_file_path"):
        return DepthMap(path=Path(listed), unit=_MILLIMETRE, axial=not entry.is_fisheye)
    listed, unit = entry.path("depth_path"), entry.number("integer_depth_scale")
    if listed and unit > 0 and entry.flag("enable_depth_loading", default=True):
        return DepthMap(path=Path(listed), unit=unit, axial=True)
    return None


def _points(entry: Entry, finder: ImageFinder) -> PointSource | None:
    """nerfstudio writes them with "applied_transform" applied, as it has been to the poses."""
    listed = entry.keys.get("ply_file_path")
    if not listed:
        return None
    name = "".join(filter(str.isprintable, str(listed)))  # it may go into a note
    return PointSource(finder.find_file(name) or entry.file.parent / name, read_ply, check_ply)


def _split_list(entry: Entry, key: str) -> set[str]:
    names = entry.keys.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise RayloomError(f'{entry.file}: "{key}" is not a list of names; list the frames\' "file_path" values')
    return {comparable(name) for name in names}


def _refusal(entries: Sequence[Entry]) -> str | None:
    """What would make training wrong, although the cameras can be rendered."""
    for entry in entries:
        if entry.path("file_path") is None:
            return f'{entry.where}: has no "file_path"; give the name of its image'
        if checks.numbers(entry.keys.get("rolling_shutter", 0), '"rolling_shutter"', entry.where).any():
            return f'{entry.where}: a rolling shutter is not supported; remove "rolling_shutter" to ignore it'
    return None
