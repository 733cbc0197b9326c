"""Image files as 8-bit sRGB with straight alpha."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from rayloom.errors import RayloomError

MAX_PIXELS = 150_000_000
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")
UNSUPPORTED_SUFFIXES = (".exr", ".heic", ".heif", ".hdr")

_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP")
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

Size = tuple[int, int]  # width, height


class Header(NamedTuple):
    """The size of an image's stored pixels, and the EXIF orientation (1 to 8) that would turn them upright."""

    size: Size
    orientation: int

    @property
    def upright_size(self) -> Size:
        return (self.size[1], self.size[0]) if self.orientation >= 5 else self.size


def read_header(path: Path) -> Header:
    """Checks an image as far as that is possible without decoding it."""
    with warnings.catch_warnings(action="ignore"), _opened(path) as image:  # Pillow warns of damaged EXIF and of size
        return _header(image)


def read_image(path: Path, size: Size, orientation: int = 1) -> NDArray[np.uint8]:
    """(height, width, 4) pixels, turned by the EXIF `orientation` given here, whatever the file's own tag says."""
    with _opened(path) as image:
        turned_by_pillow = _header(image).orientation if image.format == "TIFF" else 1
        image.load()
        rgba = _to_srgb(image)
        if turned_by_pillow in _TURNS:
            rgba = rgba.transpose(_INVERSE_TURNS[turned_by_pillow])
        if orientation in _TURNS:
            rgba = rgba.transpose(_TURNS[orientation])
        return np.array(rgba) if rgba.size == size else _resized(rgba, size)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Opens an image, and reports what goes wrong with it inside the block too."""
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise RayloomError(f"{path}: {path.suffix[1:].upper()} images are not supported; convert them to PNG or JPEG")
    too_large = f"{path}: has more than {MAX_PIXELS // 10**6} megapixels; reduce the images first"
    try:
        # Given a name, Pillow maps plain TIFFs into memory, and then scrambles those that have an orientation.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise RayloomError(too_large)
            if image.mode in ("I", "F"):
                raise RayloomError(f"{path}: has signed or 32-bit pixels; convert it to 8-bit or 16-bit sRGB")
            yield image
    except Image.DecompressionBombError as error:
        raise RayloomError(too_large) from error
    except UnidentifiedImageError as error:
        raise RayloomError(f"{path}: is not a readable PNG, JPEG, WebP, TIFF or BMP image; replace it") from error
    except ImageCms.PyCMSError as error:
        raise RayloomError(f"{path}: has an unusable colour profile; save it again as sRGB") from error
    except (OSError, EOFError, SyntaxError, ValueError, TypeError) as error:  # Pillow's decoders raise all of these
        if isinstance(error, OSError) and error.strerror:
            raise RayloomError(f"{path}: cannot be read ({error.strerror}); check the file") from error
        raise RayloomError(f"{path}: is truncated or damaged; copy it again, or delete it to skip it") from error


def _header(image: Image.Image) -> Header:
    tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)  # PNG's own getexif decodes every pixel
    header = Header(image.size, int(tag) if tag in _TURNS else 1)
    # Pillow reports a TIFF's upright size, and exchanging the sides again gives the stored one.
    return header._replace(size=header.upright_size) if image.format == "TIFF" else header


def _to_srgb(image: Image.Image) -> Image.Image:
    """The image in mode RGBA, with its colour profile applied."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16"):  # Pillow's conversion clips at 255 instead of scaling
        grey = np.asarray(image)
        alpha = np.where(grey == image.info.get("transparency", -1), 0, 255)
        image = Image.fromarray(np.dstack([np.rint(grey / 257), alpha]).astype(np.uint8))
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    transform = _profile_transform(profile, image.mode) if profile else None
    if transform is None:
        return rgba
    srgb = transform.apply((image if image.mode == "CMYK" else rgba).convert(transform.input_mode))
    srgb.putalpha(rgba.getchannel("A"))
    return srgb


@lru_cache(maxsize=16)
def _profile_transform(icc: bytes, image_mode: str) -> ImageCms.ImageCmsTransform | None:
    """The conversion to sRGB; None if the profile is sRGB already, or was left over from another colour model."""
    profile = ImageCms.getOpenProfile(io.BytesIO(icc))
    usable = {"CMYK": {"CMYK": "CMYK"}, "L": {"GRAY": "L", "RGB": "RGB"}, "LA": {"GRAY": "L", "RGB": "RGB"}}
    mode = usable.get(image_mode, {"RGB": "RGB"}).get(profile.profile.xcolor_space.strip())
    if mode is None:
        return None
    transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    if mode == "RGB":  # most profiles are one of many spellings of sRGB, and applying one costs more than decoding
        colours = np.mgrid[0:256:15, 0:256:15, 0:256:15].reshape(3, 1, -1).T.astype(np.uint8)
        if np.allclose(np.asarray(transform.apply(Image.fromarray(colours))), colours, atol=1, rtol=0):
            return None
    return transform


def _resized(rgba: Image.Image, size: Size) -> NDArray[np.uint8]:
    """Averages areas of premultiplied colour. Pillow's own filters round it to bytes and ignore partial pixels."""
    *colours, alpha = (np.asarray(band) for band in rgba.split())
    result = np.full((size[1], size[0], 4), 255, np.uint8)
    if alpha.min() == 255:
        for index, colour in enumerate(colours):
            result[..., index] = np.rint(_area_mean(colour, size))
        return result
    coverage = _area_mean(alpha, size)
    result[..., 3] = np.rint(coverage)
    divisor = np.where(coverage > 0, coverage, 1)
    for index, colour in enumerate(colours):
        result[..., index] = np.rint(_area_mean(np.multiply(colour, alpha, dtype=np.uint16), size) / divisor)
    return result


def _area_mean(plane: NDArray[np.number], size: Size) -> NDArray[np.float32]:
    width, height = size
    return _row_mean(np.ascontiguousarray(_row_mean(plane, height).T), width).T


def _row_mean(plane: NDArray[np.number], count: int) -> NDArray[np.float32]:
    """Divides the plane into `count` equal bands; each row counts by how much of it lies in the band."""
    rows = len(plane)
    start = np.arange(count) * rows  # in units of 1 / count rows, so that every edge is a whole number
    mean = np.zeros((count, plane.shape[1]), np.float32)
    row = start // count
    while (overlap := np.minimum((row + 1) * count, start + rows) - np.maximum(row * count, start)).max() > 0:
        weight = (overlap.clip(min=0) / rows).astype(np.float32)
        mean += weight[:, None] * plane[row.clip(max=rows - 1)]
        row += 1
    return mean
