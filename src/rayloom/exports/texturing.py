"""Unwrapping a surface into an atlas, and painting that."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy.ndimage import distance_transform_edt  # type: ignore[import-untyped]

from rayloom.exports.mesh import Floats, Indices, Texture
from rayloom.exports.painting import Painter
from rayloom.exports.triangles import Triangles
from rayloom.progress import Progress, Status

_FACES_PER_PART = 2000  # xatlas's time grows faster than the size of a part
_PADDING = 2  # texels around each chart, which filtering reads
_PACKED_SIDE = 0.65  # of a square of the charts' area, as a share of the atlas's side
_TEXELS_AT_ONCE = 2**19


def textured(surface: Triangles, painter: Painter, size: int, progress: Progress) -> Texture:
    """A square texture of `size` texels a side."""
    progress(Status("unwrapping", 0))
    uv, corners = _unwrap(surface, size)
    progress(Status("unwrapping", 1))
    # Texels between the charts repeat the nearest painted one, so that no background bleeds in at a distance.
    owners = _owners(uv[corners] * size, size)
    nearest = distance_transform_edt(owners < 0, return_distances=False, return_indices=True)
    image, normals = np.zeros((size, size, 3), np.uint8), surface.normals()
    covered = np.flatnonzero(owners >= 0)
    for first in range(0, len(covered), _TEXELS_AT_ONCE):
        rows, columns = np.divmod(covered[first : first + _TEXELS_AT_ONCE], size)
        faces, centres = owners[rows, columns], np.stack([columns, rows], 1).astype(np.float32) + 0.5
        shares, vertices = _barycentric(centres, uv[corners[faces]] * size), surface.faces[faces]
        positions, directions = (np.einsum("nc,ncx->nx", shares, of[vertices]) for of in (surface.vertices, normals))
        image[rows, columns] = painter.colours(positions, directions)
        progress(Status("painting", (first + len(rows)) / len(covered)))
    return Texture(image[tuple(nearest)], uv, corners)


def _unwrap(surface: Triangles, size: int) -> tuple[Floats, Indices]:
    """Places in the unit square, and those of each face's corners."""
    import xatlas  # type: ignore[import-not-found]

    parts = list(_parts(surface.vertices[surface.faces].mean(1), np.arange(len(surface.faces))))
    # xatlas ignores faces below an absolute area, so it is given a surface that is as large as the texture.
    scale = size / np.sqrt(np.linalg.norm(surface.area_vectors(), axis=1).sum())
    atlas, packing = xatlas.Atlas(), xatlas.PackOptions()
    for part in parts:
        vertices, faces = surface.keeping(part)
        atlas.add_mesh(vertices * scale, faces.astype(np.uint32))
    packing.texels_per_unit, packing.padding, packing.blockAlign = _PACKED_SIDE, _PADDING, True
    atlas.generate(pack_options=packing)
    places: list[Floats] = []
    corners = np.empty_like(surface.faces)
    for index, part in enumerate(parts):
        _, faces, uv = atlas[index]
        corners[part] = faces + sum(map(len, places))
        places.append(uv)
    return np.concatenate(places), corners


def _parts(centres: Floats, faces: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    """Halves the faces along their longest side until the parts are small."""
    if len(faces) <= _FACES_PER_PART:
        yield faces
        return
    order = centres[faces, np.ptp(centres[faces], axis=0).argmax()].argsort()
    for half in np.array_split(faces[order], 2):
        yield from _parts(centres, half)


def _owners(triangles: Floats, size: int) -> Indices:
    """(size, size) the face that covers each texel, or -1. Even the thinnest face is drawn."""
    picture = Image.new("I", (size, size), -1)
    pen = ImageDraw.Draw(picture)
    for face, corners in enumerate(triangles.reshape(-1, 6).astype(int).tolist()):
        pen.polygon(corners, face)
    return np.asarray(picture)


def _barycentric(points: Floats, triangles: Floats) -> Floats:
    """(points, 3) for one triangle each. A point that lies outside its triangle is moved onto the edge."""
    x, y = np.moveaxis(triangles - points[:, None], 2, 0)
    areas = np.roll(x, -1, 1) * np.roll(y, -2, 1) - np.roll(x, -2, 1) * np.roll(y, -1, 1)
    shares = np.maximum(areas * np.sign(areas.sum(1, keepdims=True)), 1e-9)
    return shares / shares.sum(1, keepdims=True)
