"""COLMAP's sparse models."""

from typing import Any

from rayloom.captures.calibration import Calibration, calibrated, parameter_names
from rayloom.captures.checks import inverted_pose
from rayloom.geometry.cameras import Camera


def camera_from_colmap(camera: Any, cam_from_world: Any, where: str = "COLMAP's model") -> Camera:
    """A `pycolmap.Camera` at the pose of a `pycolmap.Rigid3d`; the nearest camera, if no exact one exists."""
    return _calibration(camera, cam_from_world, where).camera


def _calibration(camera: Any, cam_from_world: Any, where: str) -> Calibration:
    parameters = dict(zip(parameter_names(camera.model_name, where), camera.params, strict=True))
    pose = inverted_pose(cam_from_world.matrix(), where)
    return calibrated(pose, (camera.width, camera.height), camera.model_name, parameters, where)
