"""Writing a route as a video, under a name that nothing else has."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rayloom.exports.frames import Frame, write_frames
from rayloom.viewer.names import claimed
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

    with claimed(folder, title, ".mp4") as path:
        write_frames(frames(), path, channels=["rgb"], fps=FPS)
    return path
