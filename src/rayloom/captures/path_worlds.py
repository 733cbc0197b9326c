"""The normalised worlds in which nerfstudio and instant-ngp save camera paths, and the way back to the capture's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rayloom.captures import checks
from rayloom.captures.transforms_file import FLIP_Y_AND_Z, read_entries, read_json
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Array, Camera
from rayloom.geometry.gaze import poses_of
from rayloom.progress import log

_FOLDERS_ABOVE = 3
_NGP_SCALE, _NGP_OFFSET = 0.33, 0.5
_NGP_AXES = np.eye(3)[[1, 2, 0]]
_SMALLEST_SCALE = 1e-20
# What nerfstudio's importer does to COLMAP's world today, and what it did before.
_IMPORTERS = np.diag([1.0, 1, -1, 1])[:, [0, 2, 1, 3]], np.diag([1.0, 1, -1, 1])[:, [1, 0, 2, 3]]
_UPRIGHT, _CENTRED = np.cos(np.radians(10)), 0.2  # the model's cameras may be only some of nerfstudio's


class World(NamedTuple):
    """The capture's point p is at scale * (motion @ p) there. `motion` is a rigid 4x4 matrix."""

    motion: Array
    scale: float

    def to_capture(self, poses: Array) -> Array:
        """(poses, 4, 4) camera-to-world matrices."""
        unscaled = poses.copy()
        unscaled[:, :3, 3] /= self.scale
        return np.linalg.inv(self.motion) @ unscaled


class Keys(NamedTuple):
    """A JSON object, and where it is, which begins each message."""

    values: dict[str, Any]
    where: str

    @classmethod
    def of(cls, value: Any, where: Path | str) -> "Keys":
        if not isinstance(value, dict):
            raise RayloomError(f"{where}: is not a JSON object; save the file again")
        return cls(value, str(where))

    @classmethod
    def read(cls, path: Path) -> "Keys":
        return cls.of(read_json(path), path)

    def array(self, key: str, *shapes: tuple[int, ...], default: float | None = None) -> Array:
        if (value := self.values.get(key, default)) is None:
            raise RayloomError(f'{self.where}: has no "{key}"; add it')
        array = checks.numbers(value, f'"{key}"', self.where)
        if array.shape not in shapes or isinstance(value, bool):
            wanted = f"{'x'.join(map(str, shapes[0]))} numbers" if shapes[0] else "one number"
            raise RayloomError(f'{self.where}: "{key}" is not {wanted}; correct it')
        return array

    def number(self, key: str, default: float | None = None) -> float:
        return float(self.array(key, (), default=default))

    def scale(self, key: str, default: float | None = None) -> float:
        if (value := self.number(key, default)) < _SMALLEST_SCALE:
            raise RayloomError(f'{self.where}: "{key}" is {value:g}; give a positive number')
        return value

    def pose(self, key: str) -> Array:
        return checks.rigid_pose(self.array(key, (4, 4), (3, 4), (16,), (12,)).reshape(-1, 4), self.where)


def nerfstudio_world(path: Path, trained_on: Sequence[Camera], given: Path | None) -> World:
    """The one that nerfstudio saved, or else the one that its default settings give the capture."""
    saved, capture = _near(path, "dataparser_transforms.json"), _near(path, "transforms.json")
    if given:
        saved, capture = (None, given) if "frames" in Keys.read(given).values else (given, capture)
    if saved:
        keys = Keys.read(saved)
        log.warning("%s is placed by %s", path, saved)
        return _after_import(World(keys.pose("transform"), keys.scale("scale")), capture, trained_on)
    source = capture or "the model's cameras"
    log.warning("%s has no dataparser_transforms.json near it; assuming nerfstudio's defaults for %s", path, source)
    if not capture:
        return _default_world(poses_of(trained_on), path, turned=True)
    method = Keys.read(capture).values.get("orientation_override", "up")
    if method not in ("up", "none"):
        raise RayloomError(f'{capture}: sets "orientation_override"; give the dataparser_transforms.json of its run')
    poses = [Keys(dict(entry.keys), entry.where).pose("transform_matrix") for entry in read_entries(capture)]
    return _default_world(np.stack(poses) * FLIP_Y_AND_Z, capture, turned=method == "up")


def _after_import(saved: World, capture: Path | None, trained_on: Sequence[Camera]) -> World:
    """What is saved starts from the poses before nerfstudio imported them, and not from those of transforms.json."""
    if capture:
        keys = Keys.read(capture)
        applied = keys.pose("applied_transform") if "applied_transform" in keys.values else None
        saved = saved._replace(scale=saved.scale / keys.scale("applied_scale", 1))
        if applied is not None:
            return saved._replace(motion=saved.motion @ np.linalg.inv(applied))
    # Where the import is not on record, the right one leaves the model's cameras upright about the origin.
    mean_pose = poses_of(trained_on).mean(axis=0)
    for applied in (np.eye(4), *_IMPORTERS):
        motion = saved.motion @ applied.T
        _, down, _, centre = (motion @ mean_pose)[:3].T
        if -down[2] > _UPRIGHT * np.linalg.norm(down) and saved.scale * np.linalg.norm(centre) < _CENTRED:
            return saved._replace(motion=motion)
    return saved


def _default_world(poses: Array, source: Path, *, turned: bool) -> World:
    """The cameras' mean up is turned to +z by the shortest way, and their positions are centred and fill [-1, 1]."""
    up, centre = -poses[:, :3, 1].mean(axis=0), poses[:, :3, 3].mean(axis=0)
    motion = np.eye(4)
    if turned and up.any():
        halfway = up / np.linalg.norm(up) + (0, 0, 1)
        halfway = halfway if np.linalg.norm(halfway) > 1e-6 else np.array([0.0, 1, 0])
        mirror = np.eye(3) - 2 * np.outer(halfway, halfway) / (halfway @ halfway)  # takes up to -z
        motion[:3, :3] = np.diag([1, 1, -1]) @ mirror
    motion[:3, 3] = -motion[:3, :3] @ centre
    extent = np.abs((poses[:, :3, 3] - centre) @ motion[:3, :3].T).max()
    if extent < _SMALLEST_SCALE:
        raise RayloomError(
            f"{source}: cameras in one place give no scale; give nerfstudio's dataparser_transforms.json"
        )
    return World(motion, 1 / extent)


def instant_ngp_world(path: Path, given: Path | None) -> World:
    """The unit cube, with its axes cycled."""
    if capture := given or _near(path, "transforms.json"):
        log.warning("%s is placed by %s", path, capture)
    else:
        log.warning("%s has no transforms.json near it; assuming instant-ngp's default scale and offset", path)
    keys = Keys.read(capture) if capture else Keys({}, str(path))
    scale, offset = keys.scale("scale", _NGP_SCALE), keys.array("offset", (3,), (), default=_NGP_OFFSET)
    if "aabb" in keys.values:
        low, high = keys.array("aabb", (2, 3))
        if (side := np.abs(high - low).max()) < _SMALLEST_SCALE:
            raise RayloomError(f'{capture}: "aabb" is empty; give its lowest and its highest corner')
        scale, offset = 1 / side, 0.5 - (low + high) / (2 * side)
    motion = np.eye(4)
    motion[:3, :3], motion[:3, 3] = _NGP_AXES, _NGP_AXES @ np.broadcast_to(offset / scale, 3)
    return World(motion, scale)


def _near(path: Path, name: str) -> Path | None:
    folders = path.parent.resolve().joinpath(name).parents[: _FOLDERS_ABOVE + 1]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)
