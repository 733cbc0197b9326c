"""From a scene to a mesh: look through the training cameras, fuse their depths, clean, simplify and paint."""

import numpy as np

from rayloom.errors import RayloomError
from rayloom.exports import fusion, triangles
from rayloom.exports.mesh import Mesh
from rayloom.exports.painting import Painter
from rayloom.exports.region import Region
from rayloom.exports.texturing import textured
from rayloom.exports.triangles import Triangles
from rayloom.exports.viewpoints import viewpoints
from rayloom.exports.views import hits, render_views
from rayloom.geometry.boxes import Crop
from rayloom.progress import Progress, Status
from rayloom.scene.scene import Scene

_SAG = 0.25  # how far a simplified face may stray from the surface, as a share of its width


def build_mesh(
    scene: Scene, crop: Crop, *, resolution: int, faces: int | None, texture_size: int | None, progress: Progress
) -> Mesh:
    surface, painter = _seen_surface(scene, crop, resolution, progress)
    if faces is not None:
        progress(Status("reducing", 0, f"{len(surface.faces):,} faces"))
        surface = triangles.simplified(surface, faces, painter.cell)
        progress(Status("reducing", 1, f"{len(surface.faces):,} faces"))
        width = float(np.sqrt(2 * np.linalg.norm(surface.area_vectors(), axis=1).mean()))
        painter = painter._replace(reach=painter.reach + _SAG * width)
    normals = surface.normals()
    return Mesh(
        vertices=scene.space.denormalise(surface.vertices),
        faces=surface.faces,
        normals=normals,
        colours=painter.colours(surface.vertices, normals),
        texture=None if texture_size is None else textured(surface, painter, texture_size, progress),
    )


def _seen_surface(scene: Scene, crop: Crop, resolution: int, progress: Progress) -> tuple[Triangles, Painter]:
    nothing = RayloomError("the cameras see no surface in the box; choose another with --crop, or train for longer")
    whole = Region.of(crop)
    if not (cameras := viewpoints(scene.history.viewpoints, scene.space, whole, resolution)):
        raise nothing
    views = render_views(scene, cameras, crop, progress)
    if (region := fusion.tightened(whole, hits(scene, cameras, views, whole), resolution)) is None:
        raise nothing
    lattice = region.lattice(resolution)
    surface = fusion.fuse(views, hits(scene, cameras, views, region), region, lattice, progress)
    painter = Painter(scene, views, lattice.cell, fusion.TRUNCATION * lattice.cell)
    if len(surface.faces):
        surface = triangles.smoothed(surface)
        witnesses = painter.witnesses(surface.vertices, surface.normals())
        surface = triangles.without_debris(surface, witnesses, lattice.cell)
    if not len(surface.faces):
        raise nothing
    return surface, painter
