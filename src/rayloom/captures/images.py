"""Image files as 8-bit sRGB with straight alpha."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from rayloom.captures.colours import Profile, read_profile
from rayloom.captures.resizing import Size, coarsest, resized
from rayloom.errors import RayloomError

MAX_PIXELS = 150_000_000
MAX_BYTES = 2**30
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".heic", ".heif", ".hif", ".exr")
UNSUPPORTED_SUFFIXES = (".hdr",)

_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP")
_JPEG_FORMATS = ("JPEG", "MPO")  # a phone appends a preview or a gain map, which makes its JPEG an MPO
_EXR_START, _HEIF_BOX = b"v/1\x01", b"ftyp"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_INVERSE_TURNS = _TURNS | {6: _TURNS[8], 8: _TURNS[6]}


class Header(NamedTuple):
    """The size of an image's stored pixels, the EXIF orientation (1 to 8) that would turn them upright, and a short
    name for the colour space that they are converted from."""

    size: Size
    orientation: int
    colour_space: str = "sRGB"

    @property
    def upright_size(self) -> Size:
        return _turned(self.size, self.orientation)


class _Picture(Protocol):
    """An open image file."""

    size: Size
    orientation: int
    colour_space: str

    def decode(self) -> Image.Image:
        """The stored pixels as sRGB, in mode RGB or RGBA."""


class PillowPicture:
    def __init__(self, image: Image.Image) -> None:
        tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)  # PNG's own getexif decodes every pixel
        self.orientation = int(tag) if tag in _TURNS else 1
        self._turned_by_pillow = self.orientation if image.format == "TIFF" else 1
        self.size = _turned(image.size, self._turned_by_pillow)
        self._image, self._profile = image, read_profile(image.info.get("icc_profile"), image.mode)
        self.colour_space = self._profile.name
        self.is_colour_jpeg = image.format in _JPEG_FORMATS and image.mode == "RGB"

    def decode(self) -> Image.Image:
        self._image.load()
        srgb = self._profile.applied(self._image)
        return srgb.transpose(_INVERSE_TURNS[self._turned_by_pillow]) if self._turned_by_pillow in _TURNS else srgb

    def strips(self, rows: int, room: NDArray[np.uint8]) -> Iterator[NDArray[np.uint8]]:
        """`decode` as RGBA, so many rows at a time. Four-byte pixels are decoded into `room`, (height, width, 4), where
        each strip may take the place of its own rows."""
        image, profile = self._image, self._profile
        if self._turned_by_pillow in _TURNS:
            image, profile = self.decode(), Profile()
        elif image.mode in ("RGB", "RGBA"):
            image.im = Image.core.map_buffer(room, self.size, "raw", 0, (image.mode, 4 * image.width, 1))
        for top in range(0, image.height, rows):
            strip = image.crop((0, top, image.width, min(top + rows, image.height)))
            yield np.asarray(profile.applied(strip).convert("RGBA"))

    def reduced_jpeg(self, size: Size) -> NDArray[np.uint8]:
        """The decoder averages blocks itself, and the profile, which costs more than decoding, comes last."""
        block = coarsest(self.size, size)
        self._image.draft(None, (self.size[0] // block, self.size[1] // block))
        pixels = resized(self._image, size, self.size, block)
        if self._profile.transform is None:
            return pixels
        return resized(self._profile.applied(Image.frombytes("RGB", size, pixels.data, "raw", "RGBX")), size, size)


def read_header(path: Path) -> Header:
    """Checks an image as far as that is possible without decoding it."""
    # Pillow warns of damaged EXIF and of size.
    with warnings.catch_warnings(action="ignore"), opened(path, MAX_PIXELS, MAX_BYTES) as picture:
        return Header(picture.size, picture.orientation, picture.colour_space)


def read_image(path: Path, size: Size, orientation: int = 1) -> NDArray[np.uint8]:
    """(height, width, 4) pixels, turned by the EXIF `orientation` given here, whatever the file's own tag says."""
    size = _turned(size, orientation)
    with opened(path, MAX_PIXELS, MAX_BYTES) as picture:
        if isinstance(picture, PillowPicture) and picture.is_colour_jpeg and size != picture.size:
            pixels = picture.reduced_jpeg(size)
        else:
            image = picture.decode()
            pixels = resized(image, size, image.size)
    if orientation not in _TURNS:
        return pixels
    turned = Image.fromarray(pixels).transpose(_TURNS[orientation])
    return resized(turned, turned.size, turned.size)


def _turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size


@contextmanager
def opened(path: Path, max_pixels: int, max_bytes: int) -> Iterator[_Picture]:
    """Opens an image by its content, whatever its name, and reports what goes wrong with it inside the block too."""
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise RayloomError(f"{path}: {path.suffix[1:].upper()} images are not supported; convert them to EXR or PNG")
    too_large = f"{path}: has more than {max_pixels // 10**6} megapixels; reduce the images first"
    try:
        if path.stat().st_size > max_bytes:
            raise RayloomError(f"{path}: is larger than {max_bytes >> 20} MiB; reduce or compress the images first")
        # Given a name, Pillow maps plain TIFFs into memory, and then scrambles those that have an orientation.
        with path.open("rb") as file:
            picture, decoded_size = _recognised(path, file)
            if max(math.prod(picture.size), math.prod(decoded_size)) > max_pixels:
                raise RayloomError(too_large)
            yield picture
    except Image.DecompressionBombError as error:
        raise RayloomError(too_large) from error
    except UnidentifiedImageError as error:
        kinds = "PNG, JPEG, WebP, HEIC, EXR, BMP or 8- or 16-bit TIFF"
        raise RayloomError(f"{path}: is not a readable {kinds} image; replace it") from error
    except ImageCms.PyCMSError as error:
        raise RayloomError(f"{path}: has an unusable colour profile; save it again as sRGB") from error
    except (OSError, EOFError, SyntaxError, ValueError, TypeError, KeyError, RuntimeError) as error:  # from decoders
        if isinstance(error, OSError) and error.strerror:
            raise RayloomError(f"{path}: cannot be read ({error.strerror}); check the file") from error
        raise RayloomError(f"{path}: is truncated or damaged; copy it again, or leave it out") from error


def _recognised(path: Path, file: BinaryIO) -> tuple[_Picture, Size]:
    """The picture, and the size that decoding it takes. Libraries for rare formats are imported only for them."""
    start = file.read(8)
    try:
        if start.startswith(_EXR_START):
            from rayloom.captures.exr import ExrPicture

            return (exr := ExrPicture(path)), exr.data_size
        if start.endswith(_HEIF_BOX):
            from rayloom.captures.heif import HeifPicture

            return (heif := HeifPicture(file)), heif.size
    except ImportError as error:
        raise RayloomError(f"{path}: needs the package {error.name}; install it with pip") from error
    image = Image.open(file, formats=_FORMATS)
    if image.mode in ("I", "F"):
        raise RayloomError(f"{path}: has signed or 32-bit pixels; convert it to EXR, or to 8-bit or 16-bit sRGB")
    return PillowPicture(image), image.size
