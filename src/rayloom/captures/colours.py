"""Colours as 8-bit sRGB: from linear light, from a broadcast signal, and through an ICC profile."""

import functools
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

if TYPE_CHECKING:
    from torch import Tensor

# The keys are the code points of ITU-T H.273. Its other curves are shown as sRGB's is.
CURVES = {8: "linear", 16: "PQ", 18: "HLG"}
WIDE_GAMUTS = {9: "BT.2020", 12: "Display P3"}

_D65 = (0.3127, 0.3290)
CHROMATICITIES = {  # x and y of red, green, blue and white
    "sRGB": (0.640, 0.330, 0.300, 0.600, 0.150, 0.060, *_D65),
    "Display P3": (0.680, 0.320, 0.265, 0.690, 0.150, 0.060, *_D65),
    "BT.2020": (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, *_D65),
    "ACEScg": (0.713, 0.293, 0.165, 0.830, 0.128, 0.044, 0.32168, 0.33767),
    "ACES2065-1": (0.7347, 0.2653, 0.0, 1.0, 0.0001, -0.077, 0.32168, 0.33767),
}

_BRADFORD_CONES = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # a sheet of paper in HDR, and the display on which HLG is defined
_KNEE = 0.6  # of white; brighter light is compressed into the rest of sRGB's range
_LEVELS, _WHITE_SLOPE = 2**16 - 1, 1.055 / 2.4
_LONGEST_NAME = 40


@functools.lru_cache(maxsize=16)
def to_srgb_primaries(chromaticities: Sequence[float]) -> NDArray[np.float32]:
    """The matrix that rows of linear colours are multiplied by. Their white becomes sRGB's."""

    def to_cones(values: Sequence[float]) -> NDArray[np.float64]:
        x, y = np.reshape(values, (4, 2)).T
        cones = _BRADFORD_CONES @ np.stack([x, y, 1 - x - y])
        return cones[:, :3] * np.linalg.solve(cones[:, :3], cones[:, 3]) / cones[:, 3:]

    return np.linalg.solve(to_cones(CHROMATICITIES["sRGB"]), to_cones(chromaticities)).T.astype(np.float32)


def encoded(light: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Linear light from 0 to 1 on sRGB's curve; the rest is clipped."""
    return _srgb_table().take((light.clip(0, 1) * _LEVELS + 0.5).astype(np.uint16))


def developed(signal: NDArray[np.uint16], curve: str, gamut: str) -> NDArray[np.uint8]:
    """(..., 3) signal with one of `CURVES` and one of `WIDE_GAMUTS`, or "" for sRGB's own, as sRGB.

    One tone curve serves every picture, so that they agree with each other.
    """
    light = light_table(curve).take(signal)
    if curve == "HLG":  # its signal is the scene's light; a display adds a gamma of 1.2 to the luminance
        light *= (_HLG_PEAK_NITS / _WHITE_NITS * (light @ _BT2020_LUMINANCE) ** 0.2)[..., None]
    if gamut:
        light = light @ to_srgb_primaries(CHROMATICITIES[gamut])
    if curve in ("HLG", "PQ"):  # all three channels by the same factor, which keeps a highlight's hue
        peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]).clip(min=_KNEE)
        light *= ((1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak)[..., None]
    return encoded(light)


@functools.cache
def _srgb_table() -> NDArray[np.uint8]:
    return np.rint(255 * extended_srgb(np.linspace(0, 1, _LEVELS + 1))).astype(np.uint8)


def extended_srgb(light: NDArray[np.floating]) -> NDArray[np.floating]:
    """sRGB's curve, which goes on above white as a logarithm of the same slope."""
    light = light.clip(min=0)
    curve = 1.055 * np.minimum(light, 1) ** (1 / 2.4) - 0.055 + _WHITE_SLOPE * np.log(np.maximum(light, 1))
    return np.where(light <= 0.0031308, 12.92 * light, curve)


def light_of_extended(signal: "Tensor") -> "Tensor":
    """The inverse of `extended_srgb`."""
    curve = ((signal.clamp(0, 1) + 0.055) / 1.055) ** 2.4 * ((signal.clamp(min=1) - 1) / _WHITE_SLOPE).exp()
    return curve.where(signal > 0.04045, signal / 12.92)


@functools.cache
def light_table(curve: str) -> NDArray[np.float32]:
    """Linear light for each 16-bit level, by ITU-R BT.2100 or by sRGB's curve."""
    light = signal = np.linspace(0, 1, _LEVELS + 1)
    if curve == "HLG":
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    elif curve == "PQ":
        root = signal ** (1 / 78.84375)
        light = 10_000 / _WHITE_NITS * ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** 6.27739464
    elif curve != "linear":
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


class Profile(NamedTuple):
    """A colour space's name, and the conversion to sRGB if it needs one."""

    name: str = "sRGB"
    transform: ImageCms.ImageCmsTransform | None = None

    def applied(self, image: Image.Image) -> Image.Image:
        """The image as sRGB: in mode RGBA if it can be transparent, and otherwise in mode RGB."""
        if image.mode.startswith("I;16"):  # Pillow's conversion clips at 255 instead of scaling
            grey = np.asarray(image)
            alpha = np.where(grey == image.info.get("transparency", -1), np.uint8(0), np.uint8(255))
            image = Image.fromarray(np.dstack([np.rint(grey / np.float32(257)).astype(np.uint8), alpha]))
        plain = _in_mode(image, "RGBA" if image.has_transparency_data else "RGB")
        if self.transform is None:
            return plain
        srgb = self.transform.apply(_in_mode(image if image.mode == "CMYK" else plain, self.transform.input_mode))
        if plain.mode == "RGBA":
            srgb.putalpha(plain.getchannel("A"))
        return srgb


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)  # which would copy


@functools.lru_cache(maxsize=16)
def read_profile(icc: bytes | None, image_mode: str) -> Profile:
    """An image is sRGB if it has no profile, or one that was left over from another colour model."""
    if not icc:
        return Profile()
    profile = ImageCms.getOpenProfile(io.BytesIO(icc))
    if image_mode == "CMYK":
        usable = {"CMYK": "CMYK"}
    else:
        usable = {"RGB": "RGB"} | ({"GRAY": "L"} if image_mode.startswith(("L", "I;16")) else {})
    mode = usable.get(profile.profile.xcolor_space.strip())
    if mode is None:
        return Profile()
    transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    if mode == "RGB":  # most profiles are one of many spellings of sRGB, and applying one costs more than decoding
        colours = np.mgrid[0:256:15, 0:256:15, 0:256:15].reshape(3, 1, -1).T.astype(np.uint8)
        if np.allclose(np.asarray(transform.apply(Image.fromarray(colours))), colours, atol=1, rtol=0):
            return Profile()
    name = "".join(filter(str.isprintable, profile.profile.profile_description or "")).strip()
    return Profile(name[:_LONGEST_NAME] or "an unnamed ICC profile", transform)
