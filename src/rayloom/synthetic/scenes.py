"""The generated scenes by name, their cameras, and their pictures as a capture."""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rayloom.captures.capture import Capture
from rayloom.captures.load import load_capture
from rayloom.captures.transforms_writer import write_transforms
from rayloom.errors import RayloomError
from rayloom.files import replacing
from rayloom.geometry.cameras import Camera
from rayloom.synthetic import juggler, landscape, still_life, wire
from rayloom.synthetic.lighting import Lighting
from rayloom.synthetic.shapes import Shape, around
from rayloom.synthetic.tracer import World, trace

_GOLDEN_SHARE, _SILVER_SHARE = (5**0.5 - 1) / 2, 2**0.5 - 1
_TEST_MARGIN = 0.15  # of the range of heights, at each end, where only training cameras stand
_PNG_EFFORT = 2  # more takes longer than tracing the picture does


@dataclass(frozen=True)
class SyntheticScene:
    """Shapes under a light, with cameras on a band of a sphere about `target`.

    Attributes:
        elevations: the band's edges, in degrees.
        zoom: the focal length, in picture widths.
        moves: whether `shapes` takes a time. Each camera then has its own.
    """

    shapes: Callable[..., list[Shape]]
    lighting: Lighting
    target: tuple[float, float, float]
    distance: float
    elevations: tuple[float, float]
    zoom: float
    seed: int
    moves: bool = False

    @functools.cached_property
    def world(self) -> World:
        return World.of(self.shapes(), self.lighting)

    def world_for(self, camera: Camera) -> World:
        return World.of(self.shapes(camera.time or 0), self.lighting) if self.moves else self.world

    def camera(self, azimuth: float, elevation: float, size: int) -> Camera:
        """A square camera; angles are in degrees."""
        offset = around(azimuth, np.cos(np.radians(elevation)), np.sin(np.radians(elevation)))
        eye = self.target + self.distance * offset
        return Camera.looking_at(eye, self.target, width=size, height=size, focal=self.zoom * size)

    def cameras(self, count: int, size: int, *, held_out: bool = False) -> list[Camera]:
        """A golden spiral, which covers the band evenly. Held-out cameras follow another, inside a narrower band."""
        margin, turn = (_TEST_MARGIN, -_GOLDEN_SHARE) if held_out else (0.0, _GOLDEN_SHARE)
        low, high = np.sin(np.radians(self.elevations))
        shares = margin + (1 - 2 * margin) * (np.arange(count) + 0.5) / max(count, 1)
        elevations = np.degrees(np.arcsin(low + (high - low) * shares))
        azimuths = 360 * (np.random.default_rng([self.seed, held_out]).random() + turn * np.arange(count))
        cameras = [self.camera(*angles, size) for angles in zip(azimuths, elevations, strict=True)]
        if not self.moves:
            return cameras
        times = (np.arange(count) + 0.5) / count if held_out else np.linspace(0, 1, count)
        order = np.argsort(np.arange(count) * _SILVER_SHARE % 1)  # so that near times are seen from far apart
        return [replace(cameras[index], time=float(time)) for index, time in zip(order, times, strict=True)]


SCENES = {
    "still-life": SyntheticScene(still_life.shapes, Lighting(), (0, 0, -0.12), 4.0, (4, 70), zoom=1.53, seed=1),
    "wire": SyntheticScene(wire.shapes, Lighting(), (0, 0, 0), 4.0, (-30, 70), zoom=1.43, seed=2),
    "landscape": SyntheticScene(landscape.shapes, landscape.DAYLIGHT, (0, 0, 0.9), 3.6, (2, 20), zoom=0.9, seed=3),
    "juggler": SyntheticScene(juggler.shapes, Lighting(), (0, 0, -0.1), 4.0, (5, 60), zoom=1.6, seed=4, moves=True),
}


def photograph(name: str, camera: Camera) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """(height, width, 4) sRGB with straight alpha, and (height, width) depth.

    Depth is at pixel centres, as `Camera.depth_axis` says, and NaN where nothing is hit.
    """
    return trace(_scene(name).world_for(camera), camera)


def write_capture(
    name: str, folder: Path, *, size: int, views: int, test_views: int, through: Callable[[Camera], Camera] = replace
) -> Capture:
    """Writes PNGs with `transforms_train.json` and `transforms_test.json`, and loads them back.

    The cameras are square pinholes, unless `through` makes others of them, as `Camera.panoramic` does.
    """
    scene = _scene(name)
    if size < 1 or views < 1 or test_views < 0:
        raise RayloomError(
            f"{folder}: cannot hold {views} views and {test_views} test views of {size} pixels; "
            "choose at least one view and one pixel, and no negative count"
        )
    if not test_views:
        (folder / "transforms_test.json").unlink(missing_ok=True)  # an earlier capture's would be loaded
    splits = {"train": scene.cameras(views, size), "test": scene.cameras(test_views, size, held_out=True)}
    for split, pinholes in splits.items():
        if cameras := [through(camera) for camera in pinholes]:
            pictures = (trace(scene.world_for(camera), camera)[0] for camera in cameras)
            write_views(folder / f"transforms_{split}.json", split, cameras, pictures)
    return load_capture(folder)


def write_views(file: Path, images: str, cameras: Sequence[Camera], pictures: Iterable[NDArray[np.uint8]]) -> None:
    """A transforms file, and its pictures in the folder `images` beside it."""
    names = [f"{images}/{index:05d}.png" for index in range(len(cameras))]
    with ThreadPoolExecutor() as writers:
        list(writers.map(_write_png, [file.parent / each for each in names], pictures))
    write_transforms(file, cameras, names)


def _scene(name: str) -> SyntheticScene:
    if name not in SCENES:
        raise RayloomError(f"there is no generated scene called {name!r}; choose one of {', '.join(SCENES)}")
    return SCENES[name]


def _write_png(path: Path, rgba: NDArray[np.uint8]) -> None:
    with replacing(path) as temporary:
        Image.fromarray(rgba).save(temporary, "PNG", compress_level=_PNG_EFFORT)
