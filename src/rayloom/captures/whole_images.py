"""One image of any size, in the fewest bytes: a gigapixel is decoded into the array that keeps it."""

import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rayloom.captures import checks, images
from rayloom.captures.colours import extended_srgb
from rayloom.errors import RayloomError

SUFFIXES = (*images.SUFFIXES, ".hdr")
MAX_PIXELS, MAX_BYTES = 2 * 10**9, 16 * 2**30

_STRIP_PIXELS = 2**20
_ROW_ORDER = re.compile(rb"\n([-+][XY]) +\d+ +([-+][XY]) +\d+")


class WholeImage(NamedTuple):
    """An image as it is stored.

    Attributes:
        pixels: (height, width, 4) with straight alpha: bytes of sRGB, or for HDR halves of `extended_srgb`.
        channels: how many of the four matter: 1 for grey, 3 for colour, and 4 if anything is transparent.
        orientation: the EXIF one that would turn them upright.
    """

    pixels: NDArray[Any]
    channels: int
    orientation: int


def read_whole_image(path: Path) -> WholeImage:
    with checks.reading(path, MAX_BYTES):
        if path.suffix.lower() == ".hdr":
            return _radiance(path)
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(Image, "MAX_IMAGE_PIXELS", None),  # `opened` has a limit of its own
        images.opened(path, MAX_PIXELS, MAX_BYTES) as picture,
    ):
        width, height = picture.size
        if isinstance(picture, images.PillowPicture):
            pixels = np.zeros((height, width, 4), np.uint8)
            strips = picture.strips(_rows(width), pixels)
        elif hasattr(picture, "light_strips"):
            pixels = np.zeros((height, width, 4), np.float16)
            strips = (np.dstack([extended_srgb(light), alpha]) for light, alpha in picture.light_strips())
        else:
            pixels = np.array(picture.decode().convert("RGBA"))
            strips = iter(np.split(pixels, range(_rows(width), height, _rows(width))))
        return WholeImage(pixels, _fill(pixels, strips), picture.orientation)


def _rows(width: int) -> int:
    return max(_STRIP_PIXELS // width, 1)


def _fill(pixels: NDArray[Any], strips: Iterable[NDArray[Any]]) -> int:
    """Returns how many channels matter."""
    top, channels, opaque = 0, 1, 255 if pixels.dtype == np.uint8 else 1
    for strip in strips:
        rows, top = pixels[top : top + len(strip)], top + len(strip)
        rows[:] = strip
        if channels < 4 and rows[..., 3].min() < opaque:
            channels = 4
        elif channels == 1 and ((rows[..., 0] != rows[..., 1]) | (rows[..., 0] != rows[..., 2])).any():
            channels = 3
    return channels


def _radiance(path: Path) -> WholeImage:
    import av

    try:
        with path.open("rb") as file:
            order = _ROW_ORDER.search(file.read(2**16))
            file.seek(0)
            with av.open(file, "r", format="hdr_pipe") as container:
                light: Any = next(container.decode(video=0)).to_ndarray()
    except (av.FFmpegError, StopIteration, IndexError) as error:
        raise RayloomError(f"{path}: is no readable Radiance picture; save it again, or as EXR") from error

    if order is None or order[1] != b"-Y" or order[2] != b"+X":  # the decoder ignores it
        raise RayloomError(f"{path}: is stored mirrored or turned; save it again, or as EXR")

    def strips() -> Iterator[NDArray[np.float32]]:
        for top in range(0, len(light), rows := _rows(light.shape[1])):
            yield np.pad(extended_srgb(light[top : top + rows]), ((0, 0), (0, 0), (0, 1)), constant_values=1)

    pixels = np.zeros((*light.shape[:2], 4), np.float16)
    return WholeImage(pixels, _fill(pixels, strips()), 1)
