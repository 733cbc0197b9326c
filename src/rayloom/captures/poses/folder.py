"""The folder that holds recovered poses: transforms.json, its points and images, and a record of what was written."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from rayloom.captures.checks import same_aspect
from rayloom.captures.finding import comparable
from rayloom.captures.images import read_image
from rayloom.captures.poses.shots import JPEG_OPTIONS, Shot
from rayloom.captures.transforms_writer import POINTS_FILE
from rayloom.errors import RayloomError

CAMERAS, IMAGES, RECORD = "transforms.json", "images", "rayloom-poses.json"

_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".heic", ".heif")


def read_record(folder: Path) -> dict[str, Any]:
    """Empty unless Rayloom wrote this folder. Its "files" are paths from the folder."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) and isinstance(record.get("files"), list) else {}


def write_record(folder: Path, **keys: Any) -> None:
    files = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    (folder / RECORD).write_text(json.dumps({**keys, "files": [*files, RECORD]}, indent=1) + "\n")


def replaceable(output: Path, sources: Sequence[Path]) -> list[Path]:
    """The files of an earlier result, cameras first. Refuses if a new one would displace any other, or a source."""
    images = output / IMAGES
    if output.exists() and not output.is_dir():
        raise RayloomError(f"{output}: is a file where a folder belongs; choose another name")
    inside = sorted(images.glob("[!.]*")) if images.is_dir() and not images.is_symlink() else [images]
    present = [
        file for file in (output / CAMERAS, output / POINTS_FILE, *inside, output / RECORD) if os.path.lexists(file)
    ]
    written = {comparable(str(name)) for name in read_record(output).get("files", [])}
    needed = {source.resolve() for source in sources}
    for file in present:
        if file.resolve() in needed:
            raise RayloomError(f"{file}: is both a source and in the way of the result; choose another output folder")
        if comparable(file.relative_to(output).as_posix()) not in written or not file.is_file():
            raise RayloomError(f"{file}: was not written by `rayloom poses`, and is kept; choose another output folder")
    return present


@contextmanager
def scratch_for(output: Path) -> Iterator[Path]:
    """A hidden folder from which files reach `output` by renaming. Reports failures to write inside the block too."""
    target = output.resolve()
    prefix = f".poses-{zlib.crc32(os.fsencode(target.name)):08x}-"
    try:
        home = target if target.is_dir() else target.parent
        home.mkdir(parents=True, exist_ok=True)
        for leftover in home.glob(f"{prefix}*.partial"):  # of a run that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(".partial", prefix, home) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise RayloomError(
            f"{output}: cannot be written ({error.strerror}); free space or choose another place"
        ) from error


def store_images(shots: Sequence[Shot], folder: Path) -> list[str]:
    """Copies the shots into the folder, and gives their paths from it."""
    (folder / IMAGES).mkdir(parents=True)
    taken, names = {shot.file.name.casefold() for shot in shots}, []
    for shot in shots:
        name = shot.file.name
        if _keeps_its_bytes(shot):
            shutil.copyfile(shot.file, folder / IMAGES / name)
        else:
            suffix = ".jpg" if shot.file.suffix.lower() in _LOSSY_SUFFIXES else ".png"
            if shot.file.suffix.lower().replace(".jpeg", ".jpg") != suffix:
                name = (name if (shot.file.stem + suffix).casefold() in taken else shot.file.stem) + suffix
                taken.add(name.casefold())
            upright = Image.fromarray(read_image(shot.file, shot.size, shot.orientation))
            if suffix == ".jpg":
                upright.convert("RGB").save(folder / IMAGES / name, **JPEG_OPTIONS)
            else:
                upright.save(folder / IMAGES / name)
        names.append(f"{IMAGES}/{name}")
    return names


def _keeps_its_bytes(shot: Shot) -> bool:
    """A camera file shows that a tag applies only by stating the other aspect ratio, as after a quarter turn."""
    return shot.orientation == 1 or (shot.orientation >= 5 and not same_aspect(shot.size, shot.size[::-1]))


def publish(finished: Path, output: Path, sources: Sequence[Path]) -> None:
    """A new folder appears at once. In one that exists, the cameras leave first and come last, so that it is never a
    capture while its files are mixed; whatever else it holds stays."""
    if not output.exists():
        finished.rename(output.resolve())
        return
    for file in replaceable(output, sources):
        file.unlink()
    (output / IMAGES).mkdir(exist_ok=True)
    for name in (RECORD, POINTS_FILE, *(f"{IMAGES}/{file.name}" for file in (finished / IMAGES).iterdir()), CAMERAS):
        (finished / name).rename(output / name)
