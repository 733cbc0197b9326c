"""Captures described by transforms files: Blender's one file for each split, or one `transforms.json`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rayloom.captures.capture import View
from rayloom.captures.finding import ImageFinder, comparable
from rayloom.captures.images import Header, Size, read_header
from rayloom.captures.transforms_file import Entry, read_entries
from rayloom.captures.transforms_writer import write_transforms
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera

__all__ = ["read_blender", "read_blender_cameras", "read_cameras", "read_transforms", "write_transforms"]

_UNSUPPORTED_KEYS = {
    "mask_path": 'masks are not supported; remove "mask_path" to train on whole images',
    "white_transparent": '"white_transparent" is not supported; give the images an alpha channel instead',
    "black_transparent": '"black_transparent" is not supported; give the images an alpha channel instead',
    "from_mitsuba": "Mitsuba's axes are not supported; export the poses with OpenGL's",
}


class _Found(NamedTuple):
    entry: Entry
    image: Path
    held_out: bool


def read_transforms(file: Path) -> tuple[list[View], list[str]]:
    """The views of one transforms file, and notes about them."""
    entries = read_entries(file)
    train, test, val = (_split_list(entries[0], f"{split}_filenames") for split in ("train", "test", "val"))
    names = [comparable(entry.file_path) for entry in entries]
    notes = []
    if unknown := (train | test | val) - set(names):
        notes.append(f"{len(unknown)} names in the split lists match no frame, such as {min(unknown)!r}")
    train = train or set(names) - test - val
    test = test or val or set(names) - train
    if unused := set(names) - train - test:
        notes.append(f"{len(unused)} of {len(names)} frames are in neither the training nor the held-out list")
    listed = [(entry, name not in train) for entry, name in zip(entries, names, strict=True) if name not in unused]
    if both := train & test:
        notes.append(f"{len(both)} images are in both splits, and are only trained on")
    return _views(file, listed, notes)


def read_blender(training_file: Path) -> tuple[list[View], list[str]]:
    """The views of `transforms_train.json`, then as held-out views those of the test file, or else the val file."""
    finder = ImageFinder(training_file.parent)
    listed = [(entry, False) for entry in read_entries(training_file)]
    notes = []
    for file in _held_out_files(training_file):
        entries = read_entries(file)
        if any(finder.find(entry.file_path) for entry in entries):
            listed += [(entry, True) for entry in entries]
            break
        notes.append(f"all {len(entries)} images of {file.name} are missing, so it was skipped")
    return _views(training_file, listed, notes)


def read_cameras(file: Path) -> list[Camera]:
    """Every frame's camera. Where no size is stated it is the frame's image's, or failing that the first image's."""
    entries, finder = read_entries(file), ImageFinder(file.parent)
    sizes: list[Size | None] = []
    for entry in entries:
        needs_image = "file_path" in entry.keys and not ("w" in entry.keys and "h" in entry.keys)
        image = finder.find(entry.file_path) if needs_image else None
        sizes.append(read_header(image).size if image else None)
    first = next(filter(None, sizes), None)
    return [entry.camera(size or first) for entry, size in zip(entries, sizes, strict=True)]


def read_blender_cameras(training_file: Path) -> list[Camera]:
    return [camera for file in [training_file, *_held_out_files(training_file)[:1]] for camera in read_cameras(file)]


def _held_out_files(training_file: Path) -> list[Path]:
    files = (training_file.with_name(f"transforms_{split}.json") for split in ("test", "val"))
    return [file for file in files if file.is_file()]


def _split_list(entry: Entry, key: str) -> set[str]:
    names = entry.keys.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise RayloomError(f'{entry.file}: "{key}" is not a list of names; list the frames\' "file_path" values')
    return {comparable(name) for name in names}


def _views(file: Path, listed: Sequence[tuple[Entry, bool]], notes: list[str]) -> tuple[list[View], list[str]]:
    """Joins each entry, and whether it is held out, with its image."""
    _refuse_moving_scene([entry for entry, _ in listed])
    finder = ImageFinder(file.parent)
    found = [_Found(entry, image, held_out) for entry, held_out in listed if (image := finder.find(entry.file_path))]
    if all(frame.held_out for frame in found):
        example = next((entry.file_path for entry, held_out in listed if not held_out), None)
        if example is None:
            raise RayloomError(f'{file}: its split leaves no frame to train on; list some in "train_filenames"')
        raise RayloomError(
            f"{file}: none of its training images exists, such as {example[-100:]!r}; "
            'put them where "file_path" says, counting from the folder of this file'
        )
    if missing := len(listed) - len(found):
        notes = [f"{missing} of {len(listed)} listed images are missing and were skipped", *notes]
    for frame in found:
        _refuse_unsupported(frame, finder)

    headers = [read_header(frame.image) for frame in found]
    # COLMAP, instant-ngp and nerfstudio ignore orientation tags, so only the stated sizes can show that they apply.
    upright = any(
        header.orientation >= 5 and not _fits(frame.entry.camera(header.size), header.size)
        for frame, header in zip(found, headers, strict=True)
    )
    views = [_view(frame, finder, header, upright) for frame, header in zip(found, headers, strict=True)]
    if ignored := sum(view.orientation != header.orientation for view, header in zip(views, headers, strict=True)):
        notes = [*notes, f"the orientation tags of {ignored} images were ignored: cameras describe the stored pixels"]
    distinct = _distinct(views, file)
    if repeats := len(views) - len(distinct):
        notes = [*notes, f"{repeats} frames repeat an earlier frame and were skipped"]
    return distinct, notes


def _view(frame: _Found, finder: ImageFinder, header: Header, upright: bool) -> View:
    choices = [(header.upright_size, header.orientation), (header.size, 1)]
    for size, orientation in choices if upright else reversed(choices):
        camera = frame.entry.camera(size)
        if _fits(camera, size):
            return View(finder.name(frame.image), camera.resized(*size), frame.image, frame.held_out, orientation)
    raise RayloomError(
        f"{frame.image}: is {header.size[0]}x{header.size[1]}, another aspect ratio than the "
        f"{camera.width}x{camera.height} in {frame.entry.file.name}; use images that are not cropped or rotated"
    )


def _fits(camera: Camera, size: Size) -> bool:
    """Whether one scale takes the camera's size to within a pixel of `size`, as resizing tools round either way."""
    width, height = size
    return abs(width * camera.height - height * camera.width) < max(camera.width + camera.height, width + height)


