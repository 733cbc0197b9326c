"""Tracked meshes: one for each moment of a video, all with the same vertices in the same order."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rayloom.captures.capture import Capture, View
from rayloom.captures.finding import list_files
from rayloom.captures.surfaces import MESH_SUFFIXES, read_as_stored
from rayloom.errors import RayloomError

FOLDER = "meshes"  # where a capture keeps them

_POINTS = 2**15


def _in_natural_order(path: Path) -> list[int | str]:
    """frame2 comes before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.stem.casefold()))]


def tracks_of(capture: Capture, folder: Path | None, views: Sequence[View]) -> NDArray[np.float64] | None:
    """At the moments of `views`, in order, from the meshes in `folder` or else in the capture's own; if it has any."""
    own = (capture.source if capture.source.is_dir() else capture.source.parent) / FOLDER
    if folder is None and not own.is_dir():
        return None
    files = sorted(list_files(folder or own, MESH_SUFFIXES), key=_in_natural_order)
    every, wanted = (sorted({view.time or 0 for view in some}) for some in (capture.views, views))
    if len(every) == 1 < len(files):
        raise RayloomError(
            f'{capture.source}: has {len(files)} meshes, but its frames have no times; add "time" to each'
        )
    if len(files) not in (len(every), len(wanted)):
        raise RayloomError(
            f"{folder or own}: has {len(files)} meshes for {len(every)} moments; give one for each, named in order, "
            "or a point cloud as --surface"
        )
    by_time = dict(zip(every if len(files) == len(every) else wanted, files, strict=True))
    return read_tracks([by_time[time] for time in wanted])


def read_tracks(files: list[Path]) -> NDArray[np.float64]:
    """(files, points, 3): the same places on the surface, spread evenly over the first mesh, at each moment."""
    first, faces = read_as_stored(files[0])
    sides = first[faces[:, 1:]] - first[faces[:, :1]]
    areas, random = np.linalg.norm(np.cross(sides[:, 0], sides[:, 1]), axis=1), np.random.default_rng(0)
    if not 0 < areas.sum() < np.inf:
        raise RayloomError(f"{files[0]}: has no surface, or vertices that are not finite; export it again")
    corners = faces[random.choice(len(faces), _POINTS, p=areas / areas.sum())]
    shares, tracks = random.dirichlet(np.ones(3), _POINTS), np.empty((len(files), _POINTS, 3))
    for file, track in zip(files, tracks, strict=True):
        vertices, own_faces = read_as_stored(file, needs_faces=False)
        if vertices.shape != first.shape or (len(own_faces) and not _same_surface(own_faces, faces)):
            raise RayloomError(
                f"{file}: has other vertices or faces than {files[0].name}, so it is not tracked; "
                "export all with the same vertex order, or give one of them as --surface"
            )
        track[:] = np.einsum("pc,pcx->px", shares, vertices[corners])
        if not np.isfinite(track).all():
            raise RayloomError(f"{file}: has vertices that are not finite; export it again")
    return tracks


def _same_surface(faces: NDArray[np.int64], others: NDArray[np.int64]) -> bool:
    """Exporters cut a quad along whichever diagonal suits that moment, so only some edges need be the same."""

    def edges(triangles: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.sort([triangles, np.roll(triangles, 1, 1)], 0).transpose(1, 2, 0) @ np.array([2**31, 1])

    if faces.shape != others.shape:
        return False
    return np.array_equal(faces, others) or bool(np.isin(edges(faces), edges(others)).mean() > 0.5)
