"""Points in PLY files."""

from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayloom.captures import checks
from rayloom.errors import RayloomError
from rayloom.files import replacing

_MAX_HEADER_BYTES = 2**16
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_OLD_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
_TYPES = _OLD_TYPES | {np.dtype(code).name: code for code in _OLD_TYPES.values()} | {"double": "f8", "float64": "f8"}


class _Header(NamedTuple):
    is_text: bool
    vertices: int
    record: np.dtype[np.void]


def check_ply(path: Path) -> None:
    """Checks a file as far as that is possible without reading its points."""
    with checks.reading(path, checks.MAX_DATA_BYTES), path.open("rb") as file:
        _read_header(file, path)


def read_ply(path: Path) -> NDArray[np.float64]:
    """(points, 3): the vertices whose positions are finite."""
    with checks.reading(path, checks.MAX_DATA_BYTES), path.open("rb") as file:
        is_text, vertices, record = _read_header(file, path)
        if is_text:
            lines = [line for _, line in zip(range(vertices), filter(bytes.strip, file), strict=False)]
            doubles = [(name, "f8") for name in record.names or ()]  # "float" would round map coordinates
            try:
                table = np.loadtxt(lines, doubles, comments=None, ndmin=1) if lines else np.empty(0, doubles)
            except ValueError as error:
                raise RayloomError(
                    f"{path}: has a vertex that is not {len(record.descr)} numbers; export it again"
                ) from error
        else:
            table = np.fromfile(file, record, vertices)
    if len(table) < vertices:
        raise RayloomError(f"{path}: is truncated; copy it again")
    with np.errstate(invalid="ignore"):
        points = np.stack([table[axis] for axis in "xyz"], 1, dtype=np.float64)
    return points[np.isfinite(points).all(1)]


def _read_header(file: BinaryIO, path: Path) -> _Header:
    """Leaves the file at the first vertex."""
    unreadable = RayloomError(f"{path}: is not a PLY file that begins with vertices with x, y and z; export it as one")
    lines: list[list[str]] = []
    while lines[-1:] != [["end_header"]]:
        line = file.readline(_MAX_HEADER_BYTES)
        if not line or file.tell() > _MAX_HEADER_BYTES:
            raise unreadable
        words = line.decode("utf-8-sig", "replace").split()
        if words and words[0] not in ("comment", "obj_info"):
            lines.append(words)
    try:
        (magic,), (_, encoding, _), (_, element, count), *rest = lines
        properties = rest[: [words[0] == "property" for words in rest].index(False)]
        record = np.dtype([(name, _BYTE_ORDERS[encoding] + _TYPES[kind]) for _, kind, name in properties])
        header = _Header(encoding == "ascii", int(count), record)
    except (ValueError, KeyError) as error:
        raise unreadable from error
    if (magic, element) != ("ply", "vertex") or header.vertices < 0 or not {*"xyz"} <= {*(record.names or ())}:
        raise unreadable
    if header.vertices * (len(record.descr) if header.is_text else record.itemsize) > path.stat().st_size - file.tell():
        raise RayloomError(f"{path}: is truncated; copy it again")
    return header


def write_ply(path: Path, points: NDArray[np.floating]) -> None:
    """Writes (points, 3) as binary doubles."""
    properties = "".join(f"property double {axis}\n" for axis in "xyz")
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    with replacing(path) as temporary:
        temporary.write_bytes(header.encode() + np.asarray(points, "<f8").tobytes())
