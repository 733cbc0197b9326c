"""Families of generated scenes, whose members differ in build, proportions and colours."""

import colorsys
import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from rayloom.captures.capture import Capture
from rayloom.captures.load import load_capture
from rayloom.geometry.cameras import Camera
from rayloom.progress import Progress, Status, silent
from rayloom.synthetic.lighting import Lighting
from rayloom.synthetic.materials import TILES, Material
from rayloom.synthetic.scenes import write_views
from rayloom.synthetic.shapes import Shape, around, box, rod, sphere
from rayloom.synthetic.tracer import World, trace

_TEST_SHARE, _FEWEST_TESTS, _TEST_VIEWS = 0.05, 4, 12
_GOLDEN_SHARE, _SILVER_SHARE = (5**0.5 - 1) / 2, 2**0.5 - 1
_FIRST_TEST = 0.87, 0.45, 0.5  # a three-quarter view from the front


def _colour(hue: float, saturation: float, value: float) -> str:
    return "#" + bytes(round(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, saturation, value)).hex()


def _cloth(random: Generator) -> Material:
    return Material((_colour(*random.uniform((0, 0.3, 0.45), (1, 0.85, 0.9))),))


def _wood(random: Generator) -> Material:
    return Material((_colour(*random.uniform((0.04, 0.1, 0.35), (0.11, 0.7, 0.8))),))


def chair(random: Generator) -> list[Shape]:
    """On four legs, two panels or a pedestal, with arms or without. It faces -y."""
    width, depth, legs, seat, back, lean, thick = random.uniform(
        (0.7, 0.7, 0.4, 0.1, 0.5, 0, 0.09), (1.15, 1.0, 0.75, 0.26, 0.85, 0.25, 0.17)
    )
    cloth, wood, floor = _cloth(random), _wood(random), -(legs + seat + back) / 2
    under, top, sides = floor + legs, floor + legs + seat, ((thick - width) / 2, (width - thick) / 2)
    upwards = np.array([0, np.sin(lean), np.cos(lean)])
    parts = [
        box((0, 0, under + seat / 2), (width, depth, seat), cloth),
        box(np.array([0, depth / 2 - 0.08, top - 0.02]) + back / 2 * upwards, (width, 0.14, back), cloth, upwards),
    ]
    match random.choice(["legs", "panels", "pedestal"], p=[0.6, 0.2, 0.2]):
        case "legs":
            places = itertools.product(sides, ((thick - depth) / 2, (depth - thick) / 2))
            parts += [box((x, y, floor + legs / 2), (thick, thick, legs), wood) for x, y in places]
        case "panels":
            parts += [box((x, 0, floor + legs / 2), (thick, depth, legs), wood) for x in sides]
        case _:
            parts += [
                rod((0, 0, floor), (0, 0, end), r, wood) for end, r in ((under, thick), (floor + 0.08, width / 2))
            ]
    if random.random() < 0.4:
        height = random.uniform(0.2, 0.35)
        parts += [box((x, -0.05, top + height / 2), (thick, depth - 0.1, height), wood) for x in sides]
    return parts


def room(random: Generator) -> list[Shape]:
    """Four walls under the sky, a tiled floor, a cupboard and a ball."""
    (x, y), hue, floor = random.uniform(2.5, 3.5, 2), random.random(), -1.2
    walls, trim = (Material((_colour(hue + shift, random.uniform(0.2, 0.5), 0.85),)) for shift in (0, 0.08))
    tiles = Material((_wood(random).colours[0], "#a09888", "#d8d0c0"), TILES, 0.4)
    return [
        box((0, 0, floor - 0.1), (2 * x, 2 * y, 0.2), tiles),
        *(box((side * x, 0, 0.1), (0.2, 2 * y, 2.8), walls) for side in (-1, 1)),
        *(box((0, side * y, 0.1), (2 * x, 0.2, 2.8), trim) for side in (-1, 1)),
        box((x - 0.5, random.uniform(-1.5, 1.5), floor + 0.8), (0.8, random.uniform(0.8, 1.8), 1.6), _wood(random)),
        sphere(around(random.uniform(90, 270), 1.9, floor + 0.5), 0.5, _cloth(random)),
    ]


def _from_outside(turn: float, height: float, _: float, size: int) -> Camera:
    rise = np.radians(5 + 50 * height)
    eye = 4 * around(360 * turn, np.cos(rise), np.sin(rise))
    return Camera.looking_at(eye, (0, 0, 0), width=size, height=size, focal=1.45 * size)


def _from_inside(turn: float, height: float, place: float, size: int) -> Camera:
    eye = around(360 * 7 * place, 0.7 * np.sqrt(place), 0.4 * height - 0.2)
    return Camera.looking_at(eye, eye + around(360 * turn, 1, -0.15), width=size, height=size, focal=0.6 * size)


class Kind(NamedTuple):
    """`camera` takes three shares from 0 to 1, and the picture's size."""

    shapes: Callable[[Generator], list[Shape]]
    lighting: Lighting
    camera: Callable[..., Camera]

    def world(self, member: int, *, held_out: bool = False) -> World:
        return World.of(self.shapes(np.random.default_rng([member, held_out])), self.lighting)

    def cameras(self, count: int, size: int, first: tuple[float, ...] = _FIRST_TEST) -> list[Camera]:
        """Evenly spread. All held-out members have the same ones."""
        shares = (first + np.outer(np.arange(count), (_GOLDEN_SHARE, _SILVER_SHARE, 3**0.5))) % 1
        return [self.camera(*each, size) for each in shares]


FAMILIES = {
    "chairs": Kind(chair, Lighting(), _from_outside),
    "rooms": Kind(room, replace(Lighting(), towards_sun=(-0.2, -0.3, 0.9), windows=0, backdrop=True), _from_inside),
}


def write_family(
    name: str, folder: Path, *, size: int, views: int, members: int, progress: Progress = silent
) -> Capture:
    """`train/` gets so many members, each seen from its own cameras, and `test/` a twentieth as many others."""
    kind, tests = FAMILIES[name], max(round(_TEST_SHARE * members), _FEWEST_TESTS)
    for done in range(members + tests):
        held_out, member = done >= members, done if done < members else done - members
        first = tuple(np.random.default_rng(member).random(3))
        cameras = kind.cameras(_TEST_VIEWS, size) if held_out else kind.cameras(views, size, first)
        world, home = (
            kind.world(member, held_out=held_out),
            folder / ("test" if held_out else "train") / f"{member:05d}",
        )
        write_views(home / "transforms.json", "images", cameras, (trace(world, camera)[0] for camera in cameras))
        progress(Status("generating", (done + 1) / (members + tests), f"{done + 1} {name}"))
    return load_capture(folder)
