"""The pictures whose cameras are sought: a folder's photographs, or frames taken from a video."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from rayloom.captures.finding import image_folders, list_images
from rayloom.captures.images import read_header
from rayloom.captures.poses import frame_choice
from rayloom.captures.resizing import Size
from rayloom.errors import RayloomError
from rayloom.progress import Progress, Status

MIN_SHOTS, MAX_PHOTOGRAPHS = 3, 2000
JPEG_OPTIONS: dict[str, Any] = {"quality": 95, "subsampling": "4:4:4"}

_FULL_FRAME_DIAGONAL = math.hypot(36, 24)  # millimetres
_MILLIMETRES = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}  # in each of EXIF's units of resolution
_PLAUSIBLE_FOCALS = (0.2, 50)  # in longer sides


@dataclass(frozen=True)
class Shot:
    """One picture. Shots with equal `lens`, `size`, `orientation` and `focal` share their intrinsics.

    Attributes:
        size: once it is turned upright by the EXIF `orientation`.
        lens: whatever the file says of the camera and its zoom.
        focal: in pixels, if the file states it.
    """

    file: Path
    size: Size
    orientation: int = 1
    lens: str = ""
    focal: float | None = None


def source_files(source: Path) -> list[Path]:
    """The video itself, or the photographs of a folder or of its `images` folder, in the order of their names."""
    try:
        if source.is_file():
            return [source]
        if not source.is_dir():
            cause = "is neither a file nor a folder" if source.exists() else "does not exist"
            raise RayloomError(f"{source}: {cause}; give a video or a folder of photographs")
    except OSError as error:
        raise RayloomError(f"{source}: cannot be read ({error.strerror}); check the path") from error
    return next(filter(None, (list_images(source / folder) for folder in [*image_folders(source), "."])), [])


def from_photographs(source: Path, files: Sequence[Path]) -> list[Shot]:
    if len(files) < MIN_SHOTS:
        raise RayloomError(
            f"{source}: has {len(files)} photographs, and poses need at least {MIN_SHOTS}; "
            "give a folder with 30 or more of one scene, or name a video"
        )
    if len(files) > MAX_PHOTOGRAPHS:
        raise RayloomError(f"{source}: has {len(files):,} photographs; keep at most {MAX_PHOTOGRAPHS:,}")
    return [_photograph(file) for file in files]


def from_video(source: Path, folder: Path, progress: Progress) -> tuple[list[Shot], list[str]]:
    """Writes the chosen frames into `folder`, named by their numbers in the video. Also gives notes about them."""
    from rayloom.captures.video import Place, open_video

    video = open_video(source)
    places: list[Place] = []

    def previews() -> Iterator[NDArray[np.uint8]]:
        for place, preview in video.previews():
            places.append(place)
            progress(Status("watching", place.packet / video.frames, f"{place.packet} of {video.frames} frames"))
            yield preview

    chosen = frame_choice.choose(*frame_choice.measure(previews()))
    progress(Status("watching", 1, f"{video.frames} frames"))
    if len(chosen) < MIN_SHOTS:
        raise RayloomError(
            f"{source}: shows no moving camera; give a video that walks around the subject, or a folder of photographs"
        )
    # Packets are numbered in the order of decoding, which differs a little from that of playing.
    numbers, shots = sorted(place.packet for place in places), []
    for index, rgb in zip(chosen, video.pictures([places[index] for index in chosen]), strict=False):
        shots.append(Shot(folder / f"{numbers[index]:06d}.jpg", (rgb.shape[1], rgb.shape[0])))
        Image.fromarray(rgb).save(shots[-1].file, **JPEG_OPTIONS)
        progress(Status("frames", len(shots) / len(chosen), f"{len(shots)} of {len(chosen)}"))
    return shots, [f"{len(shots)} of the video's {video.frames} frames were chosen; its colours are {video.colours}"]


def _photograph(file: Path) -> Shot:
    header, tags = read_header(file), _exif(file)
    lens = repr([tags.get(name) for name in ("Make", "Model", "LensModel", "FocalLength", "DigitalZoomRatio")])
    return Shot(file, header.upright_size, header.orientation, lens, _focal(tags, header.size))


def _exif(file: Path) -> dict[str, Any]:
    """The tags by name. They are only hints, so an image whose tags cannot be read has none."""
    import pi_heif

    tags = {}
    with warnings.catch_warnings(action="ignore"), suppress(OSError, SyntaxError, ValueError), file.open("rb") as data:
        if pi_heif.is_supported(data):
            (exif := Image.Exif()).load(pi_heif.open_heif(data).info.get("exif") or b"")
        else:
            exif = Image.Image.getexif(Image.open(data))  # PNG's own getexif decodes every pixel
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    return {ExifTags.TAGS.get(number, ""): value for number, value in tags.items()}


def _focal(tags: dict[str, Any], size: Size) -> float | None:
    """In pixels of a picture that may have been reduced since it was taken."""

    def number(name: str, default: float = 0.0) -> float:
        return float(value) if isinstance(value := tags.get(name), Real) and float(value) > 0 else default

    by_equivalent = number("FocalLengthIn35mmFilm") / _FULL_FRAME_DIAGONAL * math.hypot(*size)
    unit = _MILLIMETRES.get(int(number("FocalPlaneResolutionUnit", 2)), math.inf)
    taken = max(number("ExifImageWidth"), number("ExifImageHeight")) or max(size)
    by_sensor = number("FocalLength") * number("FocalPlaneXResolution") / unit * max(size) / taken
    low, high = _PLAUSIBLE_FOCALS
    return next((focal for focal in (by_equivalent, by_sensor) if low < focal / max(size) < high), None)
