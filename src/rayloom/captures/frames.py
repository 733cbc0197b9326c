"""What the reader of every format gives: a list of frames. They become views or cameras here."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from rayloom.captures import checks
from rayloom.captures.calibration import Calibration
from rayloom.captures.capture import Colour, PointSource, View
from rayloom.captures.finding import ImageFinder, comparable
from rayloom.captures.images import Header, Size, read_header
from rayloom.captures.layers import DepthMap, Mask, Matte
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera


class NoImagesError(RayloomError):
    """A camera file is sound, but its photographs are not there."""


@dataclass(frozen=True)
class Frame:
    """A camera as its file lists it. The attributes that `View` has too mean the same.

    Attributes:
        listed: the image's path as the file gives it, if it does.
        calibrate: takes the image's size, which serves only if the file states none.
        mask, depth: their paths are as the file gives them.
    """

    listed: str | None
    calibrate: Callable[[Size | None], Calibration]
    states_size: bool = True
    held_out: bool = False
    time: float | None = None
    depth_range: tuple[float, float] | None = None
    mask: Mask | None = None
    depth: DepthMap | None = None
    transparent: tuple[Colour, ...] = ()
    image_circle: float | None = None  # in pixels of the stated size

    @classmethod
    def fixed(
        cls, listed: str | None, calibration: Calibration, depth_range: tuple[float, float] | None = None
    ) -> Self:
        """A frame whose file states its size."""
        return cls(listed, lambda _: calibration, depth_range=depth_range)


class Listing(NamedTuple):
    """A camera file's contents.

    Attributes:
        frames: in the file's order.
        used: the frames that become views, if not all do or their order is another.
        refusal: why the frames cannot become views, although they are sound as cameras.
    """

    format: str
    file: Path
    finder: ImageFinder
    frames: Sequence[Frame]
    notes: Sequence[str] = ()
    points: PointSource | None = None
    used: Sequence[Frame] | None = None
    refusal: str | None = None


def cameras_of(listing: Listing) -> list[Camera]:
    """Every frame's camera. Where no size is stated it is the frame's image's, or failing that the first image's."""
    sizes: list[Size | None] = []
    for frame in listing.frames:
        image = listing.finder.find(frame.listed) if frame.listed and not frame.states_size else None
        sizes.append(_header(image).size if image else None)
    first = next(filter(None, sizes), None)
    pairs = zip(listing.frames, sizes, strict=True)
    return [replace(frame.calibrate(size or first).camera, time=frame.time) for frame, size in pairs]


def views_of(listing: Listing) -> tuple[list[View], list[str]]:
    """Joins the frames with their images, and says what was skipped or assumed."""
    if listing.refusal:
        raise RayloomError(listing.refusal)
    frames = listing.frames if listing.used is None else listing.used
    found = [(frame, image) for frame in frames if frame.listed and (image := listing.finder.find(frame.listed))]
    if all(frame.held_out for frame, _ in found):
        raise _no_images(listing, next((frame.listed for frame in frames if not frame.held_out), None))
    headers = [_header(image) for _, image in found]
    # COLMAP, Metashape, instant-ngp and nerfstudio ignore orientation tags: only stated sizes can show that they apply.
    upright = any(
        header.orientation >= 5 and not _fits(frame.calibrate(header.size).camera, header.size)
        for (frame, _), header in zip(found, headers, strict=True)
    )
    views = []
    lost_masks = lost_depths = ignored_tags = 0
    for (frame, image), header in zip(found, headers, strict=True):
        view = _fitted_view(listing, frame, image, header, upright)
        mask, depth = (layer and listing.finder.find_file(str(layer.path)) for layer in (frame.mask, frame.depth))
        masks = [replace(frame.mask, path=mask)] if frame.mask and mask else _masks_in_folder(listing.finder, image)
        if frame.depth and depth:
            view = replace(view, depth=replace(frame.depth, path=depth).over(header, view.orientation))
        views.append(_with_masks(view, masks, header, listing.finder))
        lost_masks += bool(frame.mask and not masks)
        lost_depths += bool(frame.depth and not depth)
        ignored_tags += view.orientation != header.orientation
    distinct = _distinct(views, listing.file)
    counts = {
        f"{{}} of {len(frames)} listed images are missing and were skipped": len(frames) - len(found),
        "{} listed masks are missing, so their images are used whole": lost_masks,
        "{} listed depth maps are missing and were skipped": lost_depths,
        "the orientation tags of {} images were ignored: cameras describe the stored pixels": ignored_tags,
        "{} frames repeat an earlier frame and were skipped": len(views) - len(distinct),
        "{} images are resampled to a simpler lens than their own": sum(bool(view.source_lens) for view in distinct),
    }
    notes = [note.format(count) for note, count in counts.items() if count]
    spaces = Counter(header.colour_space for header in headers if header.colour_space != "sRGB")
    notes += [f"{count} images are converted from {space} to sRGB" for space, count in spaces.items()]
    return distinct, [*notes, *listing.notes]


def _no_images(listing: Listing, example: str | None) -> NoImagesError:
    home = listing.finder.home
    for folder in (home, *(home / parent for parent in Path(comparable(example or "")).parents)):
        if os.path.isfile(folder):  # noqa: PTH113 (pathlib's raises for a name that is too long)
            return NoImagesError(f"{folder}: is a file where a folder belongs; put the folder of images in its place")
    such_as = f", such as {example[-100:]!r}" if example else ""
    return NoImagesError(f"{listing.file}: none of its training images exists{such_as}; put them in {home}")


def _header(image: Path) -> Header:
    header = read_header(image)
    checks.checked_size(*header.size, str(image))
    return header


def _fits(camera: Camera, size: Size) -> bool:
    return checks.same_aspect((camera.width, camera.height), size)


def _fitted_view(listing: Listing, frame: Frame, image: Path, header: Header, upright: bool) -> View:
    """The view at its image's size, turned the way that the stated size allows."""
    choices = [(header.upright_size, header.orientation), (header.size, 1)]
    for size, orientation in choices if upright else reversed(choices):
        camera, source_lens = frame.calibrate(size)
        if _fits(camera, size):
            return View(
                listing.finder.name(image),
                replace(camera.resized(*size), time=frame.time),
                image,
                frame.held_out,
                orientation,
                frame.depth_range,
                transparent=frame.transparent,
                image_circle=frame.image_circle and frame.image_circle / camera.width,
                source_lens=source_lens,
            )
    raise RayloomError(
        f"{image}: is {header.size[0]}x{header.size[1]}, another aspect ratio than the "
        f"{camera.width}x{camera.height} in {listing.file.name}; use images that are not cropped or rotated"
    )


