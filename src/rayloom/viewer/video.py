"""Writing a route as a video, under a name that nothing else has."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rayloom.errors import RayloomError
from rayloom.exports.frames import Frame, write_frames
from rayloom.viewer.route import Route
from rayloom.viewer.shots import Look, Photographer, Shot

FPS = 30


class Take(NamedTuple):
    """A video to be made. It is rendered `strip_rays` at a time."""

    route: Route
    seconds: float
    size: tuple[int, int]
    look: Look
    strip_rays: float


def write_video(
    take: Take, photographer: Photographer, folder: Path, title: str, between: Callable[[float], None]
) -> Path:
    """`between` gets the share that is done after each strip. If it raises, no file is left."""

    def frames() -> Iterator[Frame]:
        shares = np.linspace(0, 1, max(round(take.seconds * FPS), 2))
        for index, share in enumerate(shares):
            strips = []
            for strip in photographer.strips(Shot(take.route.at(share), *take.size, take.look), take.strip_rays):
                strips.append(strip)
                between(index / len(shares))
            yield Frame(rgb=np.concatenate(strips))

    path = _claim(folder, title)
    try:
        write_frames(frames(), path, channels=["rgb"], fps=FPS)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return path


def _claim(folder: Path, title: str) -> Path:
    """Creates the first free TITLE-N.mp4, empty, so that not even another viewer can take the name meanwhile."""
    stem = re.sub(r"\W+", "-", title).strip("-")[:50] or "video"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return next(path for number in itertools.count(1) if _created(path := folder / f"{stem}-{number}.mp4"))
    except OSError as error:
        raise RayloomError(f"{folder}: cannot be written ({error.strerror}); choose another with --videos") from error


def _created(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
