"""Choosing the moment at which a scene is taken."""

from collections.abc import Sequence
from dataclasses import replace

from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.progress import log
from rayloom.scene.scene import Scene


def _check(scene: Scene, time: float) -> None:
    if not 0 <= time <= 1:
        raise RayloomError(f"the time cannot be {time}; choose one from 0 to 1")
    if not scene.moves:
        raise RayloomError(
            "this scene does not move, so it takes no time; train a capture that has times with nsvf or mvp"
        )


def still(scene: Scene, time: float | None) -> Scene:
    """For work that takes one moment."""
    if time is not None:
        _check(scene, time)
    elif scene.moves:
        log.warning("the scene moves, and is taken at time 0; give a time for another moment")
    return scene.at(time or 0)


def timed(scene: Scene, cameras: Sequence[Camera], time: float | None) -> Sequence[Camera]:
    """All at `time`. With none, cameras that have no times of their own go through the motion once."""
    if time is not None:
        _check(scene, time)
        return [replace(camera, time=time) for camera in cameras]
    if not scene.moves or any(camera.time is not None for camera in cameras):
        return cameras
    return [replace(camera, time=index / max(len(cameras) - 1, 1)) for index, camera in enumerate(cameras)]
