"""Writes the same small capture in every format, following each program's conventions and none of our readers."""

import json
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pycolmap
import pytest
from PIL import ExifTags, Image

from rayloom.captures.load import load_capture
from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Camera

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 40, 3), dtype=np.uint8)
NAMES = ("a.png", "b.png", "c.png")


def ring(count=3, origin=(0, 0, 0)):
    eyes = [(4 * np.cos(index), 4 * np.sin(index), 1 + index % 3) for index in range(count)]
    return [Camera.looking_at(np.add(eye, origin), origin, width=40, height=20, focal=50) for eye in eyes]


def save(path, pixels=PIXELS, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    put(path, "")
    Image.fromarray(pixels).save(path, format="TIFF" if path.suffix == ".tif" else "PNG", exif=exif)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def words(*values):
    return " ".join(repr(float(number)) for value in values for number in np.ravel(value))


def rows(matrix):
    return "".join(words(row) + "\n" for row in matrix)


def write_json(folder, cameras, names, file="transforms.json", each=None, **top):
    frames = [
        {"file_path": f"images/{name}", "transform_matrix": (c.pose * (1, -1, -1, 1)).tolist()}
        | {"w": c.width, "h": c.height, "fl_x": c.fx, "fl_y": c.fy, "cx": c.cx, "cy": c.cy, **own}
        for c, name, own in zip(cameras, names, each or [{}] * len(names), strict=True)
    ]
    put(folder / file, json.dumps({**top, "frames": frames}, indent=1, ensure_ascii=False))
    return folder / file


def write_blender(folder, cameras, names):
    return write_json(folder, cameras, names, "transforms_train.json")


def write_dnerf(folder, cameras, names):
    return write_json(
        folder, cameras, names, "transforms_train.json", [{"time": i / len(names)} for i in range(len(names))]
    )


def colmap_pose(camera):
    rotation = camera.pose[:3, :3].T
    quaternion = np.roll(pycolmap.Rotation3d(np.nan_to_num(rotation)).quat, 1) * rotation.any()
    return [*quaternion, *(-rotation @ camera.position)]


def write_colmap_text(folder, cameras, names, model="sparse/0", lens=None):
    lenses = []
    for i, c in enumerate(cameras):
        kind, parameters = lens or ("PINHOLE", (c.fx, c.fy, c.cx, c.cy))
        lenses.append(f"{9 + i} {kind} {c.width} {c.height} {words(parameters)}\n")
    images = [
        f"{5 * i} {words(colmap_pose(c))} {9 + i} {name}\n{'1.5 2.5 -1 3 4 7' * (i % 2)}\n"
        for i, (c, name) in enumerate(zip(cameras, names, strict=True))
    ]
    put(folder / model / "cameras.txt", "".join(["# cameras\n", *lenses]))
    put(folder / model / "images.txt", "".join(["# images\n", *images]))
    put(folder / model / "points3D.txt", "7 5400000.125 2 3 255 0 0 0.5 5 1\n")
    return folder / model / "images.txt"


def write_colmap_binary(folder, cameras, names, model="sparse/0"):
    lenses = [
        struct.pack("<IiQQ4d", 9 + i, 1, c.width, c.height, c.fx, c.fy, c.cx, c.cy) for i, c in enumerate(cameras)
    ]
    images = [
        struct.pack("<I7dI", 5 * i, *colmap_pose(c), 9 + i) + name.encode() + struct.pack("<xQ2dq", 1, 1.5, 2.5, -1)
        for i, (c, name) in enumerate(zip(cameras, names, strict=True))
    ]
    points = [struct.pack("<Q3d3BdQ2I", 7, 5400000.125, 2, 3, 255, 0, 0, 0.5, 1, 0, 0)]
    for stem, records in {"cameras": lenses, "images": images, "points3D": points}.items():
        put(folder / model / f"{stem}.bin", struct.pack("<Q", len(records)) + b"".join(records))
    return folder / model / "images.bin"


def write_llff(folder, cameras, names):
    table = [
        [*np.column_stack([c.pose[:3, [1, 0, 2, 3]] * (1, 1, -1, 1), (c.height, c.width, c.fx)]).ravel(), 2, 9]
        for c in cameras
    ]
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "poses_bounds.npy", table)
    return folder / "poses_bounds.npy"


