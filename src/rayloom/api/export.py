"""Exporting a scene to other programs' formats."""

import importlib.util
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rayloom.api.bake import bake
from rayloom.api.moments import still
from rayloom.baked.snerg import Snerg
from rayloom.baked.volume import BakedScene, HarmonicVolume
from rayloom.captures.resizing import Size
from rayloom.compute import threads
from rayloom.errors import RayloomError
from rayloom.exports import pictures
from rayloom.exports.default_box import default_box
from rayloom.exports.glb import write_glb
from rayloom.exports.mesh import Mesh
from rayloom.exports.obj import companions, write_obj
from rayloom.exports.page import write_page
from rayloom.exports.ply import write_ply
from rayloom.exports.svox import write_svox
from rayloom.files import FilePath, check_free
from rayloom.geometry.boxes import Box
from rayloom.progress import Progress, log, silent
from rayloom.scene.scene import Scene
from rayloom.signals.fitted import Fitted, named
from rayloom.signals.image import FittedImage, Region
from rayloom.signals.shape import FittedShape
from rayloom.training.bounds import pixels_across
from rayloom.volume.volume_scene import VolumeScene

_RESOLUTION, _TEXTURED_FACES, _TEXTURE_SIZE = 320, 50_000, 2048
_LIMITS = {"resolution": (32, 768), "faces": (100, 100_000_000), "texture_size": (256, 8192)}
_MOST_TEXTURED_FACES, _LEAST_TEXELS_PER_FACE = 500_000, 16


@dataclass(frozen=True)
class Exported:
    """The files that were written, the named one first. The counts are of a mesh or a point cloud."""

    files: tuple[Path, ...]
    vertices: int | None = None
    faces: int | None = None