def _masks_in_folder(finder: ImageFinder, image: Path) -> list[Mask]:
    """COLMAP's way: `images/a.jpg` has the mask `masks/a.jpg.png`. Other tools leave out one of the suffixes."""
    name = finder.name(image)
    above = "../" if name.startswith("../") else ""
    first, _, rest = name.removeprefix(above).partition("/")
    name = rest if rest and first.lower().startswith(("images", "rgb", "photos")) else name.removeprefix(above)
    for listed in (f"{name}.png", f"{name.removesuffix(image.suffix)}.png", name):
        if (path := finder.find_file(f"{above}masks/{listed}")) and path != image:
            return [Mask(path=path)]
    return []


def _with_masks(view: View, masks: list[Mask], header: Header, finder: ImageFinder) -> View:
    """Adds these masks, and the files that instant-ngp keeps beside an image."""
    image = view.image
    if rays := finder.beside(image, f"rays_{image.stem}.dat"):
        raise RayloomError(f"{rays}: files with a ray for each pixel are not supported; move them away to go on")
    if dynamic := finder.beside(image, f"dynamic_mask_{image.stem}.png"):
        masks = [*masks, Mask(path=dynamic, ignores="non-zero")]
    for name in (image.name, image.stem):
        if matte := finder.beside(image, f"{name}.alpha{image.suffix}"):
            view = replace(view, matte=Matte(path=matte).over(header, view.orientation))
    return replace(view, masks=tuple(mask.over(header, view.orientation) for mask in masks))


def _distinct(views: Sequence[View], file: Path) -> list[View]:
    """Keeps each image's first view, so that one in both splits is trained on and never scored."""
    first: dict[str, View] = {}
    for view in views:
        kept = first.setdefault(view.name, view)
        if kept.image != view.image or not np.array_equal(kept.camera.pose, view.camera.pose):
            raise RayloomError(f"{file}: different frames use the image {view.name!r}; give each frame its own")
    return list(first.values())
