"""A triangle mesh as a solid, even if it has holes, overlapping parts, or faces that are turned the wrong way."""

from typing import Self

import numpy as np
import point_cloud_utils as pcu  # type: ignore[import-untyped]
from numpy.typing import NDArray
from scipy import sparse  # type: ignore[import-untyped]
from scipy.sparse.csgraph import connected_components  # type: ignore[import-untyped]

Points = NDArray[np.float32]
Faces = NDArray[np.int32]

_BESIDE = 1e-4  # in the unit of the vertices, which lie within [-1, 1]³


def _areas(vertices: Points, faces: Faces) -> Points:
    """Each face's normal, times twice its area."""
    first, second, third = (vertices[corner] for corner in faces.T)
    return np.asarray(np.cross(second - first, third - first), np.float32)


def _distinct(rows: NDArray) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The first row with each value, and each row's place among those."""
    whole = np.ascontiguousarray(rows).view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel()
    return np.unique(whole, return_index=True, return_inverse=True)[1:]


def _welded(vertices: Points, faces: Faces) -> Faces:
    """Equal vertices become one. Faces that repeat, either way round, or have no area are dropped."""
    first, places = _distinct(vertices + np.float32(0))  # -0 is 0
    faces = first[places][faces].astype(np.int32)
    faces = faces[np.sort(_distinct(np.sort(faces, 1))[0])]
    return faces[_areas(vertices, faces).any(1)]


def _oriented(vertices: Points, faces: Faces) -> tuple[Faces, int]:
    """Turns faces to agree with most of the area of their piece of surface, and counts those pieces.

    In a graph with a node for each side of each face, a piece falls into two components: its two sides.
    """
    count, starts, ends = len(faces), faces.ravel().astype(np.int64), np.roll(faces, -1, 1).ravel()
    keys = np.minimum(starts, ends) * len(vertices) + np.maximum(starts, ends)
    order = np.argsort(keys)
    same = np.pad(keys[order[1:]] == keys[order[:-1]], 1)
    pairs = np.flatnonzero(same[1:-1] & ~same[:-2] & ~same[2:])  # edges with exactly two faces
    one, other = order[pairs], order[pairs + 1]
    turn = count * (starts[one] == starts[other])
    links = np.r_[one // 3, one // 3 + count], np.r_[other // 3 + turn, other // 3 + count - turn]
    sides, side = connected_components(sparse.coo_array((np.ones(len(links[0])), links), (2 * count,) * 2))
    votes = np.bincount(side[:count], np.linalg.norm(_areas(vertices, faces), axis=1), sides)
    front, back = side[:count], side[count:]
    wrong = (votes[front] < votes[back]) | ((votes[front] == votes[back]) & (front > back))
    return np.where(wrong[:, None], faces[:, ::-1], faces), sides // 2


class Solid:
    """Inside is where the generalised winding number (Barill et al. 2018) exceeds a half, either way.

    Attributes:
        outer: the faces that are not buried in it.
    """

    def __init__(self, vertices: Points, faces: Faces, pieces: int) -> None:
        self.vertices, self.faces = vertices, faces
        self.outer = faces
        if pieces > 1:
            middles, areas = vertices[faces].mean(1), _areas(vertices, faces)
            beside = _BESIDE * areas / np.linalg.norm(areas, axis=1, keepdims=True).clip(min=1e-30)
            buried = self.contains(np.concatenate([middles + beside, middles - beside])).reshape(2, -1).all(0)
            self.outer = faces if buried.all() else faces[~buried]

    @classmethod
    def mended(cls, vertices: Points, faces: Faces) -> Self | None:
        """None if no face has an area."""
        return cls(vertices, *_oriented(vertices, faces)) if len(faces := _welded(vertices, faces)) else None

    @property
    def area(self) -> float:
        return float(np.linalg.norm(_areas(self.vertices, self.outer), axis=1).sum() / 2)

    def contains(self, points: Points) -> NDArray[np.bool_]:
        return np.abs(np.atleast_1d(pcu.triangle_soup_fast_winding_number(self.vertices, self.faces, points))) > 0.5

    def measure(self, points: Points) -> tuple[Points, Points]:
        """Their signed distances, and the nearest points of the surface."""
        distances, faces, weights = pcu.closest_points_on_mesh(points, self.vertices, self.outer)
        nearest = np.einsum("pc,pcx->px", np.nan_to_num(weights, nan=1 / 3), self.vertices[self.outer[faces]])
        return np.where(self.contains(points), -distances, distances), nearest

    def surface_points(self, count: int, random: np.random.Generator) -> Points:
        """Spread evenly by area, in the order of the faces."""
        areas = np.cumsum(np.linalg.norm(_areas(self.vertices, self.outer), axis=1), dtype=np.float64)
        counts = np.diff(np.rint(areas * (count / areas[-1])).astype(np.int64), prepend=0)
        first, second, third = (self.vertices[corner].repeat(counts, 0) for corner in self.outer.T)
        radial, across = np.sqrt(random.random((count, 1), np.float32)), random.random((count, 1), np.float32)
        return first + radial * (second - first + across * (third - second))
