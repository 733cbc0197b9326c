"""A subject that deforms, filmed by fixed cameras, with its tracked mesh: an octopus that nods and curls its arms."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rayloom.captures import tracks
from rayloom.captures.capture import Capture
from rayloom.captures.load import load_capture
from rayloom.captures.points import write_ply
from rayloom.files import replacing
from rayloom.geometry.cameras import Array
from rayloom.progress import Progress, Status, silent
from rayloom.synthetic.lighting import Lighting
from rayloom.synthetic.materials import BANDS, MARBLE, Material
from rayloom.synthetic.scenes import SyntheticScene, write_views
from rayloom.synthetic.shapes import Shape, around, sphere
from rayloom.synthetic.tracer import trace

_SKIN = Material(("#7a1030", "#e8592a", "#fbd6a0"), MARBLE, 2.5, gloss=0.3)
_ARM = Material(("#7a1030", "#e8592a", "#fbd6a0"), BANDS, 2.0, gloss=0.3), Material(("#1c6e8c",), gloss=0.3)
_WHITE, _PUPIL = Material(("#f4f0e8",)), Material(("#101018",))
_ARMS, _BEADS, _ARM_LENGTH, _HEAD = 6, 24, 1.0, 0.42
_AROUND, _HEAD_RINGS, _TEST_CAMERAS = 12, 12, 2


def _head(time: float) -> tuple[Array, Array]:
    """Its centre and its axis."""
    axis = np.array([0.4 * np.sin(2 * np.pi * time), 0.25 * np.sin(4 * np.pi * time), 1])
    axis /= np.linalg.norm(axis)
    return np.array([0, 0, 0.1 * np.sin(3 * np.pi * time)]) + 0.35 * axis, axis


def _arm(number: int, time: float) -> tuple[Array, Array, Array, Array]:
    """Along it: the centres, the radii, the tangents, and a direction that is square to each tangent."""
    along, phase = np.linspace(0, 1, _BEADS), 2 * np.pi * time * (1 + number % 2 / 2) + 2.1 * number
    rise = -0.75 + along * (0.9 + 1.3 * np.sin(phase))
    heading = 360 * number / _ARMS + 30 * along * np.cos(phase + number)
    tangents, across = around(heading, np.cos(rise), np.sin(rise)).T, around(heading + 90, 1 + 0 * rise, 0 * rise).T
    centre, axis = _head(time)
    root = centre - 0.35 * axis + around(360 * number / _ARMS, 0.14, 0)
    return root + np.cumsum(tangents, 0) * _ARM_LENGTH / _BEADS, 0.16 - 0.1 * along, tangents, across


def shapes(time: float = 0.0) -> list[Shape]:
    centre, axis = _head(time)
    parts = [head := sphere(centre, _HEAD, _SKIN, axis)]
    for gaze in (around(azimuth, 0.98, 0.2) @ head.axes for azimuth in (-115, -65)):
        parts += [sphere(centre + 0.36 * gaze, 0.12, _WHITE), sphere(centre + 0.44 * gaze, 0.06, _PUPIL)]
    for number in range(_ARMS):
        for bead, (place, radius, tangent, across) in enumerate(zip(*_arm(number, time), strict=True)):
            axes = np.stack([across, np.cross(tangent, across), tangent])
            parts.append(replace(sphere(place, radius, _ARM[bead // 3 % 3 == 2]), axes=axes))
    return parts


def mesh(time: float) -> tuple[Array, NDArray[np.int64]]:
    """The head and the arms as tubes. Like a real tracker's, it only comes near the surface, and lacks the eyes."""
    centre, axis = _head(time)
    angles, frame = np.linspace(0.05, np.pi - 0.05, _HEAD_RINGS)[:, None], sphere(centre, 1, _SKIN, axis).axes
    tubes = [(centre - _HEAD * np.cos(angles) * axis, _HEAD * np.sin(angles[:, 0]), frame[2:], frame[:1])]
    turns, vertices, faces = np.linspace(0, 2 * np.pi, _AROUND, endpoint=False)[:, None, None], list[Array](), []
    for centres, radii, tangents, across in (*tubes, *(_arm(number, time) for number in range(_ARMS))):
        rings = centres + radii[:, None] * (np.cos(turns) * across + np.sin(turns) * np.cross(tangents, across))
        own = sum(map(len, vertices)) + np.arange(rings.size // 3).reshape(_AROUND, -1)
        beside = np.roll(own, -1, 0)
        faces += [[own[:, :-1], beside[:, :-1], beside[:, 1:]], [own[:, :-1], beside[:, 1:], own[:, 1:]]]
        vertices.append(rings.reshape(-1, 3))
    return np.concatenate(vertices), np.concatenate([np.stack(each, -1).reshape(-1, 3) for each in faces])


STUDIO = SyntheticScene(shapes, Lighting(), (0, 0, 0.05), 4.0, (-25, 65), zoom=1.5, seed=5, moves=True)


def write_video(folder: Path, *, size: int, views: int, moments: int, progress: Progress = silent) -> Capture:
    """Every camera sees every moment, and two more cameras are held out. `points.ply` is the first moment's cloud."""
    times = np.linspace(0, 1, moments).tolist()
    for index, time in enumerate(times):
        vertices, faces = mesh(time)
        lines = [
            *(f"v {x:.5f} {y:.5f} {z:.5f}\n" for x, y, z in vertices),
            *(f"f {a} {b} {c}\n" for a, b, c in faces + 1),
        ]
        with replacing(folder / tracks.FOLDER / f"{index:05d}.obj") as temporary:
            temporary.write_text("".join(lines))
    write_ply(folder / "points.ply", tracks.read_tracks([folder / tracks.FOLDER / "00000.obj"])[0, ::8])
    worlds = {time: STUDIO.world_for(replace(STUDIO.camera(0, 0, size), time=time)) for time in times}
    for split, count in (("train", views), ("test", _TEST_CAMERAS)):
        progress(Status("generating", views / (views + _TEST_CAMERAS) * (split == "test")))
        rig = STUDIO.cameras(count, size, held_out=split == "test")
        cameras = [replace(camera, time=time) for camera in rig for time in times]
        pictures = (trace(worlds[camera.time or 0], camera)[0] for camera in cameras)
        write_views(folder / f"transforms_{split}.json", split, cameras, pictures)
    progress(Status("generating", 1))
    return load_capture(folder)
