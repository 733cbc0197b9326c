"""A scene that moves: on a still table, an arm swings two balls around, one ball hops, and a block tips over."""

import math

from rayloom.synthetic.materials import BANDS, MARBLE, ROSETTE, TILES, Material
from rayloom.synthetic.shapes import Shape, around, box, rod, sphere

_TABLE = Material(("#0f4c5c", "#b8964a", "#dccfb2"), ROSETTE, 2.5)
_STEEL = Material(("#50565e",), gloss=0.5)
_BALLS = (
    Material(("#9c1010", "#e8492a", "#fbc690"), BANDS, 4.0, gloss=0.4),
    Material(("#0a1c7e", "#1672d4", "#a6d4fe"), MARBLE, 3.0, gloss=0.4),
    Material(("#064f2c", "#14a04a", "#b2f5a8"), BANDS, 4.0, gloss=0.4),
)
_BLOCK = Material(("#5a1286", "#a147c9", "#f6b9f6"), TILES, 3.0)
_FLOOR = -0.55


def shapes(time: float = 0.0) -> list[Shape]:
    """At a time from 0 to 1."""
    ends = [around(150 * time + side, 0.62, 0.35) for side in (0, 180)]
    hop = (0.9 * time - 0.45, -0.5, _FLOOR + 0.2 + 0.3 * math.sin(math.pi * time))
    return [
        rod((0, 0, _FLOOR - 0.1), (0, 0, _FLOOR), 0.95, _TABLE),
        rod((0, 0, _FLOOR), (0, 0, 0.4), 0.05, _STEEL),
        rod(ends[0], ends[1], 0.035, _STEEL),
        *(sphere(end, 0.24, material) for end, material in zip(ends, _BALLS, strict=False)),
        sphere(hop, 0.2, _BALLS[2]),
        box((0, 0.5, _FLOOR + 0.28), (0.24, 0.24, 0.5), _BLOCK, around(0, math.sin(1.4 * time), math.cos(1.4 * time))),
    ]
