"""Points on a surface that the user supplies: a mesh, or a point cloud."""

import array
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayloom.captures import checks
from rayloom.errors import RayloomError

MESH_SUFFIXES = (".ply", ".obj", ".glb", ".stl", ".off")
SUFFIXES = (*MESH_SUFFIXES, ".xyz")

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


def read_mesh(path: Path) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    """The vertices and the triangles of all of its parts, as they are placed. Every vertex is finite, and in a face."""
    with checks.reading(path, checks.MAX_DATA_BYTES), _understanding(path):
        mesh = _joined(_parts(path))
        if mesh is not None:
            vertices, faces = np.asarray(mesh.vertices, np.float64), np.asarray(mesh.faces)
            sound: Any = np.isfinite(vertices).all(1)
            used, corners = np.unique(faces[sound[faces].all(1)], return_inverse=True)
    if mesh is None or not len(used):
        raise RayloomError(f"{path}: has no faces, as a point cloud or a cut-off file has none; give a whole mesh")
    return vertices[used], corners.reshape(-1, 3).astype(np.int32)


def read_as_stored(path: Path, *, needs_faces: bool = True) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """The vertices in the file's own order, and the triangles."""
    with checks.reading(path, checks.MAX_DATA_BYTES), _understanding(path):
        if path.suffix.lower() == ".obj":
            vertices, faces = _wavefront(path)
        elif (mesh := _joined(parts := _parts(path))) is not None:
            vertices, faces = np.asarray(mesh.vertices, np.float64), np.asarray(mesh.faces)
        else:
            vertices, faces = np.concatenate([part.vertices for part in parts]), np.empty((0, 3), np.int64)
        if not np.all((faces >= 0) & (faces < len(vertices))):
            raise ValueError("a face names a vertex that is not there")
    if needs_faces and not len(faces):
        raise RayloomError(f"{path}: has no faces, as a point cloud or a cut-off file has none; give a whole mesh")
    return vertices, faces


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


@contextmanager
def _understanding(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # each of trimesh's readers fails in its own way
        raise RayloomError(f"{path}: is damaged ({error!s:.80}); export it again") from error


def _wavefront(path: Path) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """trimesh counts negative indices from the file's end and not from their own line, and skips indented lines."""
    vertices, corners = array.array("d"), array.array("q")
    for line in path.read_text("utf-8-sig", "replace").replace("\\\n", " ").split("\n"):
        match line.partition("#")[0].split():
            case ["v", *numbers]:
                x, y, z = map(float, numbers[:3])
                vertices.extend((x, y, z))
            case ["f", *names]:
                indices = (int(name.partition("/")[0]) for name in names)
                first, *others = (index - 1 if index >= 0 else len(vertices) // 3 + index for index in indices)
                for second, third in itertools.pairwise(others):
                    corners.extend((first, second, third))
    faces = np.array(corners).reshape(-1, 3)
    if len(faces) and not 0 <= faces.min() <= faces.max() < len(vertices) // 3:
        raise ValueError("a face names a vertex that is not there")
    return np.array(vertices).reshape(-1, 3), faces


def _parts(path: Path) -> list[Any]:
    import trimesh

    if path.suffix.lower() == ".obj":
        return [trimesh.Trimesh(*_wavefront(path), process=False)]
    with path.open("rb") as file:
        return trimesh.load_scene(file, path.suffix[1:].lower(), process=False, skip_materials=True).dump()


def _joined(parts: list[Any]) -> Any:
    """One mesh, or None if there is no face."""
    import trimesh

    meshes = [trimesh.Trimesh(p.vertices, p.faces, process=False) for p in parts if len(getattr(p, "faces", ()))]
    return trimesh.util.concatenate(meshes) if meshes else None


def _shapes(path: Path) -> list[NDArray[np.float64]]:
    import trimesh

    with _understanding(path):
        parts = _parts(path)
        shapes = [np.asarray(part.vertices, np.float64) for part in parts]
        if (mesh := _joined(parts)) is not None:
            shapes.append(trimesh.sample.sample_surface(mesh, _SAMPLES, seed=0)[0])
    return shapes
