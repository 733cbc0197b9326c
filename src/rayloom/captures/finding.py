"""Finding the images that a camera file lists, although it may have been written on another computer."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PureWindowsPath

from rayloom.captures.images import SUFFIXES, UNSUPPORTED_SUFFIXES
from rayloom.errors import RayloomError

_IMAGE_FOLDER = re.compile(r"images(?:_(\d+))?", re.IGNORECASE)
_IMAGE_SUFFIXES = ("", *SUFFIXES, *UNSUPPORTED_SUFFIXES)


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


def image_folders(folder: Path) -> list[str]:
    """Which of `images`, `images_2`, `images_4`, ... a folder has, the least reduced first."""
    matches = filter(None, (_IMAGE_FOLDER.fullmatch(entry.name) for entry in _entries(folder)))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1] or 0))]


def _entries(folder: Path) -> list[Path]:
    try:
        names = sorted(entry.name for entry in folder.iterdir())
    except NotADirectoryError as error:
        raise RayloomError(f"{folder}: is a file where a folder belongs; put the folder in its place") from error
    except OSError as error:
        raise RayloomError(f"{folder}: cannot be read ({error.strerror}); check the folder") from error
    return [folder / name for name in names if not name.startswith(".")]


class ImageFinder:
    """Looks paths up from a capture's folder, as forgivingly about case and accents as Windows and macOS do.

    Args:
        roots: the folders, from the capture's, that a listed image's path may begin in.
        home: the one to recommend for images that are missing.
    """

    def __init__(self, folder: Path, roots: Sequence[str] = (".",), home: str = ".") -> None:
        self.folder, self.home = folder.absolute(), folder / home
        self._roots = [Path(root).parts for root in roots]
        self._reductions = [name[len("images") :] for name in image_folders(folder) if "_" in name]
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, listed: str) -> Path | None:
        """The image that `listed` means, with or without its extension; None if it is missing."""
        return self._first(listed, self._roots, _IMAGE_SUFFIXES)

    def find_file(self, listed: str) -> Path | None:
        """A mask, a depth map or a file of points, whose path begins in the capture's folder."""
        return self._first(listed, [()], ("", ".png"))

    def name(self, image: Path) -> str:
        """A name for a found image that says nothing of where the capture is kept."""
        inside = image.is_relative_to(self.folder)
        return comparable(str(image.relative_to(self.folder if inside else image.parent.parent)))

    def beside(self, image: Path, name: str) -> Path | None:
        return self._entry(image.parent, name)

    def _first(self, listed: str, roots: Sequence[tuple[str, ...]], suffixes: Sequence[str]) -> Path | None:
        for *folders, name in self._places(listed, roots):
            folder: Path | None = self.folder
            for part in folders:
                folder = folder and self._entry(folder, part)
            for suffix in suffixes:
                file = folder and self._entry(folder, name + suffix)
                if file and file.is_file():
                    return file
        return None

    def _places(self, listed: str, roots: Sequence[tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
        """The paths to try, the most literal first."""
        path = PureWindowsPath(listed)  # understands both kinds of slash, and drive letters
        if not path.name:
            return
        tails = [path.parts]
        if path.anchor:
            yield Path(path.as_posix()).parts
            tails = [path.parts[start:] for start in range(1, len(path.parts))] + [("images", path.name)]
        yield from ((*root, *tail) for tail in tails for root in roots)
        for first, *rest in tails:
            if rest:  # nerfstudio reduces `masks` and `depths` as it does `images`
                yield from ((first + reduction, *rest) for reduction in self._reductions)

    def _entry(self, folder: Path, name: str) -> Path | None:
        try:
            if (folder / name).exists():
                return folder / name
            if folder not in self._listings:
                listing: dict[str, list[str]] = {}
                for entry in folder.iterdir():
                    spelled = os.fsencode(entry.name).decode("utf-8", "surrogateescape")  # whatever the locale
                    listing.setdefault(_folded(spelled), []).append(entry.name)
                self._listings[folder] = listing
        except OSError:  # not a folder, not ours to read, or a name that this system cannot hold
            return None
        matches = sorted(self._listings[folder].get(_folded(name), []))
        if len(matches) > 1:
            raise RayloomError(f"{folder}: {name!r} could mean {matches[0]!r} or {matches[1]!r}; list its exact name")
        return folder / matches[0] if matches else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
