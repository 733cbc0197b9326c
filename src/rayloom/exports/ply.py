"""Binary PLY, with positions in double precision and sRGB colours."""

from pathlib import Path

import numpy as np

from rayloom.exports.mesh import Mesh
from rayloom.files import replacing

_VERTEX = np.dtype([("position", "<f8", 3), ("normal", "<f4", 3), ("colour", "u1", 3)])
_PROPERTIES = {"double": ("x", "y", "z"), "float": ("nx", "ny", "nz"), "uchar": ("red", "green", "blue")}
_FACE = np.dtype([("count", "u1"), ("corners", "<i4", 3)])


def write_ply(mesh: Mesh, path: Path) -> list[Path]:
    vertices, faces = np.empty(len(mesh.vertices), _VERTEX), np.empty(len(mesh.faces), _FACE)
    vertices["position"], vertices["normal"], vertices["colour"] = mesh.vertices, mesh.normals, mesh.colours
    faces["count"], faces["corners"] = 3, mesh.faces
    header = ["ply", "format binary_little_endian 1.0", "comment Rayloom", f"element vertex {len(vertices)}"]
    header += [f"property {kind} {name}" for kind, names in _PROPERTIES.items() for name in names]
    if len(faces):
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(["\n".join([*header, "end_header\n"]).encode(), vertices.tobytes(), faces.tobytes()])
    return [path]
