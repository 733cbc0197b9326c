"""The pictures whose cameras are sought: a folder's photographs, or frames taken from a video."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rayloom.captures.images import Size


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
