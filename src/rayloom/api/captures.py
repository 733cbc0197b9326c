"""Captures by their path, whether or not they came with poses."""

from rayloom.api.models import FilePath
from rayloom.api.poses import kept_capture, posed_capture
from rayloom.captures.capture import Capture
from rayloom.captures.load import NoPosesError, load_capture
from rayloom.errors import RayloomError
from rayloom.progress import Progress, silent


def open_capture(path: FilePath, *, progress: Progress = silent) -> Capture:
    """As `load_capture`; but poses are recovered for a video or a folder of photographs, and kept for the next time."""
    try:
        return load_capture(path)
    except NoPosesError as error:
        return posed_capture(error.pictures, progress=progress)


def reopen_capture(path: FilePath) -> Capture:
    """The capture that a model was trained on. Poses that were recovered anew would lie in another world."""
    try:
        return load_capture(path)
    except NoPosesError as error:
        if capture := kept_capture(error.pictures):
            return capture
        raise RayloomError(
            f"{error.pictures}: has no poses, or has changed since they were recovered; "
            "give the folder with the transforms.json that the model was trained on"
        ) from error
