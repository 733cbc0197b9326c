"""A triangle mesh as a solid, even if it has holes, overlapping parts, or faces that are turned the wrong way."""

import igl  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray
from scipy import sparse  # type: ignore[import-untyped]
from scipy.sparse.csgraph import connected_components  # type: ignore[import-untyped]
from skimage.measure import marching_cubes

Points = NDArray[np.float32]
Faces = NDArray[np.int32]

_INSIDE, _CLEARLY_INSIDE = 0.5, 0.55  # beside a lone sheet the winding number is a half, give or take its error
_BESIDE, _SMALLEST_EDGE, _LARGEST_EDGE = 1e-4, 0.004, 0.1  # the vertices lie within [-1, 1]³
_LEAST_SKIN, _CAP_SIDE = 0.25, 96  # the former as a share of an open piece's area
_PROBES, _NEGLIGIBLE = 20_000, 5e-4  # a mesh with a smaller share of buried area is taken as it is


def _normals(corners: Points) -> Points:
    """Of triangles (count, 3, 3), times twice their areas."""
    return np.asarray(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]), np.float32)


def _distinct(rows: NDArray) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The first row with each value, and each row's place among those."""
    whole = np.ascontiguousarray(rows).view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel()
    return np.unique(whole, return_index=True, return_inverse=True)[1:]


def _welded(vertices: Points, faces: Faces) -> Faces:
    """Equal vertices become one. Faces that repeat, either way round, or have no area are dropped."""
    first, places = _distinct(vertices + np.float32(0))  # -0 is 0
    faces = first[places][faces].astype(np.int32)
    faces = faces[np.sort(_distinct(np.sort(faces, 1))[0])]
    return faces[_normals(vertices[faces]).any(1)]


def _winding(vertices: Points, faces: Faces, points: Points) -> Points:
    return np.abs(igl.fast_winding_number(vertices.astype(float), faces.astype(np.int64), points.astype(float)))


def _turned(faces: Faces, which: NDArray[np.bool_]) -> Faces:
    return np.where(which[:, None], faces[:, ::-1], faces)