def _distinct(views: Sequence[View], file: Path) -> list[View]:
    """Keeps each image's first view, so that one in both splits is trained on and never scored."""
    first: dict[str, View] = {}
    for view in views:
        kept = first.setdefault(view.name, view)
        if kept.image != view.image or not np.array_equal(kept.camera.pose, view.camera.pose):
            raise RayloomError(f"{file}: different frames use the image {view.name!r}; give each frame its own")
    return list(first.values())


def _refuse_moving_scene(entries: Sequence[Entry]) -> None:
    times = {time for entry in entries if isinstance(time := entry.keys.get("time"), int | float)}
    if len(times) > 1 and all(0 <= time <= 1 for time in times):  # other values are mere timestamps
        raise RayloomError(f'{entries[0].file}: moving scenes are not supported; remove "time" if this one is still')


def _refuse_unsupported(frame: _Found, finder: ImageFinder) -> None:
    entry, image, _ = frame
    for key, problem in _UNSUPPORTED_KEYS.items():
        if entry.keys.get(key):
            raise entry.error(problem)
    if isinstance(shutter := entry.keys.get("rolling_shutter"), list) and any(shutter):
        raise entry.error('a rolling shutter is not supported; remove "rolling_shutter" to ignore it')
    alphas = (f"{name}.alpha{image.suffix}" for name in (image.name, image.stem))
    for name in (f"dynamic_mask_{image.stem}.png", f"rays_{image.stem}.dat", *alphas):
        if companion := finder.beside(image, name):
            raise RayloomError(f"{companion}: mask, alpha and ray files are not supported; move them away to go on")
