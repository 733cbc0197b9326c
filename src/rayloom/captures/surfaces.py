"""Points on a surface that the user supplies: a mesh, or a point cloud."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayloom.captures import checks
from rayloom.errors import RayloomError

SUFFIXES = (".ply", ".obj", ".glb", ".stl", ".off", ".xyz")

_SAMPLES = 2_000_000
_ROW = re.compile(r"^[ \t]*[-+.\d]\S*[ \t,;]+\S.*", re.MULTILINE)


def read_surface(path: Path) -> NDArray[np.float64]:
    """(points, 3): the vertices, and for a mesh also points spread over its faces."""
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise RayloomError(f"{path}: is no mesh or point cloud; give one of {', '.join(SUFFIXES)}")
    with checks.reading(path, checks.MAX_DATA_BYTES):
        points = np.concatenate([np.empty((0, 3)), *(_columns(path) if suffix == ".xyz" else _shapes(path))])
    if not len(points := points[np.isfinite(points).all(1)]):
        raise RayloomError(f"{path}: holds no points; export it again")
    return points


def _columns(path: Path) -> list[NDArray[np.float64]]:
    """Headers, comments and a count of the points are passed over."""
    rows = _ROW.findall(path.read_text("utf-8-sig", "replace"))
    try:
        separator = next((each for each in ";," if rows and each in rows[0]), None)
        return [np.loadtxt(rows, delimiter=separator, usecols=(0, 1, 2), ndmin=2)] if rows else []
    except ValueError as error:
        raise RayloomError(
            f"{path}: is unreadable ({error!s:.80}); begin each line with x y z, as in 1.5 2 3"
        ) from error


def _shapes(path: Path) -> list[NDArray[np.float64]]:
    import trimesh

    with path.open("rb") as file:
        try:
            scene = trimesh.load_scene(file, path.suffix[1:].lower(), process=False, skip_materials=True)
            loaded: list[Any] = scene.dump()
            shapes = [np.asarray(shape.vertices, np.float64) for shape in loaded]
            if meshes := [shape for shape in loaded if isinstance(shape, trimesh.Trimesh) and len(shape.faces)]:
                shapes.append(trimesh.sample.sample_surface(trimesh.util.concatenate(meshes), _SAMPLES, seed=0)[0])
        except Exception as error:  # each of its readers fails in its own way
            raise RayloomError(f"{path}: is damaged ({error!s:.80}); export it again") from error
    return shapes
