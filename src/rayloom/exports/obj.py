"""Wavefront OBJ: sRGB colours after each position, or a material file with a texture."""

import math
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from rayloom.exports.mesh import Mesh
from rayloom.files import replacing

_DIGITS = 7  # of the mesh's extent, wherever it lies
_ROWS_AT_ONCE = 2**16
_MATERIAL = b"newmtl surface\nKa 0 0 0\nKd 1 1 1\nKs 0 0 0\nillum 1\nmap_Kd %b\n"


def companions(path: Path) -> list[Path]:
    """A textured file's material and picture. Readers take a space, a # or a leading - in their names for syntax."""
    stem = re.sub(r"^-|[\s#\\]", "_", path.stem)
    return [path.with_name(f"{stem}.mtl"), path.with_name(f"{stem}_texture.png")]


def write_obj(mesh: Mesh, path: Path) -> list[Path]:
    decimals = max(0, _DIGITS - math.ceil(math.log10(np.ptp(mesh.vertices, axis=0).max() or 1)))
    position, numbers = "v" + f" %.{decimals}f" * 3, mesh.faces + 1
    material, picture = companions(path)
    with ExitStack() as files:  # none replaces an old file until all are written
        with files.enter_context(replacing(path)).open("wb") as file:
            if mesh.texture is None:
                _write_rows(file, position + " %.4f" * 3, np.column_stack([mesh.vertices, mesh.colours / 255]))
                face, corners = " %d//%d", [numbers, numbers]
            else:
                file.write(b"mtllib %b\nusemtl surface\n" % os.fsencode(material.name))
                _write_rows(file, position, mesh.vertices)
                _write_rows(file, "vt %.6f %.6f", mesh.texture.uv * (1, -1) + (0, 1))  # OBJ's v runs upwards
                face, corners = " %d/%d/%d", [numbers, mesh.texture.faces + 1, numbers]
            _write_rows(file, "vn" + " %.4f" * 3, mesh.normals)
            _write_rows(file, "f" + face * 3, np.stack(corners, -1))
        if mesh.texture is None:
            return [path]
        files.enter_context(replacing(material)).write_bytes(_MATERIAL % os.fsencode(picture.name))
        files.enter_context(replacing(picture)).write_bytes(mesh.texture.png())
    return [path, material, picture]


def _write_rows(file: BinaryIO, line: str, rows: NDArray) -> None:
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows[first : first + _ROWS_AT_ONCE]
        file.write((f"{line}\n" * len(part) % tuple(part.ravel().tolist())).encode())
