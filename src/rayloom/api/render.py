"""Rendering many cameras to files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import torch
from PIL import ImageColor

from rayloom.api.epipolar import epipolar_image
from rayloom.api.moments import timed
from rayloom.captures.camera_paths import CameraPath, read_path
from rayloom.captures.resizing import Size
from rayloom.compute import devices, threads
from rayloom.compute.team import SOLO, join
from rayloom.errors import RayloomError
from rayloom.exports import pictures
from rayloom.exports.frames import Frame, write_frames
from rayloom.files import FilePath, check_free
from rayloom.geometry import paths
from rayloom.geometry.cameras import Camera
from rayloom.progress import Progress, Status, silent
from rayloom.scene.metrics import to_bytes
from rayloom.scene.scene import WHITE, Colour, Picture, Scene
from rayloom.signals.image import FittedImage, Region

_ORBIT_FRAMES = 120


@dataclass(frozen=True)
class Rendered:
    """`ms_per_frame` is the mean after a warm-up, without writing files."""

    frames: int
    ms_per_frame: float


def orbit(scene: Scene, frames: int | None = None) -> list[Camera]:
    """A level loop among the scene's training cameras, at their size: around their subject, if they have one."""
    return paths.orbit(scene.history.viewpoints, _ORBIT_FRAMES if frames is None else frames)


def fly_through(scene: Scene, frames: int | None = None) -> list[Camera]:
    """A smooth, level path along the scene's training cameras. By default it has the frames for a calm pace."""
    return paths.fly_through(scene.history.viewpoints, frames)


def load_path(
    file: FilePath, scene: Scene, *, frames: int | None = None, fps: int = 30, world: FilePath | None = None
) -> CameraPath:
    """The cameras of nerfstudio's or instant-ngp's camera path, or of any camera file, in the scene's coordinates.

    Args:
        frames: how many to take, evenly spread; by default, as many as the file says.
        fps: the frame rate, where the file has none of its own.
        world: the dataparser_transforms.json or transforms.json that places a path, if not the one near it.
    """
    given = None if world is None else Path(world)
    return read_path(Path(file), scene.history.viewpoints, frames=frames, fps=fps, world=given)


def _colour(name: str) -> Colour | None:
    if name.lower() == "transparent":
        return None
    try:
        red, green, blue = ImageColor.getrgb(name)  # type: ignore[misc]
    except ValueError:
        raise RayloomError(
            f"{name!r} is no background; give a colour such as white or #336699, or transparent"
        ) from None
    return min(red / 255, 1), min(green / 255, 1), min(blue / 255, 1)


def _frame(picture: Picture, *, transparent: bool) -> Frame:
    rgb = torch.cat([picture.rgb, picture.opacity[..., None]], -1) if transparent else picture.rgb
    return Frame(*(None if part is None else part.cpu().numpy() for part in (to_bytes(rgb), *picture[2:])))


def render_image(
    image: FittedImage,
    output: FilePath,
    *,
    region: Region | None = None,
    size: Size | None = None,
    downscale: float = 1,
    background: str = "white",
    force: bool = False,
    progress: Progress = silent,
) -> Rendered:
    """Writes a fitted image into a folder, as 00000.png. `region` and `size` are as for its `decode`."""
    check_free(Path(output), force=force)
    if Path(output).suffix.lower() in (*pictures.SUFFIXES, ".mp4") and not Path(output).is_dir():
        raise RayloomError(f"{output}: an image is rendered into a folder; name one, or use export for one file")
    if not downscale >= 1:
        raise RayloomError(f"cannot downscale by {downscale}; choose a factor of 1 or more")
    colour, (region, (width, height)) = _colour(background), image.framed(region, size)
    size = max(round(width / downscale), 1), max(round(height / downscale), 1)
    with threads.exclusive():
        image.decode((0, 0, 1, 1))  # compiles kernels
        began = perf_counter()
        picture = pictures.picture_of(image, region, size, colour, progress)
        seconds = perf_counter() - began
    return Rendered(write_frames([Frame(picture)], Path(output), channels=["rgb"]), 1000 * seconds)


def render(
    scene: Scene,
    cameras: Sequence[Camera],
    output: FilePath,
    *,
    channels: Sequence[str] = ("rgb",),
    background: str = "white",
    time: float | None = None,
    fps: int = 30,
    distributed: bool = False,
    force: bool = False,
    progress: Progress = silent,
) -> Rendered:
    """Writes one frame for each camera: into a folder, as 00000.png and so on, or to a video if it ends in .mp4.

    Args:
        channels: any of "rgb", "depth", "normal" and "epipolar".
        background: a CSS colour, or "transparent".
        time: of a scene that moves, from 0 to 1. By default each camera has its own, or they go from 0 to 1.
        distributed: under torchrun, its processes take the frames in turn, and the first one writes them.
        force: replace an existing output.
    """
    team = join(scene.device) if distributed else SOLO
    team.led(lambda: check_free(Path(output), force=force))
    colour, cameras, seconds = _colour(background), timed(scene, cameras, time), []

    def picture(camera: Camera) -> Picture:
        began = perf_counter()
        result = scene.render(camera, background=colour, depth="depth" in channels, normals="normal" in channels)
        devices.wait(scene.device)
        seconds.append(perf_counter() - began)
        return result

    def own_frames() -> Iterator[Frame]:
        for index, camera in enumerate(cameras[team.rank :: team.size]):
            if index == 0:
                picture(camera)  # compiles kernels and allocates buffers
                seconds.clear()
            frame = _frame(picture(camera), transparent=colour is None)
            if "epipolar" in channels:
                slid = epipolar_image(scene, camera, background=colour or WHITE)
                frame = frame._replace(epipolar=to_bytes(slid).cpu().numpy())
            yield frame

    def all_frames() -> Iterator[Frame]:
        own = own_frames()
        for index in range(len(cameras)):
            yield Frame.unpacked(team.receive(rank)) if (rank := index % team.size) else next(own)
            progress(Status("rendering", (index + 1) / len(cameras), f"{index + 1} frames"))

    with threads.exclusive():
        if team.leads:
            write_frames(all_frames(), Path(output), channels=channels, fps=fps)
        else:
            for frame in own_frames():
                team.send(frame.packed())
    return Rendered(len(cameras), 1000 * team.numbers(sum(seconds), how="max")[0] / len(cameras))
