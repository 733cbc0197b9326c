"""Masks, mattes and depth maps: files of one channel that lie over a photograph, at any resolution."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rayloom.captures import checks
from rayloom.captures.images import Header, Size
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera

_FORMATS = ("PNG", "TIFF", "JPEG", "WEBP", "BMP")
_NUMERIC_MODES = ("I", "F")  # and their variants, such as I;16
_NO_READING = 65_535  # what sensors write besides 0
# By EXIF orientation: whether rows and columns are exchanged, then the step through the rows and through the columns.
_TURNS = {1: (0, 1, 1), 2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1)}
_TURNS |= {5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


@dataclass(frozen=True, kw_only=True)
class Layer:
    """An image or a `.npy` array, and the EXIF orientation that turns its stored pixels into the camera's."""

    path: Path
    orientation: int = 1

    def over(self, image: Header, orientation: int) -> Self:
        """Turns as the image does, which `orientation` turns; unless its shape shows that it was drawn upright."""
        with self._opened() as source:
            size = _size_of(source)
        if checks.same_aspect(size, image.size):
            return replace(self, orientation=orientation)
        if checks.same_aspect(size, image.upright_size):
            turned_back = {6: 8, 8: 6}.get(image.orientation, image.orientation)
            return replace(self, orientation=turned_back if orientation == 1 else 1)
        raise RayloomError(
            f"{self.path}: is {size[0]}x{size[1]}, another aspect ratio than its {image.size[0]}x{image.size[1]} "
            "image; give one that covers the same picture"
        )

    def _read(self) -> NDArray[Any]:
        with self._opened() as source:
            plane = self._values(source) if isinstance(source, Image.Image) else np.array(source)
        exchanged, rows, columns = _TURNS[self.orientation]
        return (plane.T if exchanged else plane)[::rows, ::columns]

    def _values(self, image: Image.Image) -> NDArray[Any]:
        if image.mode == "L" or image.mode.startswith(_NUMERIC_MODES):
            return np.asarray(image)
        rgba = np.asarray(image.convert("RGBA"), np.uint8)
        brightness, alpha = rgba[..., :3].max(-1), rgba[..., 3]
        painted_in_alpha = alpha.min() < alpha.max() and not brightness.any()
        return alpha if painted_in_alpha else np.minimum(brightness, alpha)

    def _check(self, source: Image.Image | NDArray[Any]) -> None:
        checks.checked_size(*_size_of(source), str(self.path))

    @contextmanager
    def _opened(self) -> Iterator[Image.Image | NDArray[Any]]:
        with checks.reading(self.path, checks.MAX_DATA_BYTES):
            if self.path.suffix.lower() == ".npy":
                array = map_array(self.path)
                if array.ndim < 2 or array.shape[2:] not in ((), (1,)):
                    raise RayloomError(f"{self.path}: has the shape {array.shape}; save it as (height, width)")
                self._check(array)
                yield array.reshape(array.shape[:2])
                return
            with self.path.open("rb") as file:
                try:
                    with Image.open(file, formats=_FORMATS) as image:
                        self._check(image)
                        yield image
                except (OSError, EOFError, SyntaxError, ValueError, TypeError, Image.DecompressionBombError) as error:
                    cause = "is damaged, too large, or not a PNG, TIFF, JPEG, WebP, BMP or .npy file"
                    raise RayloomError(f"{self.path}: {cause}; save it again as one") from error


@dataclass(frozen=True, kw_only=True)
class Matte(Layer):
    """An image's alpha, in a file of its own."""

    def read(self, size: Size) -> NDArray[np.uint8]:
        plane = self._read()
        alpha = Image.fromarray((plane >> 8 if plane.dtype.name == "uint16" else plane).astype(np.uint8))
        return np.asarray(alpha.resize(size, Image.Resampling.BOX))


@dataclass(frozen=True, kw_only=True)
class Mask(Layer):
    ignores: Literal["black", "non-zero"] = "black"

    def read(self, size: Size) -> NDArray[np.bool_]:
        """True where all of a pixel is kept."""
        lossy = self.path.suffix.lower() in (".jpg", ".jpeg")  # its black rings near every edge
        kept = (self._read() > (127 if lossy else 0)) == (self.ignores == "black")
        return _all_of_each_band(_all_of_each_band(kept, size[1]).T, size[0]).T.copy()


@dataclass(frozen=True, kw_only=True)
class DepthMap(Layer):
    """`unit` is the length of a stored 1. `axial` depth is along the optical axis even through a fisheye."""

    unit: float
    axial: bool = False

    def read(self, size: Size) -> NDArray[np.float32]:
        """The reading nearest to each pixel's centre: a mean across an edge would lie on neither surface."""
        plane = self._read()
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size[::-1], plane.shape, strict=True)
        )
        stored = plane[rows[:, None], columns]
        with np.errstate(over="ignore", invalid="ignore"):
            depth = (stored.astype(np.float64) * self.unit).astype(np.float32)
        valid = np.isfinite(depth) & (depth > 0)
        if stored.dtype.kind != "f":
            valid &= stored.astype(np.int64) != _NO_READING
        return np.where(valid, depth, np.float32("nan"))

    def _check(self, source: Image.Image | NDArray[Any]) -> None:
        super()._check(source)
        if isinstance(source, Image.Image) and not source.mode.startswith(_NUMERIC_MODES):
            raise RayloomError(f"{self.path}: has 8-bit or coloured pixels; give depth as 16-bit or 32-bit grey")


def map_array(path: Path) -> NDArray[Any]:
    """The numbers in a `.npy` file. Mapping it runs no pickle, and allocates nothing that a damaged header claims."""
    try:
        with np.errstate(over="ignore"):
            array = np.lib.format.open_memmap(path, "r")
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        raise RayloomError(f"{path}: is truncated, or not a NumPy array of numbers; save it with numpy.save") from error
    if array.dtype.kind not in "biuf":
        raise RayloomError(f"{path}: does not hold real numbers; save it again as floats")
    return array


def inside_circle(radius: float, size: Size) -> NDArray[np.bool_]:
    """The pixels that lie wholly within `radius` image widths of the image's centre."""
    x, y = (np.abs(np.arange(side, dtype=np.float32) + 0.5 - side / 2) + 0.5 for side in size)
    return np.hypot(x, y[:, None]) <= min(radius, checks.MAX_SIDE) * size[0]


def along_rays(axial: NDArray[np.float32], fisheye: Camera) -> NDArray[np.float32]:
    """Depth along the optical axis as distance from the camera; NaN for rays that do not point forwards."""
    x = (np.arange(fisheye.width) + 0.5 - fisheye.cx) / fisheye.fx
    y = (np.arange(fisheye.height) + 0.5 - fisheye.cy) / fisheye.fy
    angles = np.linspace(0, np.pi / 2, 2048, endpoint=False)
    radii = angles * np.polyval([*fisheye.distortion[3::-1], 1], angles**2)
    angle = np.interp(np.hypot(x, y[:, None]), np.maximum.accumulate(radii), angles, right=np.nan)
    return (axial / np.cos(angle)).astype(np.float32)


def _size_of(source: Image.Image | NDArray[Any]) -> Size:
    return source.size if isinstance(source, Image.Image) else (source.shape[1], source.shape[0])


def _all_of_each_band(kept: NDArray[np.bool_], count: int) -> NDArray[np.bool_]:
    """Divides the rows into `count` equal bands; a row that straddles two counts for both."""
    if count == len(kept):
        return kept
    edges = np.arange(count + 1) * len(kept)
    return np.logical_and.reduceat(kept, edges[:-1] // count) & kept[(edges[1:] - 1) // count]
