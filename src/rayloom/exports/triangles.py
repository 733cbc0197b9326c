"""Bare triangles in normalised space, and what is done to them before they are coloured."""

from typing import NamedTuple

import fast_simplification  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray
from scipy import sparse  # type: ignore[import-untyped]
from scipy.sparse.csgraph import connected_components  # type: ignore[import-untyped]

from rayloom.exports.mesh import Floats, Indices
from rayloom.progress import log

_SMOOTHING = (0.5, -0.53) * 3  # Taubin 1995: each second step undoes the shrinking of the first
_LEAST_RADIUS = 3.0  # of a piece about its middle, in cells. By area, a stretch of wire would count as a speck
_LEAST_VIEWS = 2.5  # that see a piece's vertex, on average
_LEAST_SHARE_OF_VIEWS = 0.25  # of the whole surface's average, where that asks for less


class Triangles(NamedTuple):
    vertices: Floats
    faces: Indices

    def area_vectors(self) -> Floats:
        """(faces, 3) each face's normal times its area."""
        first, second, third = (self.vertices[corner] for corner in self.faces.T)
        return np.asarray(np.cross(second - first, third - first) / 2, np.float32)

    def normals(self) -> Floats:
        """(vertices, 3) weighted by the faces' areas; +z where those cancel."""
        corners, count = self.faces.ravel(), len(self.vertices)
        sums = np.stack([np.bincount(corners, part.repeat(3), count) for part in self.area_vectors().T], 1)
        sums[~sums.any(1), 2] = 1
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).astype(np.float32)

    def neighbours(self) -> sparse.csr_array:
        """(vertices, vertices) how many faces have each edge."""
        ends, count = (self.faces.ravel(), np.roll(self.faces, 1, 1).ravel()), len(self.vertices)
        edges = sparse.csr_array((np.ones(self.faces.size, np.float32), ends), (count, count))
        return edges + edges.T

    def keeping(self, chosen: NDArray) -> "Triangles":
        """The chosen faces, and only the vertices that they use."""
        used, faces = np.unique(self.faces[chosen], return_inverse=True)
        return Triangles(self.vertices[used], faces.reshape(-1, 3).astype(np.int32))


def smoothed(surface: Triangles) -> Triangles:
    """Takes out the lattice's steps."""
    neighbours, vertices = surface.neighbours(), surface.vertices
    degrees = np.maximum(neighbours.sum(1), 1)[:, None]
    for rate in _SMOOTHING:
        vertices = vertices + rate * (neighbours @ vertices / degrees - vertices)
    return surface._replace(vertices=vertices)


def without_debris(surface: Triangles, witnesses: Floats, cell: float) -> Triangles:
    """Drops specks, and pieces that few cameras see: inner shells, and the floaters that explain one photograph.

    No piece is dropped for being smaller than another, so separate objects stay.

    Args:
        witnesses: (vertices,) how many views see each.
    """
    _, piece = connected_components(surface.neighbours(), directed=False)

    def mean(values: NDArray) -> NDArray[np.float64]:
        return np.bincount(piece, values) / np.bincount(piece)

    variance = sum(mean((along - mean(along)[piece]) ** 2) for along in surface.vertices.T)
    seen = mean(witnesses) >= min(_LEAST_VIEWS, _LEAST_SHARE_OF_VIEWS * float(witnesses.mean()))
    return surface.keeping((seen & (variance >= (_LEAST_RADIUS * cell) ** 2))[piece[surface.faces[:, 0]]])


def simplified(surface: Triangles, faces: int, cell: float) -> Triangles:
    """Collapses the edges of least quadric error (Garland and Heckbert 1997) until so many faces are left."""
    if len(surface.faces) <= faces:
        return surface
    # The library's thresholds are absolute, so it is given the same units whatever the scene.
    unit = 100 * cell
    vertices, corners = fast_simplification.simplify(surface.vertices / unit, surface.faces, target_count=faces)
    if len(corners) > faces:
        log.warning("%d faces are left, not %d: with fewer, the surface would fold over", len(corners), faces)
    coarse = Triangles((vertices * unit).astype(np.float32), corners.astype(np.int32))
    return coarse.keeping(np.arange(len(corners)))
