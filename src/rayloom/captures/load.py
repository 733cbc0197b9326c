"""Recognising a capture's format."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from rayloom.captures import transforms
from rayloom.captures.capture import Capture, View
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera


class NoPosesError(RayloomError):
    """The path holds photographs or a video, but no cameras."""


class Format(NamedTuple):
    """A kind of capture. Both readers take the path of `marker`, the entry by which a folder is recognised."""

    name: str
    marker: str
    read_views: Callable[[Path], tuple[list[View], list[str]]]
    read_cameras: Callable[[Path], list[Camera]]


_TRANSFORMS = Format("transforms", "transforms.json", transforms.read_transforms, transforms.read_cameras)

FORMATS = (  # the first that a folder has is used
    Format("blender", "transforms_train.json", transforms.read_blender, transforms.read_blender_cameras),
    _TRANSFORMS,
)


def load_capture(path: str | PathLike[str]) -> Capture:
    """Reads a capture's folder, or one JSON file of it. Pixels stay on disk until `View.read`."""
    (kind, marker), *others = _recognise(Path(path))
    views, notes = kind.read_views(marker)
    notes += [f"{other.name} was not read, because {marker.name} comes first" for _, other in others]
    return Capture(Path(path), kind.name, tuple(views), tuple(notes))


def load_cameras(path: str | PathLike[str]) -> list[Camera]:
    """The cameras of a folder or a JSON file, in the file's order. Images are needed only for a size that it omits."""
    kind, marker = _recognise(Path(path))[0]
    return kind.read_cameras(marker)


def _recognise(path: Path) -> list[tuple[Format, Path]]:
    """The formats that `path` can be read as, each with the file to read; there is at least one."""
    try:
        if not path.exists():
            raise RayloomError(f"{path}: does not exist; give a capture's folder or its JSON file")
        if not path.is_dir():
            if path.suffix.lower() != ".json" or not path.is_file():
                raise RayloomError(f"{path}: is neither a folder nor a JSON file; give a capture's folder")
            return [(_TRANSFORMS, path)]
        found = [(kind, path / kind.marker) for kind in FORMATS if (path / kind.marker).exists()]
    except OSError as error:
        raise RayloomError(f"{path}: cannot be read ({error.strerror}); check the path") from error
    if not found:
        markers = " or ".join(kind.marker for kind in FORMATS)
        raise RayloomError(f"{path}: has no {markers}; give the folder that holds one, or name the JSON file itself")
    return found