def write_srn(folder, cameras, names):
    for c, name in zip(cameras, names, strict=True):
        put(folder / "pose" / f"{Path(name).stem}.txt", words(c.pose))
    put(folder / "intrinsics.txt", f"{words(c.fx, c.cx, c.cy, 0)}\n0. 0. 0.\n1.\n{c.height} {c.width}\n")
    return folder / "intrinsics.txt"


def write_nsvf(folder, cameras, names):
    for c, name in zip(cameras, names, strict=True):
        put(folder / "pose" / f"{Path(name).stem}.txt", rows(c.pose))
    put(folder / "intrinsics.txt", f"{words(c.fx, c.cx, c.cy, 0)}\n0. 0. 0.\n0.\n1.\n{c.height} {c.width}\n")
    put(folder / "bbox.txt", "-1 -1 -1 1 1 1 0.2")
    return folder / "intrinsics.txt"


def write_metashape(folder, cameras, names, kind="frame", terms=None, chunk="", more=""):
    sensors = "\n".join(
        f'<sensor id="{i}" type="{kind}"><resolution width="{c.width}" height="{c.height}"/>'
        f'<calibration class="initial"><f>1000</f></calibration><calibration class="adjusted">'
        + "".join(f"<{tag}>{value}</{tag}>" for tag, value in ({"f": c.fx} if terms is None else terms).items())
        + "</calibration></sensor>"
        for i, c in enumerate(cameras)
    )
    listed = "\n".join(
        f'<camera sensor_id="{i}" component_id="0" label="{name.removesuffix(".png")}">'
        f"<transform>{words(c.pose)}</transform></camera>"
        for i, (c, name) in enumerate(zip(cameras, names, strict=True))
    )
    body = f"<chunk><sensors>\n{sensors}\n</sensors>{chunk}<cameras>\n{listed}\n{more}</cameras></chunk>"
    put(folder / "scan.xml", f'<?xml version="1.0" encoding="UTF-8"?>\n<document>{body}</document>\n')
    return folder / "scan.xml"


WRITERS = {
    "transforms": write_json,
    "blender": write_blender,
    "d-nerf": write_dnerf,
    "colmap text": write_colmap_text,
    "colmap binary": write_colmap_binary,
    "llff": write_llff,
    "nsvf": write_nsvf,
    "srn": write_srn,
    "metashape": write_metashape,
}


def write_capture(kind, folder, cameras=None, names=NAMES):
    """The camera file, and the paths of the images."""
    images = [folder / ("rgb" if kind in ("nsvf", "srn") else "images") / name for name in names]
    for image in images:
        save(image)
    return WRITERS[kind](folder, cameras or ring(len(names)), names), images


def assert_same(cameras, expected, atol=1e-9):
    for camera, other in zip(cameras, expected, strict=True):
        np.testing.assert_allclose(camera.pose, other.pose, atol=atol, rtol=0)
        assert (camera.width, camera.height, camera.lens) == (other.width, other.height, other.lens)
        for name in ("fx", "fy", "cx", "cy", "distortion"):
            assert getattr(camera, name) == pytest.approx(getattr(other, name))


def assert_refused(path, cause, load=load_capture):
    with pytest.raises(RayloomError, match=cause) as raised:
        load(path)
    assert len(str(raised.value).splitlines()) == 1 and "; " in str(raised.value)
    return raised.value


def with_pose(camera, index, value):
    pose = camera.pose.copy()
    pose[index] = value
    return replace(camera, pose=pose)
