"""OpenEXR pictures: linear light with premultiplied alpha."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import OpenEXR
from numpy.typing import NDArray
from PIL import Image

from rayloom.captures.colours import CHROMATICITIES, encoded, to_srgb_primaries
from rayloom.errors import RayloomError

_STRIP_ROWS = 16
_BRIGHTEST = 1e6  # stands for infinity, and leaves room for sums
_LEAST_ALPHA = 1e-6


class ExrPicture:
    """The display window of the file's first part. Where the data window does not reach, every channel is zero."""

    orientation = 1

    def __init__(self, path: Path) -> None:
        self._path = path
        header = OpenEXR.File(str(path), header_only=True).header()
        if header["type"] not in (OpenEXR.scanlineimage, OpenEXR.tiledimage):
            raise RayloomError(f"{path}: holds deep pixels; flatten it")
        shown, stored = (np.array(header[name], np.int64) for name in ("displayWindow", "dataWindow"))
        self.size, self.data_size = (tuple((last - first + 1).tolist()) for first, last in (shown, stored))
        self._corner = (stored[0] - shown[0]).tolist()
        whole = [channel.name for channel in header["channels"] if channel.xSampling == channel.ySampling == 1]
        self._colours, self._alpha = self._layer(whole)
        if "RY" in [channel.name for channel in header["channels"]]:
            raise RayloomError(f"{path}: holds luminance and chroma; save it with R, G and B channels")
        chromaticities = tuple(header.get("chromaticities", CHROMATICITIES["sRGB"]))
        known = (name for name, values in CHROMATICITIES.items() if np.allclose(values, chromaticities, atol=1e-3))
        gamut = next(known, "with its own primaries")
        self.colour_space = "linear" if gamut == "sRGB" else f"linear {gamut}"
        with np.errstate(all="ignore"):
            self._matrix = None if gamut == "sRGB" else to_srgb_primaries(chromaticities)
        if self._matrix is not None and not np.isfinite(self._matrix).all():
            raise RayloomError(f"{path}: has impossible chromaticities; save it again")

    def _layer(self, channels: Collection[str]) -> tuple[list[str], str | None]:
        """The channels of the unnamed layer, else of Blender's finished picture, else of the only layer in colour."""
        layers = [name[:-1] for name in channels if name.rpartition(".")[2] == "R"]
        layers = [layer for layer in layers if f"{layer}G" in channels and f"{layer}B" in channels]
        finished = [layer for layer in layers if layer.endswith("Combined.")]
        if "" in layers or "Y" in channels:
            layer = ""
        elif len(finished or layers) == 1:
            (layer,) = finished or layers
        else:
            raise RayloomError(f"{self._path}: has no single layer of colours; save it with R, G and B channels")
        colours = [layer + name for name in "RGB"] if layer in layers else ["Y"] * 3
        return colours, f"{layer}A" if f"{layer}A" in channels else None

    def light_strips(self) -> Iterator[tuple[NDArray[np.float32], NDArray[np.float32]]]:
        """From the top: linear light in sRGB's primaries (rows, width, 3), and straight alpha (rows, width, 1)."""
        channels = OpenEXR.File(str(self._path), separate_channels=True).channels()
        planes = [channels[name].pixels for name in (*self._colours, self._alpha) if name]
        (left, top), (width, height) = self._corner, self.size
        columns = slice(*np.clip([left, left + self.data_size[0]], 0, width))
        for first in range(0, height, _STRIP_ROWS):
            strip = np.zeros((min(_STRIP_ROWS, height - first), width, 4), np.float32)
            strip[..., 3] = self._alpha is None
            rows = slice(*np.clip([top - first, top + self.data_size[1] - first], 0, len(strip)))
            if strip[rows, columns].size:
                stored = np.s_[
                    rows.start + first - top : rows.stop + first - top, columns.start - left : columns.stop - left
                ]
                strip[rows, columns, : len(planes)] = np.stack([plane[stored] for plane in planes], -1)
            strip = np.where(np.isnan(strip), 0, strip.clip(-_BRIGHTEST, _BRIGHTEST))
            alpha = strip[..., 3:].clip(0, 1)
            light = strip[..., :3] / np.maximum(alpha, _LEAST_ALPHA)
            yield light if self._matrix is None else light @ self._matrix, alpha

    def decode(self) -> Image.Image:
        pixels = np.empty((self.size[1], self.size[0], 4 if self._alpha else 3), np.uint8)
        for number, (light, alpha) in enumerate(self.light_strips()):
            rows = pixels[number * _STRIP_ROWS : (number + 1) * _STRIP_ROWS]
            rows[..., :3], rows[..., 3:] = encoded(light), alpha * 255 + 0.5
        return Image.fromarray(pixels)
