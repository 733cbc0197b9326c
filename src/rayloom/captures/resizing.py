"""Exact area averages of pictures. Pillow's own filters round premultiplied colour, and ignore partial pixels."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Size = tuple[int, int]  # width, height

_STRIP_PIXELS = 2**17  # a strip's temporary arrays stay in the cache


class _Bands(NamedTuple):
    """One axis cut into equal bands: (bands, taps) the pixels that each touches, and its share of them."""

    pixels: NDArray[np.intp]
    weights: NDArray[np.float32]

    @classmethod
    def of(cls, length: int, count: int, coarseness: int) -> Self:
        # In units of 1 / count pixels, so that every edge is a whole number.
        start, side = np.arange(count)[:, None] * length, count * coarseness
        first, last = start // side, (start + length - 1) // side
        pixels = first + np.arange((last - first).max() + 1)
        overlap = np.minimum((pixels + 1) * side, start + length) - np.maximum(pixels * side, start)
        return cls(np.minimum(pixels, last), (overlap.clip(min=0) / length).astype(np.float32))

    def means(self, rows: NDArray[np.number]) -> NDArray[np.float32]:
        return np.einsum("bt,bt...->b...", self.weights, rows.take(self.pixels, axis=0))


def coarsest(whole: Size, size: Size) -> int:
    """The largest of JPEG's block sizes whose means still give the area average at `size`, to about one level.

    Those blocks either tile the new pixels, or are so small that the ones cut by an edge hardly count.
    """

    def suits(block: int) -> bool:
        return all(old % (new * block) == 0 or old >= 4 * new * block for old, new in zip(whole, size, strict=True))

    return next(filter(suits, (8, 4, 2)), 1)


def resized(image: Image.Image, size: Size, whole: Size, coarseness: int = 1) -> NDArray[np.uint8]:
    """(height, width, 4) area means of an RGB or RGBA image's premultiplied colour, with straight alpha.

    Each of the image's pixels stands for a square of `coarseness` pixels of a picture of the size `whole`.
    """
    (width, height), opaque = size, image.mode == "RGB"
    result = np.empty((height, width, 4), np.uint8)
    across, down = _Bands.of(whole[0], width, coarseness), _Bands.of(whole[1], height, coarseness)
    unchanged = whole == (width * coarseness, height * coarseness)
    step = max(1, _STRIP_PIXELS * height // (image.width * image.height))
    for top in range(0, height, step):
        rows, weights = down.pixels[top : top + step], down.weights[top : top + step]
        strip = _rows(image, int(rows[0, 0]), int(rows[-1, -1]) + 1)
        if not unchanged:
            strip = _averaged(strip, across, _Bands(rows - rows[0, 0], weights), opaque or strip[..., 3].min() == 255)
        result[top : top + step] = strip
        if opaque:
            result[top : top + step, :, 3] = 255
    return result


def _rows(image: Image.Image, top: int, bottom: int) -> NDArray[np.uint8]:
    """Pillow keeps four bytes for an RGB pixel too, and copying them is faster than dropping one."""
    stored = image.crop((0, top, image.width, bottom)).tobytes("raw", "RGBX" if image.mode == "RGB" else "RGBA")
    return np.frombuffer(stored, np.uint8).reshape(bottom - top, image.width, 4)


def _averaged(strip: NDArray[np.uint8], across: _Bands, down: _Bands, opaque: bool) -> NDArray[np.uint8]:
    values: NDArray[np.number] = strip
    if not opaque:
        values = np.multiply(strip, strip[..., 3:], dtype=np.uint16)
        values[..., 3] = strip[..., 3]
    means = across.means(_transposed(down.means(values)))
    if not opaque:
        means[..., :3] /= np.where(means[..., 3:] > 0, means[..., 3:], 1)
    return _transposed((means + 0.5).astype(np.uint8))


def _transposed(pixels: NDArray[np.generic]) -> NDArray:
    """Moves each pixel's four values as one."""
    whole_pixels = pixels.view(f"V{4 * pixels.itemsize}")
    return np.ascontiguousarray(whole_pixels.swapaxes(0, 1)).view(pixels.dtype)
