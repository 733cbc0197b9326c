"""An unbounded scene: a monument two units across, with trees, towers and hills ever farther from it."""

from rayloom.synthetic.lighting import Lighting
from rayloom.synthetic.materials import BANDS, MARBLE, MEADOW, MOTTLE, ROSETTE, TILES, WOOD, Material
from rayloom.synthetic.shapes import Shape, around, box, ring, rod, sphere

DAYLIGHT = Lighting(
    towards_sun=(0.55, -0.75, 0.36),
    strength=1.7,
    softness=0.03,
    zenith="#4a86dc",
    horizon="#c6d6e6",
    nadir="#5c6a40",
    windows=0.0,
    clouds=0.95,
    haze=0.004,
    backdrop=True,
)
TREE_DISTANCE, TOWER_DISTANCE, HILL_DISTANCE = 10.0, 30.0, 80.0

_GROUND_SIDE = 8000.0  # its edge is a small part of a pixel below the horizon
_GRASS = Material(("#3a6428", "#74983c", "#c8bc68"), MEADOW, 2.4)
_PAVING = Material(("#a8563a", "#c29670", "#e4d6b8"), ROSETTE, 1.6)
_STONE = Material(("#8a8074", "#bdb2a0", "#e6dfd0"), MOTTLE, 5.0)
_BARK = Material(("#38241a", "#5c4028", "#806040"), WOOD, 2.0)
_LEAVES = (
    Material(("#143c1c", "#2f7030", "#84b048"), MOTTLE, 1.8),
    Material(("#7a2c14", "#c8701e", "#f0c04a"), MOTTLE, 1.8),
)
_WALLS = (
    Material(("#a83228", "#d49a84", "#f2ead8"), BANDS, 0.35),
    Material(("#2c4a78", "#9aa4ac", "#e8dcc0"), TILES, 0.3),
)
_HILL = Material(("#28503a", "#5f7c50", "#b0a490"), MOTTLE, 0.13)


def shapes() -> list[Shape]:
    ground = box((0, 0, -0.5), (_GROUND_SIDE, _GROUND_SIDE, 1.0), _GRASS)
    return [ground, *_monument(), *_trees(), *_towers(), *_hills()]


def _monument() -> list[Shape]:
    parts = [
        rod((0, 0, -0.1), (0, 0, 0.04), 1.5, _PAVING),
        box((0, 0, 0.35), (0.8, 0.8, 0.7), Material(("#185a80", "#7fa8b0", "#f0e6cc"), TILES, 2.5)),
        box((0, 0, 0.74), (1.0, 1.0, 0.1), _STONE),
        sphere((0, 0, 1.27), 0.48, Material(("#8c1420", "#e86a30", "#fdeecb"), MARBLE, 2.8, gloss=0.7)),
        ring((0, 0, 1.27), 0.72, 0.6, 0.05, Material(("#f2c062",), gloss=0.8, metal=0.6), (0.3, 0.2, 1)),
    ]
    for azimuth in range(0, 360, 90):
        parts.append(rod(around(azimuth, 0.95, 0), around(azimuth, 0.95, 0.3), 0.1, _STONE))
        parts.append(sphere(around(azimuth, 0.95, 0.41), 0.13, Material(("#1c3c90", "#38a0c8", "#fff0e0"), MARBLE, 6)))
    return parts


def _trees() -> list[Shape]:
    parts = []
    for index, azimuth in enumerate((10, 75, 150, 205, 275)):
        leaves, height = _LEAVES[index % 2], 2.2 + 0.25 * (index % 3)
        parts += [
            rod(around(azimuth, TREE_DISTANCE, 0), around(azimuth, TREE_DISTANCE, height), 0.18, _BARK),
            sphere(around(azimuth, TREE_DISTANCE, height + 0.3), 1.1, leaves),
            sphere(around(azimuth + 5, TREE_DISTANCE + 0.3, height - 0.2), 0.75, leaves),
            sphere(around(azimuth - 5, TREE_DISTANCE - 0.3, height - 0.1), 0.7, leaves),
        ]
    return parts


def _towers() -> list[Shape]:
    parts = []
    for index, azimuth in enumerate((45, 112, 180, 240, 325)):
        height = 5.0 + index % 3
        foot, top = around(azimuth, TOWER_DISTANCE, 0), around(azimuth, TOWER_DISTANCE, height)
        parts += [rod(foot, top, 1.9, _WALLS[index % 2]), sphere(top, 1.7, Material(("#4fa08c",), gloss=0.3))]
    return parts


def _hills() -> list[Shape]:
    radii = (26, 20, 30, 22, 28, 19, 25)
    return [
        sphere(around(20 + 360 * index / len(radii), HILL_DISTANCE + 10, -0.55 * radius), radius, _HILL)
        for index, radius in enumerate(radii)
    ]
