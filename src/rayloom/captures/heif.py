"""HEIF photographs, as phones write them."""

from typing import BinaryIO

import numpy as np
import pi_heif
from PIL import Image

from rayloom.captures.colours import CURVES, WIDE_GAMUTS, developed, read_profile

_STRIP_ROWS = 16


class HeifPicture:
    """The file's primary image. The decoder applies the container's own rotation and mirroring, which an EXIF tag
    only repeats, so these pixels count as stored upright."""

    orientation = 1

    def __init__(self, file: BinaryIO) -> None:
        self._heif = pi_heif.open_heif(file, convert_hdr_to_8bit=False, remove_stride=True)
        self.size = self._heif.size
        self._profile = read_profile(self._heif.info.get("icc_profile"), self._heif.mode.partition(";")[0])
        coding = self._heif.info.get("nclx_profile", {})
        self._curve = CURVES.get(coding.get("transfer_characteristics"), "")
        self._gamut = WIDE_GAMUTS.get(coding.get("color_primaries"), "")
        self.colour_space = f"{self._gamut} {self._curve}".strip() or self._profile.name

    def decode(self) -> Image.Image:
        stored = np.atleast_3d(np.asarray(self._heif))
        pixels = np.empty((*stored.shape[:2], 4 if self._heif.has_alpha else 3), np.uint8)
        if stored.dtype == np.uint8 and not (self._curve or self._gamut or self._heif.premultiplied_alpha):
            return self._profile.applied(self._heif.to_pillow())
        top_level = 255 if stored.dtype == np.uint8 else 2**16 - 2 ** (16 - self._heif.info["bit_depth"])
        for top in range(0, len(stored), _STRIP_ROWS):
            strip, result = stored[top : top + _STRIP_ROWS] / np.float32(top_level), pixels[top : top + _STRIP_ROWS]
            if self._heif.has_alpha:
                strip, alpha = strip[..., :-1], strip[..., -1:]
                result[..., 3:] = alpha * 255 + 0.5
                if self._heif.premultiplied_alpha:
                    strip = strip / np.where(alpha > 0, alpha, 1)
            signal = (strip.clip(0, 1) * (2**16 - 1) + 0.5).astype(np.uint16)
            result[..., :3] = developed(np.broadcast_to(signal, (*signal.shape[:2], 3)), self._curve, self._gamut)
        return self._profile.applied(Image.fromarray(pixels))
