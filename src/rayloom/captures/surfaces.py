"""Points on a surface that the user supplies: a mesh, or a point cloud."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayloom.captures import checks
from rayloom.errors import RayloomError

SUFFIXES = (".ply", ".obj", ".glb", ".stl", ".off", ".xyz")

_SAMPLES = 2_000_000


def read_surface(path: Path) -> NDArray[np.float64]:
    """(points, 3): the vertices, and for a mesh also points spread over its faces."""
    if path.suffix.lower() not in SUFFIXES:
        raise RayloomError(f"{path}: is no mesh or point cloud; give one of {', '.join(SUFFIXES)}")
    import trimesh

    with checks.reading(path, checks.MAX_DATA_BYTES), path.open("rb") as file:
        try:
            loaded: list[Any] = trimesh.load_scene(
                file, path.suffix[1:].lower(), process=False, skip_materials=True
            ).dump()
            shapes = [np.asarray(shape.vertices, np.float64) for shape in loaded]
            meshes = [shape for shape in loaded if isinstance(shape, trimesh.Trimesh) and len(shape.faces)]
            if meshes:
                shapes.append(trimesh.sample.sample_surface(trimesh.util.concatenate(meshes), _SAMPLES, seed=0)[0])
        except Exception as error:  # each of its readers fails in its own way
            raise RayloomError(f"{path}: is damaged ({error!s:.80}); export it again") from error
    points = np.concatenate([np.empty((0, 3)), *shapes])
    if not len(points := points[np.isfinite(points).all(1)]):
        raise RayloomError(f"{path}: holds no points; export it again")
    return points