def _usual_resolution(scene: Scene) -> int:
    """Cells that are finer than the photographs' pixels add time, and no detail."""
    if isinstance(scene, Fitted) or scene.space.boxes > 1:
        return _RESOLUTION
    return min(max(round(pixels_across(scene.space, scene.history.viewpoints)), _RESOLUTION // 2), _RESOLUTION)


def extract_mesh(
    scene: Scene,
    *,
    crop: Box | None = None,
    resolution: int | None = None,
    faces: int | None = None,
    texture: bool = False,
    texture_size: int | None = None,
    progress: Progress = silent,
) -> Mesh:
    """The surface that the scene's training cameras see, in the capture's coordinates.

    Args:
        crop: the part to mesh. By default it is all of a bounded scene, and a note says which part of another.
        resolution: cells along the surface's longest side, from 32 to 768; 320, or fewer for small photographs.
        faces: simplify to so many. With a texture it is 50,000 by default; at most 500,000, and
            one for every 16 texels.
        texture: also paint a texture, of `texture_size` texels a side: from 256 to 8192, and 2048 by default.
    """
    if not isinstance(scene := still(scene, None), VolumeScene | FittedShape):
        raise RayloomError(f"{named(scene)} has no volume to mesh; train a scene with ngp")
    _check_limits(resolution=resolution, faces=faces, texture_size=texture_size)
    if texture and isinstance(scene, FittedShape):
        raise RayloomError("a fitted mesh has no colours to paint; leave out --texture")
    if texture and not importlib.util.find_spec("xatlas"):
        raise RayloomError('a texture needs xatlas; add it with: pip install ".[texture]" (in the Rayloom folder)')
    if texture:
        texture_size = texture_size or _TEXTURE_SIZE
        most = min(_MOST_TEXTURED_FACES, texture_size**2 // _LEAST_TEXELS_PER_FACE)
        if (faces := faces or min(_TEXTURED_FACES, most)) > most:
            raise RayloomError(f"{faces:,} faces are too many for a texture of {texture_size}; choose at most {most:,}")
    elif texture_size is not None:
        raise RayloomError("--texture-size does not apply without a texture; add --texture, or leave it out")

    from rayloom.exports.level_set import zero_level  # their libraries are of no use to the other formats
    from rayloom.exports.meshing import build_mesh

    with threads.exclusive():
        box, resolution = (crop or default_box(scene)).in_space(scene.space), resolution or _usual_resolution(scene)
        if isinstance(scene, FittedShape):
            return zero_level(scene, box, resolution=resolution, faces=faces, progress=progress)
        return build_mesh(scene, box, resolution=resolution, faces=faces, texture_size=texture_size, progress=progress)


def _check_limits(**values: int | None) -> None:
    for name, value in values.items():
        least, most = _LIMITS[name]
        if value is not None and not (isinstance(value, numbers.Integral) and least <= value <= most):
            raise RayloomError(f"{_flag(name)} cannot be {value!r}; choose a whole number from {least:,} to {most:,}")


def _export_mesh(
    write: Callable[[Mesh, Path], list[Path]], scene: Scene, path: Path, *, points: bool = False, **options: Any
) -> Exported:
    if points and (unused := options.keys() & {"faces", *_TEXTURE_OPTIONS}):
        raise RayloomError(f"{_flag(min(unused))} does not apply to points; leave out either it or --points")
    mesh = extract_mesh(scene, **options)
    mesh = mesh.points() if points else mesh
    return Exported(tuple(write(mesh, path)), len(mesh.vertices), len(mesh.faces))


def _baked(scene: Scene, kind: type, form: str, progress: Progress) -> Any:
    """The scene's volume, if it is of that kind; otherwise one that is baked now."""
    if not isinstance(scene, VolumeScene):
        raise RayloomError(f"{named(scene)} has no field to bake for this format; train a scene with ngp")
    if not (isinstance(scene, BakedScene) and isinstance(scene.field, kind)):
        advice = f"; rayloom bake --as {form} --capture CAPTURE would give a sharper scene"
        log.warning("baking as %s first%s", form, "" if scene.history.altered else advice)
        return _baked(bake(scene, form, progress=progress), kind, form, progress)
    return scene.field


def _export_page(scene: Scene, path: Path, *, progress: Progress, title: str | None = None) -> Exported:
    write_page(scene, _baked(scene, Snerg, "snerg", progress), path, path.stem if title is None else title)
    return Exported((path,))


def _export_octree(scene: Scene, path: Path, *, progress: Progress) -> Exported:
    write_svox(_baked(scene, HarmonicVolume, "plenoctree", progress), scene.space, path)
    return Exported((path,))


def _export_picture(
    scene: FittedImage, path: Path, *, progress: Progress, region: Region | None = None, size: Size | None = None
) -> Exported:
    with threads.exclusive():
        pictures.write_picture(scene, path, region, size, progress)
    return Exported((path,))


class Format(NamedTuple):
    """How files of one suffix are made.

    Attributes:
        export: takes the scene and the path, and by name `progress` and those of `options` that the user gave.
        texture_files: what a texture adds beside a path.
    """

    export: Callable[..., Exported]
    options: tuple[str, ...]
    texture_files: Callable[[Path], list[Path]] = lambda path: []


_MESH_OPTIONS, _TEXTURE_OPTIONS = ("points", "crop", "resolution", "faces"), ("texture", "texture_size")

FORMATS = {
    ".html": Format(_export_page, ("title",)),
    ".glb": Format(partial(_export_mesh, write_glb), _MESH_OPTIONS + _TEXTURE_OPTIONS),
    ".obj": Format(partial(_export_mesh, write_obj), _MESH_OPTIONS + _TEXTURE_OPTIONS, companions),
    ".ply": Format(partial(_export_mesh, write_ply), _MESH_OPTIONS),
    ".npz": Format(_export_octree, ()),
} | dict.fromkeys(pictures.SUFFIXES, Format(_export_picture, ("region", "size")))


def _suffixes_for(scene: Scene) -> list[str]:
    if isinstance(scene, FittedImage):
        return list(pictures.SUFFIXES)
    meshes = [suffix for suffix, each in FORMATS.items() if "faces" in each.options]
    return meshes if isinstance(scene, FittedShape) else [each for each in FORMATS if each not in pictures.SUFFIXES]


def export(
    scene: Scene,
    path: FilePath,
    points: bool = False,
    *,
    crop: Box | None = None,
    resolution: int | None = None,
    faces: int | None = None,
    texture: bool = False,
    texture_size: int | None = None,
    title: str | None = None,
    region: Region | None = None,
    size: Size | None = None,
    time: float | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Exported:
    """Writes the scene in the format of the path's suffix.

    That is a web page (.html), a mesh (.glb, .obj or .ply) or svox's PlenOctree (.npz). The first and the last bake
    a scene that is not yet in their form. `extract_mesh` describes the meshes' options. One that does not apply to the
    format is an error. A fitted image becomes a picture: .png, .jpg, .tif, or .exr in linear light.

    Args:
        points: write a point cloud instead, with colours and normals.
        title: of a web page; the file's name by default.
        region, size: of a fitted image, as for its `decode`.
        time: the moment to export, of a scene that moves.
        force: replace existing files.
    """
    path = Path(path)
    options = _given(
        points=points,
        crop=crop,
        resolution=resolution,
        faces=faces,
        texture=texture,
        texture_size=texture_size,
        title=title,
        region=region,
        size=size,
    )
    if path.suffix.lower() not in (suffixes := _suffixes_for(scene)):
        raise RayloomError(
            f"{path}: has no suffix that can be exported from this model; choose from {', '.join(suffixes)}"
        )
    chosen = FORMATS[path.suffix.lower()]
    for name in options:
        if name not in chosen.options:
            others = " or ".join(suffix for suffix in suffixes if name in FORMATS[suffix].options)
            remedy = f"leave it out, or write {others}" if others else "leave it out"
            raise RayloomError(f"{path}: {_flag(name)} does not apply to this format; {remedy}")
    for file in (path, *(chosen.texture_files(path) if texture else ())):
        check_free(file, force=force)
        if file.is_dir():
            raise RayloomError(f"{file}: is a folder; choose another name")
    return chosen.export(still(scene, time), path, progress=progress, **options)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")
