"""From a fitted distance field to a mesh."""

import numpy as np
import torch
from skimage.measure import marching_cubes

from rayloom.errors import RayloomError
from rayloom.exports import triangles
from rayloom.exports.mesh import Mesh
from rayloom.exports.region import Region
from rayloom.exports.triangles import Triangles
from rayloom.geometry.boxes import Crop
from rayloom.progress import Progress, Status
from rayloom.signals.shape import CLAY, FittedShape

_POINTS_AT_ONCE = 2**20


def zero_level(scene: FittedShape, crop: Crop, *, resolution: int, faces: int | None, progress: Progress) -> Mesh:
    """It is closed, also where the box cuts it."""
    lattice = Region.of(crop).lattice(resolution)
    origin, steps = (torch.from_numpy(each).to(scene.device, torch.float32) for each in lattice[:2])
    x, y, z = (
        torch.arange(count, device=scene.device)[:, None] * step
        for count, step in zip(lattice.shape, steps, strict=True)
    )
    values, sheet = np.empty(lattice.shape, np.float32), (origin + y[:, None] + z).view(-1, 3)
    for first in range(0, len(x), count := max(_POINTS_AT_ONCE // len(sheet), 1)):
        found = scene.field((x[first : first + count, None] + sheet).view(-1, 3), rough_afar=True)
        values[first : first + count] = found.view(-1, *lattice.shape[1:]).cpu().numpy()
        progress(Status("meshing", min((first + count) / len(x), 1)))
    least = np.float32(1e-3 * lattice.cell)  # a vertex on a lattice point would give faces without area
    values[np.abs(values) < least] = least
    for axis in range(3):
        for wall in np.moveaxis(values, axis, 0)[:: lattice.shape[axis] - 1]:
            np.maximum(wall, least, out=wall)
    if values.min() > 0:
        raise RayloomError("the shape has nothing in the box; choose another with --crop")
    indices, corners, _, _ = marching_cubes(values, 0.0)
    surface = Triangles(lattice.at(indices).astype(np.float32), corners.astype(np.int32))
    surface = surface if faces is None else triangles.simplified(surface, faces, lattice.cell)
    colours = np.tile(np.rint(255 * np.array(CLAY)).astype(np.uint8), (len(surface.vertices), 1))
    vertices = scene.space.denormalise(surface.vertices)
    return Mesh(vertices, surface.faces, surface.normals(), colours)
