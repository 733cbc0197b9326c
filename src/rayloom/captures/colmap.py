"""COLMAP's sparse models, as text or binary."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from rayloom.captures import checks
from rayloom.captures.calibration import Calibration, calibrated, parameter_names
from rayloom.captures.capture import PointSource
from rayloom.captures.colmap_files import read_images, read_model, read_points
from rayloom.captures.finding import ImageFinder, image_folders, list_folders
from rayloom.captures.frames import Frame, Listing
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera

FILES = [stem + suffix for stem in ("cameras", "images", "points3D", "rigs", "frames") for suffix in (".bin", ".txt")]


def camera_from_colmap(camera: Any, cam_from_world: Any) -> Camera:
    """A `pycolmap.Camera` at the pose of a `pycolmap.Rigid3d`; the nearest camera, if no exact one exists."""
    return _calibration(camera, cam_from_world, "COLMAP's model").camera


def find_models(folder: Path) -> Path | None:
    """The folder that holds a model, or several in folders of their own."""
    places = (folder, folder / "sparse", folder / "colmap" / "sparse", folder / "colmap")
    return next((place for place in places if place.exists() and _image_files(place)), None)


def read_colmap(path: Path) -> Listing:
    """Reads the largest model in a folder, or the one to which a file belongs."""
    files = _image_files(path) if path.is_dir() else [path.with_stem("images")]
    file, images = max(((file, read_images(file)) for file in files), key=lambda model: len(model[1]))
    if not images:
        raise RayloomError(f"{file}: has no registered images; run COLMAP's mapper again, or use `rayloom poses`")
    model = read_model(file, images)
    frames = []
    for index, (name, _) in enumerate(images):
        image = model.images[index + 1]
        where = f"{file}: image {name[-100:]!r}"
        frames.append(Frame.fixed(name, _calibration(image.camera, image.cam_from_world(), where)))

    notes = []
    if len(files) > 1:
        used = f"{file.parent.parent.name}/{file.parent.name}"
        notes.append(f"of {len(files)} COLMAP models, the largest was used: {used}, with {len(images)} images")
    points = PointSource(file.with_stem("points3D"), read_points)
    by_name = sorted(frames, key=lambda frame: frame.listed or "")  # COLMAP writes them in no useful order
    return Listing("colmap", file, _finder(file.parent), frames, notes, points, by_name)


def _image_files(folder: Path) -> list[Path]:
    """The `images` file of each model. Binary comes before text, as in COLMAP."""

    def own(model: Path) -> list[Path]:
        binary = [model / "images.bin"] if any((model / f"{s}.bin").exists() for s in ("cameras", "images")) else []
        text = [model / "images.txt"] if (model / "cameras.txt").exists() else []
        return sorted(binary + text, key=lambda file: not file.exists())[:1]

    if folder.absolute().name != "sparse":
        return own(folder)
    return own(folder) + [file for model in list_folders(folder) for file in own(model)]


def _finder(model: Path) -> ImageFinder:
    """Looks from the capture's folder, which lies above `colmap/sparse/0` however much of that there is."""
    folder = Path(os.path.normpath(model.absolute()))
    if folder.parent.name == "sparse":
        folder = folder.parent
    if folder.name == "sparse":
        folder = folder.parent
    if folder.name == "colmap" and not image_folders(folder):
        return ImageFinder(folder.parent, [*image_folders(folder.parent), ".", "colmap"], home="images")
    return ImageFinder(folder, [*(image_folders(folder) or ["../images"]), "."], home="images")


def _calibration(camera: Any, cam_from_world: Any, where: str) -> Calibration:
    import pycolmap

    quaternion = checks.numbers(cam_from_world.rotation.quat, "the pose", where)
    length = np.linalg.norm(quaternion)
    if not 0.98 < length < 1.02:
        raise RayloomError(f"{where}: the pose is singular or scaled; give it a quaternion of length 1")
    matrix = np.column_stack([pycolmap.Rotation3d(quaternion / length).matrix(), cam_from_world.translation])
    parameters = dict(zip(parameter_names(camera.model_name, where), camera.params, strict=True))
    size = camera.width, camera.height
    return calibrated(checks.inverted_pose(matrix, where), size, camera.model_name, parameters, where)
