"""A fitted image, or a part of it, as a picture or a file."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from rayloom.captures.resizing import Size
from rayloom.errors import RayloomError
from rayloom.exports.frames import Picture
from rayloom.files import replacing
from rayloom.progress import Progress, Status, silent
from rayloom.scene.metrics import to_bytes
from rayloom.scene.scene import WHITE, Colour
from rayloom.signals.image import SAMPLES, FittedImage, Region

_PILLOW = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".tif": "TIFF", ".tiff": "TIFF"}
SUFFIXES = (*_PILLOW, ".exr")

_LONGEST_JPEG_SIDE, _MOST_TIFF_BYTES = 65_500, 4 * 10**9


def picture_of(
    image: FittedImage,
    region: Region | None,
    size: Size | None,
    background: Colour | None,
    progress: Progress = silent,
    samples: int = SAMPLES,
) -> Picture:
    """Bytes of sRGB. They keep the image's alpha, if it has one, unless there is a background."""
    region, (width, height) = image.framed(region, size)
    picture, top = np.empty((height, width, 4 if image.has_alpha and background is None else 3), np.uint8), 0
    for strip in image.strips(region, (width, height), samples=samples):
        if image.has_alpha and background is not None:
            strip = torch.lerp(strip.new_tensor(background), strip[..., :3], strip[..., 3:])
        picture[top : top + len(strip)], top = to_bytes(strip).cpu().numpy(), top + len(strip)
        progress(Status("decoding", top / height))
    return picture


def write_picture(image: FittedImage, path: Path, region: Region | None, size: Size | None, progress: Progress) -> None:
    region, size = image.framed(region, size)
    if path.suffix.lower() == ".exr":
        _write_exr(image, path, region, size, progress)
        return
    kind = _PILLOW[path.suffix.lower()]
    if kind == "JPEG" and max(size) > _LONGEST_JPEG_SIDE:
        raise RayloomError(f"{path}: a JPEG has at most {_LONGEST_JPEG_SIDE:,} pixels a side; write a PNG or a TIFF")
    picture = picture_of(image, region, size, WHITE if kind == "JPEG" else None, progress)
    options: dict[str, Any] = {
        "PNG": {"compress_level": 3},
        "JPEG": {"quality": 95, "subsampling": 0},
        "TIFF": {"big_tiff": picture.nbytes > _MOST_TIFF_BYTES},
    }
    with replacing(path) as temporary:
        Image.fromarray(picture).save(temporary, kind, **options[kind])


def _write_exr(image: FittedImage, path: Path, region: Region, size: Size, progress: Progress) -> None:
    """Linear light, premultiplied."""
    import OpenEXR

    light, top = np.empty((size[1], size[0], 3 + image.has_alpha), np.float32), 0
    for strip in image.strips(region, size, linear=True):
        if image.has_alpha:
            strip[..., :3] *= strip[..., 3:]
        light[top : top + len(strip)], top = strip.cpu().numpy(), top + len(strip)
        progress(Status("decoding", top / len(light)))
    header = {"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}
    with replacing(path) as temporary:
        try:
            OpenEXR.File(header, {"RGBA" if image.has_alpha else "RGB": light}).write(str(temporary))
        except RuntimeError as error:
            raise OSError(0, str(error)) from error
