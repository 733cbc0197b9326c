"""Nearly all empty space: two small objects far apart, and one thin wire between them."""

from rayloom.synthetic.materials import MARBLE, TILES, Material
from rayloom.synthetic.shapes import Shape, box, rod, sphere

ENDS = ((-0.7, -0.6, -0.45), (0.7, 0.6, 0.45))
_RADIUS = 0.0035  # one pixel wide in a picture of 400


def shapes() -> list[Shape]:
    """Only the wire is red."""
    return [
        sphere(ENDS[0], 0.16, Material(("#10308a", "#2a8fd0", "#d8f4f4"), MARBLE, 6.0)),
        box(ENDS[1], (0.24, 0.24, 0.24), Material(("#0c5a34", "#58b060", "#c8f0a8"), TILES, 4.2), (0.3, 0.2, 1)),
        rod(*ENDS, _RADIUS, Material(("#ff0000",))),
    ]
