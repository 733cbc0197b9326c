"""Binary glTF 2.0. The material is unlit, because a scene's colours already hold its light."""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayloom.captures.colours import light_table
from rayloom.exports.mesh import Mesh
from rayloom.files import replacing

# The specification's codes.
_FLOAT, _UNSIGNED_INT = 5126, 5125
_VERTEX_BUFFER, _INDEX_BUFFER = 34962, 34963
_POINTS, _TRIANGLES = 0, 4
_LINEAR, _LINEAR_MIPMAPS, _CLAMP = 9729, 9987, 33071
_UNLIT = "KHR_materials_unlit"

_LEVELS_PER_BYTE = 0xFFFF // 0xFF
_FARTHEST = 100  # from the origin, in extents of the mesh; beyond that float32 positions would lose detail


class _Binary:
    """The file's one buffer, with the lists that describe it. Each method returns the index of what it added."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.views: list[dict[str, Any]] = []
        self.accessors: list[dict[str, Any]] = []

    def view(self, data: bytes, **fields: int) -> int:
        self.views.append({"buffer": 0, "byteOffset": len(self.data), "byteLength": len(data), **fields})
        self.data += _padded(data, b"\0")
        return len(self.views) - 1

    def attribute(self, rows: NDArray) -> int:
        rows = rows.astype("<f4")
        bounds = {"min": rows.min(0).tolist(), "max": rows.max(0).tolist()}
        return self._accessor(rows, _VERTEX_BUFFER, componentType=_FLOAT, type=f"VEC{rows.shape[1]}", **bounds)

    def indices(self, faces: NDArray) -> int:
        return self._accessor(faces.astype("<u4").ravel(), _INDEX_BUFFER, componentType=_UNSIGNED_INT, type="SCALAR")

    def _accessor(self, rows: NDArray, target: int, **fields: Any) -> int:
        self.accessors.append({"bufferView": self.view(rows.tobytes(), target=target), "count": len(rows), **fields})
        return len(self.accessors) - 1


def write_glb(mesh: Mesh, path: Path) -> list[Path]:
    binary = _Binary()
    text = _padded(json.dumps(_document(mesh, binary)).encode(), b" ")
    data = bytes(binary.data)
    chunks = [struct.pack("<I4s", len(text), b"JSON"), text, struct.pack("<I4s", len(data), b"BIN"), data]
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines([struct.pack("<4sII", b"glTF", 2, 12 + sum(map(len, chunks))), *chunks])
    return [path]


def _document(mesh: Mesh, binary: _Binary) -> dict[str, Any]:
    low, high = mesh.vertices.min(0), mesh.vertices.max(0)
    far = np.abs([low, high]).max() > _FARTHEST * (high - low).max()
    origin = (low + high) / 2 if far else np.zeros(3)
    attributes: dict[str, NDArray[Any]] = {"POSITION": mesh.vertices - origin, "NORMAL": mesh.normals}
    surface: dict[str, Any] = {"metallicFactor": 0, "roughnessFactor": 1}
    if mesh.texture is None:
        faces, pictures = mesh.faces, {}
        attributes["COLOR_0"] = light_table("sRGB")[::_LEVELS_PER_BYTE][mesh.colours]  # linear, unlike a texture
    else:
        faces, vertex_of_place = mesh.texture.faces, np.zeros(len(mesh.texture.uv), np.intp)
        vertex_of_place[faces] = mesh.faces  # glTF has one index for all attributes, so seams split vertices
        attributes = {name: rows[vertex_of_place] for name, rows in attributes.items()}
        attributes["TEXCOORD_0"], surface["baseColorTexture"] = mesh.texture.uv, {"index": 0}
        pictures = {
            "images": [{"bufferView": binary.view(mesh.texture.png()), "mimeType": "image/png"}],
            "samplers": [{"magFilter": _LINEAR, "minFilter": _LINEAR_MIPMAPS, "wrapS": _CLAMP, "wrapT": _CLAMP}],
            "textures": [{"source": 0, "sampler": 0}],
        }
    primitive = {"attributes": {name: binary.attribute(rows) for name, rows in attributes.items()}, "material": 0}
    primitive |= {"mode": _TRIANGLES, "indices": binary.indices(faces)} if len(faces) else {"mode": _POINTS}
    return {
        "asset": {"version": "2.0", "generator": "Rayloom"},
        "extensionsUsed": [_UNLIT],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "translation": origin.tolist()}],
        "meshes": [{"primitives": [primitive]}],
        "materials": [{"pbrMetallicRoughness": surface, "doubleSided": True, "extensions": {_UNLIT: {}}}],
        **pictures,
        "accessors": binary.accessors,
        "bufferViews": binary.views,
        "buffers": [{"byteLength": len(binary.data)}],
    }


def _padded(data: bytes, filler: bytes) -> bytes:
    return data + filler * (-len(data) % 4)
