"""Handing COLMAP's files to pycolmap safely.

Given a truncated file, pycolmap loops for ever or makes up the rest, and it cuts a name in a text file at its first
space. So it gets a copy whose records are known to be whole, with numbers for names. The copy leaves out observations,
which are most of a model's bytes, and rigs, since every image has its complete pose.
"""

import os
import reprlib
import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from rayloom.captures import checks
from rayloom.captures.calibration import parameter_names
from rayloom.errors import RayloomError

_COUNT = struct.Struct("<Q")
_CAMERA = struct.Struct("<IiQQ")  # id, model, width, height; then its parameters
_IMAGE = struct.Struct("<I7dI")  # id, quaternion, translation, camera; then its name and its observations
_POINT = struct.Struct("<Q3d3BdQ")  # id, position, colour, error, the length of the track that follows
_OBSERVATION_BYTES, _TRACK_BYTES, _MAX_NAME_BYTES = 24, 8, 4096

ImageRecord = tuple[str, bytes]  # its name, and the record to hand on


def read_images(file: Path) -> list[ImageRecord]:
    """The records of `images.bin` or `images.txt`, whose names are replaced by their places in the list."""
    images = []
    for image in _binary_images(file) if file.suffix == ".bin" else _text_images(file):
        images.append(image)
        checks.check_count(file, len(images))
    return images


def read_model(file: Path, images: list[ImageRecord]) -> Any:
    """The `pycolmap.Reconstruction` of the images of `file` and the cameras beside it, without points."""
    import pycolmap

    binary = file.suffix == ".bin"
    cameras = (_binary_cameras if binary else _text_cameras)(file.with_stem("cameras"))
    parts = {"cameras": list(cameras), "images": [record for _, record in images], "points3D": []}
    level, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, int(pycolmap.logging.FATAL)
    try:
        with TemporaryDirectory() as copy:
            for stem, records in parts.items():
                count = _COUNT.pack(len(records)) if binary else b""
                Path(copy, stem + file.suffix).write_bytes(count + b"".join(records))
            return pycolmap.Reconstruction(copy)
    except (ValueError, IndexError, RuntimeError) as error:
        cause = f"does not agree with cameras{file.suffix}, where a camera is missing, repeated or damaged"
        raise RayloomError(f"{file}: {cause}; export the model again") from error
    finally:
        pycolmap.logging.minloglevel = level


def read_points(file: Path) -> NDArray[np.float64]:
    """(points, 3): the finite positions in `points3D.bin` or `points3D.txt`."""
    positions = array("d")
    if file.suffix == ".bin":
        with _records(file, checks.MAX_DATA_BYTES) as (stream, count):
            for _ in range(count):
                record = _POINT.unpack(stream.read(_POINT.size))
                positions.extend(record[1:4])
                stream.seek(record[-1] * _TRACK_BYTES, os.SEEK_CUR)
    else:
        for where, line in _lines(file, checks.MAX_DATA_BYTES):
            try:
                _, x, y, z, _, _, _, _ = line.split(maxsplit=8)[:8]
                positions.extend(map(float, (x, y, z)))
            except ValueError as error:
                raise RayloomError(f"{where}: is not a point's eight numbers; export the model again") from error
    points = np.array(positions).reshape(-1, 3)
    return points[np.isfinite(points).all(1)]


@contextmanager
def _records(file: Path, max_bytes: int) -> Iterator[tuple[BinaryIO, int]]:
    """A binary file at its first record, and their number. The block must pass exactly to the file's end."""
    damaged = RayloomError(f"{file}: is truncated or damaged; copy or export the model again")
    with checks.reading(file, max_bytes), file.open("rb") as stream:
        try:
            yield stream, _COUNT.unpack(stream.read(_COUNT.size))[0]
        except (struct.error, ValueError, OverflowError, OSError) as error:  # the last three from an absurd seek
            raise damaged from error
        if stream.tell() != file.stat().st_size:
            raise damaged


def _binary_cameras(file: Path) -> Iterator[bytes]:
    import pycolmap

    models = {int(model): name for name, model in pycolmap.CameraModelId.__members__.items()}
    with _records(file, checks.MAX_CAMERA_BYTES) as (stream, count):
        for index in range(count):
            checks.check_count(file, index + 1)
            head = stream.read(_CAMERA.size)
            _, model, width, height = _CAMERA.unpack(head)
            checks.checked_size(width, height, str(file))
            parameters = struct.Struct(f"<{len(parameter_names(models.get(model, f'number {model}'), str(file)))}d")
            yield head + parameters.pack(*parameters.unpack(stream.read(parameters.size)))


def _binary_images(file: Path) -> Iterator[ImageRecord]:
    with _records(file, checks.MAX_DATA_BYTES) as (stream, count):
        for index in range(count):
            _, *pose, camera = _IMAGE.unpack(stream.read(_IMAGE.size))
            ahead = stream.read(_MAX_NAME_BYTES)
            length = ahead.index(0)
            stream.seek(length + 1 - len(ahead), os.SEEK_CUR)
            stream.seek(_COUNT.unpack(stream.read(_COUNT.size))[0] * _OBSERVATION_BYTES, os.SEEK_CUR)
            record = _IMAGE.pack(index + 1, *pose, camera) + b"%d\0" % index + _COUNT.pack(0)
            yield ahead[:length].decode("utf-8", "surrogateescape"), record


def _lines(file: Path, max_bytes: int) -> Iterator[tuple[str, str]]:
    """The lines that are neither empty nor comments, each with its place."""
    with checks.reading(file, max_bytes), file.open(encoding="utf-8-sig") as stream:
        for number, line in enumerate(map(str.strip, stream), 1):
            if line and not line.startswith("#"):
                yield f"{file}: line {number}", line


def _identifier(word: str, where: str) -> int:
    if not (word.isdecimal() and len(word) <= 10):
        raise RayloomError(f"{where}: {reprlib.repr(word)} stands where an id belongs; write the line as COLMAP does")
    return int(word)


def _text_cameras(file: Path) -> Iterator[bytes]:
    for index, (where, line) in enumerate(_lines(file, checks.MAX_CAMERA_BYTES)):
        checks.check_count(file, index + 1)
        first, *rest = line.split()
        camera, model = _identifier(first, where), "".join(rest[:1])
        names, values = parameter_names(model, where), checks.numbers(rest[1:], "the camera", where).tolist()
        if len(values) != 2 + len(names):
            raise RayloomError(f"{where}: has {len(values)} numbers after {model}; give width height {' '.join(names)}")
        size = checks.checked_size(values[0], values[1], where)
        yield " ".join(map(str, [camera, model, *size, *values[2:]])).encode() + b"\n"


def _text_images(file: Path) -> Iterator[ImageRecord]:
    """An image's second line may be empty, and files made by hand leave it out: it is told by its shape."""
    index, after_image = 0, False
    for where, line in _lines(file, checks.MAX_DATA_BYTES):
        words = line.split()
        if after_image and len(words) % 3 == 0 and words[-1].removeprefix("-").isdecimal():
            after_image = False
            continue
        if len(words) < 10:
            raise RayloomError(f"{where}: is not an image's id, pose, camera and name; write the line as COLMAP does")
        _identifier(words[0], where)
        pose = " ".join(map(str, checks.numbers(words[1:8], "the pose", where).tolist()))
        yield line.split(maxsplit=9)[9], f"{index + 1} {pose} {_identifier(words[8], where)} {index}\n\n".encode()
        index, after_image = index + 1, True
