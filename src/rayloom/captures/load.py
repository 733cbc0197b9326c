"""Recognising a capture's format."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rayloom.captures import colmap, llff, metashape, nsvf, transforms
from rayloom.captures.capture import Capture
from rayloom.captures.family import find_members, read_family
from rayloom.captures.finding import image_folders, list_images
from rayloom.captures.frames import Listing, NoImagesError, cameras_of, views_of
from rayloom.errors import RayloomError
from rayloom.files import FilePath
from rayloom.geometry.cameras import Camera

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".mpg", ".mpeg", ".3gp", ".wmv")

_Reader = Callable[[Path], Listing]


class NoPosesError(RayloomError):
    """There are pictures, but no cameras. `pictures` is the video, or the folder that the photographs are in."""

    def __init__(self, pictures: Path) -> None:
        super().__init__(pictures)
        self.pictures = pictures

    def __str__(self) -> str:
        return f"{self.pictures}: has no camera poses; recover them with `rayloom poses`"


class _Format(NamedTuple):
    """`find` takes a folder, and gives the entry that `read` takes."""

    find: Callable[[Path], Path | None]
    read: _Reader


def _entry(name: str) -> Callable[[Path], Path | None]:
    return lambda folder: folder / name if (folder / name).exists() else None


_FORMATS = (  # converted files come before the ones that they were made from, and LLFF's, which loses most, last
    _Format(_entry("transforms_train.json"), transforms.read_blender),
    _Format(_entry("transforms.json"), transforms.read_transforms),
    _Format(nsvf.find_poses, nsvf.read_nsvf),
    _Format(colmap.find_models, colmap.read_colmap),
    _Format(metashape.find_export, metashape.read_metashape),
    _Format(_entry("poses_bounds.npy"), llff.read_llff),
)
_READERS: dict[str, _Reader] = {
    ".json": transforms.read_transforms,
    ".npy": llff.read_llff,
    ".xml": metashape.read_metashape,
}


_PREVIEWS = 2  # pictures beside a folder's captures, for each of them


def load_capture(path: FilePath) -> Capture:
    """Reads a capture's folder, or one camera file of it. Pixels stay on disk until `View.read`.

    A folder of captures becomes one capture, whose views name their `member`.
    """
    if members := _members(Path(path)):
        return read_family(Path(path), members, load_capture)
    choices = _recognise(Path(path))
    failures = []
    for place, (read, entry) in enumerate(choices):
        listing = read(entry)
        try:
            views, notes = views_of(listing)
        except NoImagesError as error:  # LLFF's reduced images, say, no longer have the names in COLMAP's model
            failures.append(error)
            continue
        notes += [f"{other.name} was not used, because its images are missing" for _, other in choices[:place]]
        notes += [f"{other.name} was not read, because {entry.name} comes first" for _, other in choices[place + 1 :]]
        capture = Capture(Path(path), listing.format, tuple(views), tuple(notes))
        return capture.with_points(listing.points) if listing.points else capture
    raise failures[0]


def load_cameras(path: FilePath) -> list[Camera]:
    """The cameras of a folder or a file, in the file's order. Images are needed only for a size that it omits."""
    read, entry = _recognise(Path(path))[0]
    return cameras_of(read(entry))


def may_be_capture(path: Path) -> bool:
    """By its name alone."""
    return path.is_dir() or path.suffix.lower() in (*_READERS, *VIDEO_SUFFIXES, ".txt") or path.name in colmap.FILES


def _is_capture(folder: Path) -> bool:
    try:
        return any(kind.find(folder) for kind in _FORMATS)
    except (OSError, RayloomError):  # such as lost+found, which is not ours to read
        return False


def _members(path: Path) -> dict[Path, bool]:
    """None, if it is a capture itself, or photographs with some results beside them."""
    if not os.path.isdir(path) or _is_capture(path):  # noqa: PTH112 (pathlib's raises for a name that is too long)
        return {}
    folders = dict(find_members(path, _is_capture))
    members = sum(folders.values())
    photographs = sum(len(list_images(path / each)) for each in [*image_folders(path), "."]) if members else 0
    return folders if members > 1 and photographs <= _PREVIEWS * members else {}


def _recognise(path: Path) -> list[tuple[_Reader, Path]]:
    """The readers that `path` suits, each with the entry to read; there is at least one."""
    try:
        if not path.exists():
            raise RayloomError(f"{path}: does not exist; give a capture's folder or its camera file")
        if not path.is_dir():
            return [_recognise_file(path)]
        if found := [(kind.read, entry) for kind in _FORMATS if (entry := kind.find(path))]:
            return found
        for folder in [*image_folders(path), "."]:
            if list_images(path / folder):
                raise NoPosesError(path / folder)
    except OSError as error:
        raise RayloomError(f"{path}: cannot be read ({error.strerror}); check the path") from error
    raise RayloomError(
        f"{path}: has neither cameras nor photographs; give a folder with photographs, transforms.json, a COLMAP "
        "model, poses_bounds.npy, intrinsics.txt or Metashape's XML, or name a camera file or a video"
    )


def _recognise_file(path: Path) -> tuple[_Reader, Path]:
    if path.suffix.lower() in _READERS:
        return _READERS[path.suffix.lower()], path
    if path.name in colmap.FILES:
        return colmap.read_colmap, path
    if path.name == "intrinsics.txt" and (poses := nsvf.find_poses(path.parent)):
        return nsvf.read_nsvf, poses
    if path.suffix.lower() in VIDEO_SUFFIXES:
        raise NoPosesError(path)
    raise RayloomError(f"{path}: is neither a folder, a camera file nor a video; give a capture's folder")
