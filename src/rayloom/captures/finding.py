"""Finding the images that a camera file lists, although it may have been written on another computer."""

import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path, PureWindowsPath

from rayloom.captures.images import SUFFIXES, UNSUPPORTED_SUFFIXES
from rayloom.errors import RayloomError

_REDUCED_FOLDERS = ("images_2", "images_4", "images_8")


def comparable(listed: str) -> str:
    """A listed path without the differences that systems disagree about: slashes, `./` and composed accents."""
    return unicodedata.normalize("NFC", PureWindowsPath(listed).as_posix())


def list_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """The files directly in a folder that have one of the suffixes in any case, sorted by name; none that is hidden."""
    return [entry for entry in _entries(folder) if entry.suffix.lower() in suffixes and entry.is_file()]


def list_folders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def list_images(folder: Path) -> list[Path]:
    """The photographs directly in a folder, sorted by name, without the masks that instant-ngp keeps among them."""
    images = list_files(folder, (*SUFFIXES, *UNSUPPORTED_SUFFIXES))
    return [image for image in images if not (image.stem.startswith("dynamic_mask_") or image.stem.endswith(".alpha"))]


def _entries(folder: Path) -> list[Path]:
    try:
        names = sorted(entry.name for entry in folder.iterdir())
    except NotADirectoryError as error:
        raise RayloomError(f"{folder}: is a file where a folder belongs; put the folder in its place") from error
    except OSError as error:
        raise RayloomError(f"{folder}: cannot be read ({error.strerror}); check the folder") from error
    return [folder / name for name in names if not name.startswith(".")]


class ImageFinder:
    """Looks paths up from a capture's folder, as forgivingly about case and accents as Windows and macOS do."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, listed: str) -> Path | None:
        """The image that `listed` means, with or without its extension; None if it is missing."""
        for *folders, name in self._places(listed):
            folder: Path | None = self._folder
            for part in folders:
                folder = folder and self._entry(folder, part)
            for suffix in ("", *SUFFIXES, *UNSUPPORTED_SUFFIXES):
                image = folder and self._entry(folder, name + suffix)
                if image and image.is_file():
                    return image
        return None

    def name(self, image: Path) -> str:
        """A name for a found image that says nothing of where the capture is kept."""
        inside = image.is_relative_to(self._folder)
        return comparable(str(image.relative_to(self._folder if inside else image.parent.parent)))

    def beside(self, image: Path, name: str) -> Path | None:
        return self._entry(image.parent, name)

    def _places(self, listed: str) -> Iterator[tuple[str, ...]]:
        """The paths to try, the most literal first."""
        path = PureWindowsPath(listed)  # understands both kinds of slash, and drive letters
        if not path.name:
            return
        yield Path(path.as_posix()).parts
        if path.anchor:
            yield from (path.parts[start:] for start in range(1, len(path.parts)))
            yield ("images", path.name)
        if path.parts[0] == "images":
            yield from ((reduced, *path.parts[1:]) for reduced in _REDUCED_FOLDERS)

    def _entry(self, folder: Path, name: str) -> Path | None:
        try:
            if (folder / name).exists():
                return folder / name
            if folder not in self._listings:
                listing: dict[str, list[str]] = {}
                for entry in folder.iterdir():
                    listing.setdefault(_folded(entry.name), []).append(entry.name)
                self._listings[folder] = listing
        except OSError:  # not a folder, not ours to read, or a name that this system cannot hold
            return None
        matches = sorted(self._listings[folder].get(_folded(name), []))
        if len(matches) > 1:
            raise RayloomError(f"{folder}: {name!r} could mean {matches[0]!r} or {matches[1]!r}; list its exact name")
        return folder / matches[0] if matches else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
