"""Captures that need no download."""

from pathlib import Path

from rayloom.captures.capture import Capture
from rayloom.compute import threads
from rayloom.errors import RayloomError
from rayloom.files import FilePath, check_free
from rayloom.progress import Progress, silent
from rayloom.synthetic.families import FAMILIES, write_family
from rayloom.synthetic.octopus import write_video
from rayloom.synthetic.scenes import SCENES, write_capture

MAX_SIZE, MAX_VIEWS, MAX_COUNT = 4096, 1000, 10_000

_VIDEO = "octopus"


def generate(
    name: str,
    folder: FilePath,
    *,
    size: int | None = None,
    views: int | None = None,
    count: int | None = None,
    progress: Progress = silent,
) -> Capture:
    """Ray-traces a capture into a new or empty folder, with some views held out.

    Args:
        name: a family, "chairs" or "rooms"; "octopus", a video from several cameras with tracked meshes; or one
            scene, "still-life", "wire", "landscape" or "juggler".
        size: of each side of the pictures.
        views: the training cameras, of each member or moment.
        count: a family's training members, or the video's moments.
    """
    if name not in (names := (*FAMILIES, _VIDEO, *SCENES)):
        raise RayloomError(f"there is no generated capture called {name!r}; choose one of {', '.join(names)}")
    for option, value, low, high in (
        ("size", size, 16, MAX_SIZE),
        ("views", views, 2, MAX_VIEWS),
        ("count", count, 2, MAX_COUNT),
    ):
        if value is not None and value not in range(low, high + 1):
            raise RayloomError(f"the {option} cannot be {value}; choose a whole number from {low} to {high}")
    if count and name in SCENES:
        raise RayloomError(f"{name} is one scene, and takes no count; leave it out")
    folder = Path(folder)
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):  # an earlier family's members would join in
        raise RayloomError(f"{folder}: already exists; choose a new or an empty folder")
    check_free(folder, force=False)
    with threads.exclusive():
        if name in FAMILIES:
            return write_family(
                name, folder, size=size or 64, views=views or 12, members=count or 1000, progress=progress
            )
        if name == _VIDEO:
            return write_video(folder, size=size or 128, views=views or 16, moments=count or 32, progress=progress)
        return write_capture(name, folder, size=size or 400, views=views or 100, test_views=8)