def _oriented(vertices: Points, faces: Faces) -> tuple[Faces, NDArray[np.int32], NDArray[np.bool_]]:
    """Turns faces to agree with most of the area of their piece of surface, and closed pieces with each other.

    In a graph with a node for each side of each face, a piece falls into two components: its two sides.

    Returns:
        The faces, the piece of each, and for each piece whether it is closed.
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
    votes = np.bincount(side[:count], np.linalg.norm(_normals(vertices[faces]), axis=1), sides)
    front, back = side[:count], side[count:]
    faces = _turned(faces, (votes[front] < votes[back]) | ((votes[front] == votes[back]) & (front > back)))
    piece = np.minimum(front, back)
    closed = 3 * np.bincount(piece, minlength=sides) == 2 * np.bincount(piece[one // 3], minlength=sides)
    return _turned(faces, _inside_out(vertices, faces, piece, closed)), piece, closed


def _inside_out(
    vertices: Points, faces: Faces, piece: NDArray[np.int32], closed: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """The faces of closed pieces that face the other way than the largest does, unless they are hollows in the rest."""
    volumes = closed * np.bincount(piece, (_normals(vertices[faces]) * vertices[faces[:, 0]]).sum(1), len(closed))
    contrary = (volumes * volumes[np.abs(volumes).argmax()] < 0)[piece]
    if not contrary.any():
        return contrary
    exposed = _winding(vertices, faces[~contrary], vertices[faces[contrary]].mean(1)) < _INSIDE
    return contrary & (np.bincount(piece[contrary], exposed, len(closed)) > 0)[piece]


def _bisected(corners: Points) -> Points:
    """Each of the triangles (count, 3, 3), as two that halve its longest edge."""
    longest = _edges(corners).argmax(1)
    first, second, third = (corners[np.arange(len(corners)), (longest + turn) % 3] for turn in range(3))
    middle = (first + second) / 2
    return np.stack([first, middle, third, middle, second, third], 1).reshape(-1, 3, 3)


def _edges(corners: Points) -> Points:
    return np.linalg.norm(corners - np.roll(corners, -1, 1), axis=2)


def _spread(corners: Points, count: int, random: np.random.Generator) -> tuple[Points, NDArray[np.intp]]:
    """Points spread evenly by area, in the order of the triangles; and which of those each is on."""
    areas = np.cumsum(np.linalg.norm(_normals(corners), axis=1), dtype=np.float64)
    chosen = np.arange(len(corners)).repeat(np.diff(np.rint(areas * (count / areas[-1])).astype(np.int64), prepend=0))
    first, second, third = corners[chosen].swapaxes(0, 1)
    radial, across = np.sqrt(random.random((count, 1), np.float32)), random.random((count, 1), np.float32)
    return first + radial * (second - first + across * (third - second)), chosen


class Solid:
    """Inside is where the generalised winding number (Barill et al. 2018) of the faces exceeds a half, either way.

    Attributes:
        skin: (count, 3, 3) the triangles that part inside from outside; there may be none. What is buried in the
            solid is left out, and so are sheets that stand free of it.
    """

    def __init__(self, vertices: Points, faces: Faces) -> None:
        self.vertices, self.skin = vertices, np.empty((0, 3, 3), np.float32)
        if not len(faces := _welded(vertices, faces)):
            return
        self.faces, piece, closed = _oriented(vertices, faces)
        self._leaks = not closed.all()
        if self._leaks:
            probed, skin = self._probe(_CLEARLY_INSIDE)
            sheets = ~closed & (np.bincount(piece[probed], skin - _LEAST_SKIN, len(closed)) < 0)
            self.faces = self.faces[~sheets[piece]]
        if len(self.faces):
            whole = self._probe(_INSIDE)[1].mean() > 1 - _NEGLIGIBLE
            self.skin = vertices[self.faces] if whole else self._cut(vertices[self.faces])

    def _probe(self, inside: float) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """At points all over the faces: which face each is on, and whether it is skin."""
        points, faces = _spread(corners := self.vertices[self.faces], _PROBES, np.random.default_rng(0))
        return faces, self._parts(points, _normals(corners[faces]), inside)

    def _parts(self, points: Points, normals: Points, inside: float = _INSIDE) -> NDArray[np.bool_]:
        """Whether the solid lies on just one side of each."""
        beside = _BESIDE * normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-30)
        windings = _winding(self.vertices, self.faces, np.concatenate([points + beside, points - beside]))
        return np.not_equal(*(windings > inside).reshape(2, -1))

    def _cut(self, corners: Points) -> Points:
        """Halves large triangles, and those whose corners disagree, until each is skin or is not."""
        kept = []
        while len(corners):
            middles, sizes = corners.mean(1, keepdims=True), _edges(corners).max(1)
            skin, again = self._parts(middles[:, 0], _normals(corners)), sizes > _LARGEST_EDGE
            if (unsure := (sizes > _SMALLEST_EDGE) & ~again).any():
                inset = (0.9 * corners + 0.1 * middles)[unsure].reshape(-1, 3)
                found = self._parts(inset, _normals(corners[unsure]).repeat(3, 0)).reshape(-1, 3)
                again[unsure] = (found != skin[unsure, None]).any(1)
            kept.append(corners[skin & ~again])
            corners = _bisected(corners[again])
        return np.concatenate(kept)

    def rescale(self, centre: Points, radius: float) -> None:
        self.vertices, self.skin = (self.vertices - centre) / radius, (self.skin - centre) / radius

    def close_holes(self) -> None:
        """Adds the skin that spans them, so that the distance does not jump where the sign changes."""
        if not self._leaks:
            return
        cell, points = (
            2 / (_CAP_SIDE - 1),
            np.mgrid[-1 : 1 : _CAP_SIDE * 1j, -1 : 1 : _CAP_SIDE * 1j, -1 : 1 : _CAP_SIDE * 1j],
        )
        windings = _winding(self.vertices, self.faces, points.reshape(3, -1).T.astype(np.float32, "C"))
        if windings.min() < _INSIDE < windings.max():
            indices, faces, _, _ = marching_cubes(windings.reshape(points.shape[1:]), _INSIDE, allow_degenerate=False)
            corners = (indices * cell - 1).astype(np.float32)[faces]
            apart = np.abs(self.measure(corners.mean(1))[0]) > 0.7 * cell
            self.skin = np.concatenate([self.skin, corners[apart]])

    @property
    def area(self) -> float:
        return float(np.linalg.norm(_normals(self.skin), axis=1).sum() / 2)

    def contains(self, points: Points) -> NDArray[np.bool_]:
        return _winding(self.vertices, self.faces, points) > _INSIDE

    def measure(self, points: Points) -> tuple[Points, Points]:
        """Their signed distances, and the nearest points of the skin."""
        corners, faces = self.skin.reshape(-1, 3).astype(float), np.arange(3 * len(self.skin)).reshape(-1, 3)
        squares, _, nearest = igl.point_mesh_squared_distance(points.astype(float), corners, faces)
        distances = np.sqrt(squares, dtype=np.float32)
        return np.where(self.contains(points), -distances, distances), nearest.astype(np.float32)

    def surface_points(self, count: int, random: np.random.Generator) -> Points:
        return _spread(self.skin, count, random)[0]
