"""Images with cameras, whatever format they came from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rayloom.captures import checks
from rayloom.captures.images import Header, Size, read_header, read_image
from rayloom.captures.layers import DepthMap, Mask, Matte, along_rays, inside_circle
from rayloom.captures.resampling import SourceLens
from rayloom.captures.resizing import resized
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.geometry.lenses import valid_pixels

Colour = tuple[int, int, int]


@dataclass(frozen=True)
class View:
    """One photograph and the camera that took it.

    Attributes:
        name: unique in its capture, and unchanged when the capture's folder moves.
        orientation: the EXIF orientation that turns the stored pixels into the camera's; 1 leaves them as they are.
        depth_range: the nearest and the farthest depth of what it shows, where the capture states them.
        matte, transparent: the image's alpha in a file of its own, and the colours that stand for alpha 0.
        image_circle: the radius of the usable picture around its centre, in image widths.
        source_lens: the lens that took the image, if `camera` only comes near it; what is read is resampled.
        member: in a folder of captures, the one that it belongs to.
    """

    name: str
    camera: Camera
    image: Path
    held_out: bool
    orientation: int = 1
    depth_range: tuple[float, float] | None = None
    masks: tuple[Mask, ...] = ()
    depth: DepthMap | None = None
    matte: Matte | None = None
    transparent: tuple[Colour, ...] = ()
    image_circle: float | None = None
    source_lens: SourceLens | None = None
    member: str | None = None

    def downscaled(self, factor: float) -> Self:
        return replace(self, camera=self.camera.downscaled(factor))

    @property
    def time(self) -> float | None:
        return self.camera.time

    @property
    def has_mask(self) -> bool:
        return bool(self.masks or self.image_circle or self.source_lens)

    @property
    def has_depth(self) -> bool:
        return self.depth is not None

    def read_mask(self) -> NDArray[np.bool_] | None:
        """(height, width), false where a pixel is to be ignored."""
        if not self.has_mask:
            return None
        kept = inside_circle(self.image_circle, self._size) if self.image_circle else np.ones(self._size[::-1], bool)
        for mask in self.masks:
            kept &= mask.read(self._size)
        return self.source_lens.resample_mask(kept, self.camera) if self.source_lens else kept

    def usable_pixels(self) -> NDArray[np.bool_] | None:
        """(height, width), false under a mask and beyond the lens's rim. None if every pixel counts."""
        masks = [mask for mask in (self.read_mask(), valid_pixels(self.camera)) if mask is not None]
        return np.logical_and.reduce(masks) if masks else None

    def read_depth(self) -> NDArray[np.float32] | None:
        """(height, width) in the capture's units, NaN where unknown. As rendered depth is, it is along the optical
        axis of a perspective lens, and along the ray for other lenses."""
        if self.depth is None:
            return None
        depth = self.depth.read(self._size)
        if self.source_lens:
            depth = self.source_lens.resample_depth(depth, self.camera)
        return along_rays(depth, self.camera) if self.depth.axial and self.camera.lens == "fisheye" else depth

    def read(self) -> NDArray[np.uint8]:
        """(height, width, 4) sRGB with straight alpha, at the camera's size. Safe to call from several threads."""
        if self.matte or self.transparent:
            cut_out = Image.fromarray(self._read_cut_out())
            rgba = resized(cut_out, self._size, cut_out.size)
        else:
            rgba = read_image(self.image, self._size, self.orientation)
        return self.source_lens.resample_image(rgba, self.camera) if self.source_lens else rgba

    @property
    def _size(self) -> Size:
        return self.camera.width, self.camera.height

    def _read_cut_out(self) -> NDArray[np.uint8]:
        """At full size, since reducing first would mix the backdrop into the edges."""
        size = Header(read_header(self.image).size, self.orientation).upright_size
        rgba = read_image(self.image, size, self.orientation)
        if self.matte:
            rgba[..., 3] = self.matte.read(size)
        for colour in self.transparent:
            rgba[(rgba[..., :3] == colour).all(-1), 3] = 0
        return rgba


@dataclass(frozen=True)
class PointSource:
    """A file of points, which is read once, when they are first wanted. `check` finds faults without reading it all."""

    path: Path
    read: Callable[[Path], NDArray[np.float64]]
    check: Callable[[Path], None] | None = None

    @cached_property
    def points(self) -> NDArray[np.float64]:
        points = self.read(self.path)
        points.flags.writeable = False
        return points


@dataclass(frozen=True)
class Capture:
    """The views of one scene, or of a family. `notes` are one-line messages about what was skipped or assumed."""

    source: Path
    format: str
    views: tuple[View, ...]
    notes: tuple[str, ...] = ()
    point_source: PointSource | None = None

    def points(self) -> NDArray[np.float64]:
        """(points, 3) on the scene's surfaces, from structure from motion or a scanner; none, if it has none.

        A scene trains without them, so a damaged file gives none too, and adds to `notes`.
        """
        try:
            return self.point_source.points if self.point_source else np.empty((0, 3))
        except RayloomError as error:
            object.__setattr__(self, "notes", self._without_points(error).notes)
            object.__setattr__(self, "point_source", None)
            return np.empty((0, 3))

    def with_points(self, source: PointSource) -> Self:
        """The capture with these points; or with a note, if a glance shows that they cannot be read."""
        try:
            with checks.reading(source.path, checks.MAX_DATA_BYTES):
                if source.check:
                    source.check(source.path)
        except RayloomError as error:
            return self._without_points(error)
        return replace(self, point_source=source)

    def _without_points(self, error: RayloomError) -> Self:
        return replace(self, notes=(*self.notes, f"the points are not used: {error}"), point_source=None)

    @property
    def cameras(self) -> list[Camera]:
        return [view.camera for view in self.views]

    @property
    def members(self) -> int:
        """How many captures it joins, if it is a folder of them; otherwise 0."""
        return len({view.member for view in self.views} - {None})

    @property
    def training(self) -> tuple[View, ...]:
        return tuple(view for view in self.views if not view.held_out)

    @property
    def held_out(self) -> tuple[View, ...]:
        return tuple(view for view in self.views if view.held_out)

    def downscaled(self, factor: float) -> Self:
        """The same views with each side divided by `factor`."""
        return replace(self, views=tuple(view.downscaled(factor) for view in self.views))

    def holding_out(self, every: int) -> Self:
        """Keeps views 0, `every`, 2 `every`, ... of the sorted names from training, unless there is a split already.

        Of a folder of captures, it keeps whole members.
        """
        if every < 2:
            raise RayloomError(f"{self.source}: cannot hold out one image in every {every}; choose 2 or more")
        units = {view.member or view.name for view in self.views}
        if units != {view.member or view.name for view in self.training}:
            note = f"the capture has its own split, which is kept instead of holding out one image in every {every}"
            return replace(self, notes=(*self.notes, note))
        if len(self.views) < 2:
            raise RayloomError(f"{self.source}: holding out its only image leaves none to train on; hold none out")
        names = set(sorted(units)[::every])
        views = (replace(view, held_out=True) if (view.member or view.name) in names else view for view in self.views)
        return replace(self, views=tuple(views))
