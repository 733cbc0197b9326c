"""An orrery: a globe in brass rings, on a column of taut threads, among planets on an inlaid plinth."""

import colorsys

import numpy as np

from rayloom.synthetic.materials import BANDS, MARBLE, ROSETTE, WOOD, Material
from rayloom.synthetic.shapes import Shape, around, ring, rod, sphere

_BRASS = Material(("#ffc468",), gloss=1.0, metal=0.78)
_COPPER = Material(("#f09468",), gloss=1.0, metal=0.85)
_WALNUT = Material(("#3a1e12", "#643820", "#915c34"), WOOD, 8.0, gloss=0.4)
_INLAY = Material(("#0f4c5c", "#b8964a", "#dccfb2"), ROSETTE, 3.7, gloss=0.4)
_LAPIS = Material(("#0a1c5e", "#1672b4", "#e6f4ee"), MARBLE, 4.5, gloss=1.0)

_PLANETS = (  # azimuth, height of the centre, radius, material
    (-95, -0.36, 0.19, Material(("#9c2410", "#e8792a", "#fbe6c0"), BANDS, 9.0, gloss=0.9)),
    (-22, -0.15, 0.125, Material(("#b06a18", "#efbd52", "#fff0c4"), BANDS, 13.0, gloss=0.8)),
    (42, -0.40, 0.155, Material(("#063f2c", "#14a06a", "#d2f5d8"), MARBLE, 7.0, gloss=1.0)),
    (118, -0.17, 0.135, Material(("#3a1266", "#9147c9", "#f6d9f6"), MARBLE, 8.0, gloss=1.0)),
    (190, -0.33, 0.16, Material(("#5e0618", "#cc2440", "#ffe0d6"), MARBLE, 7.0, gloss=1.0)),
)
_RINGED_PLANET = 1

_FLOOR = -0.62
_ORBIT = 0.73
_GLOBE = np.array([0.0, 0.0, 0.44])
_CAGE = 0.52
_THREADS = 24
_THREAD_RADIUS = 0.0052  # 1.5 pixels wide in a picture of 400
_THREAD_TWIST = 105


def shapes() -> list[Shape]:
    return [*_plinth(), *_threads(), *_armillary(), *_planets()]


def _plinth() -> list[Shape]:
    return [
        rod((0, 0, _FLOOR - 0.16), (0, 0, _FLOOR - 0.11), 1.0, _WALNUT),
        rod((0, 0, _FLOOR - 0.11), (0, 0, _FLOOR - 0.09), 0.975, _BRASS),
        rod((0, 0, _FLOOR - 0.09), (0, 0, _FLOOR - 0.005), 0.96, _WALNUT),
        rod((0, 0, _FLOOR - 0.05), (0, 0, _FLOOR), 0.85, _INLAY),
        ring((0, 0, _FLOOR), 0.87, 0.84, 0.024, _BRASS),
    ]


def _threads() -> list[Shape]:
    """Straight threads between two hoops, twisted into a hyperboloid."""
    bottom, top, foot, head = _FLOOR + 0.04, _GLOBE[2] - _CAGE + 0.02, 0.42, 0.27
    parts = [
        rod((0, 0, _FLOOR), (0, 0, bottom - 0.01), foot, _WALNUT),
        ring((0, 0, bottom - 0.015), foot + 0.025, foot - 0.025, 0.05, _BRASS),
        ring((0, 0, top), head + 0.02, head - 0.02, 0.03, _BRASS),
        rod((0, 0, _FLOOR), (0, 0, top), 0.028, _BRASS),
        sphere((0, 0, bottom), 0.085, _BRASS),
        sphere((0, 0, top - 0.03), 0.055, _BRASS),
        *(rod(around(spoke, head, top), around(spoke, -head, top), 0.009, _BRASS) for spoke in (0, 90)),
    ]
    for share in np.arange(_THREADS) / _THREADS:
        dye = Material(("#" + bytes(round(255 * part) for part in colorsys.hsv_to_rgb(share, 0.66, 0.95)).hex(),))
        start, end = around(360 * share, foot, bottom), around(360 * share + _THREAD_TWIST, head, top)
        parts.append(rod(start, end, _THREAD_RADIUS, dye))
    return parts


def _armillary() -> list[Shape]:
    pole, ecliptic = around(20, np.sin(0.42), np.cos(0.42)), around(170, np.sin(0.3), np.cos(0.3))
    return [
        sphere(_GLOBE, 0.33, _LAPIS, pole),
        ring(_GLOBE, _CAGE, _CAGE - 0.045, 0.026, _BRASS, around(110, 1, 0)),
        ring(_GLOBE, _CAGE - 0.045, _CAGE - 0.075, 0.022, _BRASS, np.cross(pole, around(110, 1, 0))),
        ring(_GLOBE, _CAGE + 0.018, _CAGE, 0.07, _COPPER, ecliptic),
        ring(_GLOBE, _CAGE - 0.075, _CAGE - 0.105, 0.02, _BRASS, pole),
        rod(_GLOBE - pole * (_CAGE + 0.04), _GLOBE + pole * (_CAGE + 0.06), 0.011, _BRASS),
        sphere(_GLOBE + pole * (_CAGE + 0.07), 0.036, _COPPER),
    ]


def _planets() -> list[Shape]:
    parts = []
    for index, (azimuth, height, radius, material) in enumerate(_PLANETS):
        foot, centre, pole = around(azimuth, _ORBIT, _FLOOR), around(azimuth, _ORBIT, height), (0.3, -0.25, 1)
        parts += [sphere(centre, radius, material, pole), rod(foot, centre, 0.012, _BRASS), sphere(foot, 0.045, _BRASS)]
        if index == _RINGED_PLANET:
            parts.append(ring(centre, 1.9 * radius, 1.35 * radius, 0.008, _COPPER, pole))
    return parts
