"""Captures by their path, whether or not they came with poses."""

from collections.abc import Sequence

import numpy as np

from rayloom.api.poses import kept_capture, posed_capture
from rayloom.captures.capture import Capture
from rayloom.captures.load import NoPosesError, load_capture
from rayloom.errors import RayloomError
from rayloom.files import FilePath
from rayloom.geometry.cameras import Camera
from rayloom.progress import Progress, silent


def open_capture(path: FilePath, *, progress: Progress = silent) -> Capture:
    """As `load_capture`; but poses are recovered for a video or a folder of photographs, and kept for the next time."""
    try:
        return load_capture(path)
    except NoPosesError as error:
        return posed_capture(error.pictures, progress=progress)


def reopen_capture(path: FilePath, trained: Sequence[Camera]) -> Capture:
    """The capture of a model that was `trained` on some of its cameras.

    Poses that were recovered anew would lie in another world.
    """
    try:
        return load_capture(path)
    except NoPosesError as error:
        capture = kept_capture(error.pictures)
        if capture and any(np.allclose(camera.pose, trained[0].pose) for camera in capture.cameras):
            return capture
        raise RayloomError(
            f"{error.pictures}: has no poses of this model, or has changed since; "
            "give the folder with the transforms.json that the model was trained on"
        ) from error
