"""Images with cameras, whatever format they came from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rayloom.captures.images import read_image
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera


@dataclass(frozen=True)
class View:
    """One photograph and the camera that took it.

    Attributes:
        name: unique in its capture, and unchanged when the capture's folder moves.
        orientation: the EXIF orientation that turns the stored pixels into the camera's; 1 leaves them as they are.
        time: of a moving scene, from 0 to 1.
        depth_range: the nearest and the farthest depth of what it shows, where the capture states them.
    """

    name: str
    camera: Camera
    image: Path
    held_out: bool
    orientation: int = 1
    time: float | None = None
    depth_range: tuple[float, float] | None = None

    @property
    def has_mask(self) -> bool:
        return False

    @property
    def has_depth(self) -> bool:
        return False

    def read_mask(self) -> NDArray[np.bool_] | None:
        """(height, width), false where a pixel is to be ignored."""
        return None

    def read_depth(self) -> NDArray[np.float32] | None:
        """(height, width) in the capture's units, NaN where unknown. As rendered depth is, it is along the optical
        axis of a perspective lens, and along the ray for other lenses."""
        return None

    def read(self) -> NDArray[np.uint8]:
        """(height, width, 4) sRGB with straight alpha, at the camera's size. Safe to call from several threads."""
        return read_image(self.image, (self.camera.width, self.camera.height), self.orientation)


@dataclass(frozen=True)
class Capture:
    """The views of one scene. `notes` are one-line messages about what was skipped or assumed on the way."""

    source: Path
    format: str
    views: tuple[View, ...]
    notes: tuple[str, ...] = ()

    def points(self) -> NDArray[np.float64]:
        """(points, 3) on the scene's surfaces, from structure from motion or a scanner; none, if it has none."""
        return np.empty((0, 3))

    @property
    def cameras(self) -> list[Camera]:
        return [view.camera for view in self.views]

    @property
    def training(self) -> tuple[View, ...]:
        return tuple(view for view in self.views if not view.held_out)

    @property
    def held_out(self) -> tuple[View, ...]:
        return tuple(view for view in self.views if view.held_out)

    def downscaled(self, factor: float) -> Self:
        """The same views with each side divided by `factor`."""
        return replace(self, views=tuple(replace(view, camera=view.camera.downscaled(factor)) for view in self.views))

    def holding_out(self, every: int) -> Self:
        """Keeps views 0, `every`, 2 `every`, ... of the sorted names from training, unless there is a split already."""
        if every < 2:
            raise RayloomError(f"{self.source}: cannot hold out one image in every {every}; choose 2 or more")
        if self.held_out:
            note = f"the capture has its own split, which is kept instead of holding out one image in every {every}"
            return replace(self, notes=(*self.notes, note))
        if len(self.views) < 2:
            raise RayloomError(f"{self.source}: holding out its only image leaves none to train on; hold none out")
        names = set(sorted(view.name for view in self.views)[::every])
        return replace(self, views=tuple(replace(view, held_out=view.name in names) for view in self.views))
