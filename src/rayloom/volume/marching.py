"""Placing samples in the occupied cells that a ray crosses.

A ray tests a window of evenly spaced points at once, so that their look-ups overlap, and then leaps over as much
empty space as the last point's cell promises. Leaps are whole steps, so a ray's jitter survives them.
"""

from typing import NamedTuple

from rayloom.compute.language import (
    Vector,
    absolute,
    bit_mask,
    clamp,
    count_bits,
    exponent,
    function,
    largest,
    lowest_bit,
    maximum,
    minimum,
    to_float,
    to_int,
)
from rayloom.geometry.boxes import between, reciprocal
from rayloom.scene.protocols import Samples
from rayloom.volume.occupancy import Grid

UNLIMITED = 2**30
MAX_STEPS_ACROSS = 4096  # of the inner box


class Path(NamedTuple):
    """The part of a ray within some bounds: origin + t * direction, for t from 0 to `length`."""

    origin: Vector
    direction: Vector
    start: float  # how far `origin` is along the ray
    length: float


class Window(NamedTuple):
    first: float
    step: float
    occupied: int  # one bit for each point
    following: float  # where the next window begins


@function
def clip(low: Vector, high: Vector, origin: Vector, direction: Vector, span: Vector) -> Path:
    near, far = between(low, high, origin, reciprocal(direction))
    start = maximum(near, span.x)
    # Counting from the entry keeps steps from vanishing in rounding when the camera is far away.
    length = clamp(minimum(far, span.y) - start, 0.0, 2.0 * largest(high - low))
    return Path(origin + start * direction, direction, start, length)


@function
def cell_along(coordinate: Vector, radius: Vector, side: int) -> Vector:
    return to_int(clamp((coordinate / radius + 1.0) * (0.5 * to_float(side)), 0.0, to_float(side - 1)))


@function
def cell_at(grid: Grid, x: Vector, y: Vector, z: Vector) -> tuple[Vector, Vector, Vector]:
    """For one point or a vector of them: its cell in the smallest box that holds it, that box's half-width, and how
    far the point is from that box's wall."""
    norm, side = maximum(maximum(absolute(x), absolute(y)), absolute(z)), grid.resolution[0]
    box = clamp(exponent(norm) + 1, 0, grid.boxes - 1 if grid.nested else 0)
    radius = to_float(1 << box)
    row = (box * side + cell_along(x, radius, side)) * side + cell_along(y, radius, side)
    return row * side + cell_along(z, radius, side), radius, radius - norm


@function
def survey(grid: Grid, path: Path, t: float, step: float) -> Window:
    origin, direction = path.origin, path.direction
    if grid.nested:  # steps are even in the inner box, and grow with the boxes beyond it
        step *= maximum(largest(absolute(origin + t * direction)), 1.0)
    ts = t + grid.window[0] * step
    x, y, z = origin.x + ts * direction.x, origin.y + ts * direction.y, origin.z + ts * direction.z
    cells, radius, to_wall = cell_at(grid, x, y, z)
    clearance, last = grid.clearance[cells], len(ts) - 1
    free = to_float(clearance[last] - 1) * (2.0 * radius[last] / to_float(grid.resolution[0]))
    if grid.nested:  # a box knows nothing of the next
        free = minimum(free, to_wall[last])
    leap = to_int(clamp(free * (1.0 / (largest(absolute(direction)) * step)), 0.0, 1e6))
    return Window(t, step, bit_mask((clearance == 0) & (ts < path.length)), t + to_float(len(ts) + leap) * step)


@function
def next_window(grid: Grid, path: Path, t: float, step: float) -> Window:
    """The first window from `t` on that has an occupied point; one without, if there is none."""
    while t < path.length:
        window = survey(grid, path, t, step)
        if window.occupied != 0:
            return window
        t = window.following
    return Window(t, step, 0, t)


@function
def count_samples(grid: Grid, path: Path, window: Window, step: float, limit: int) -> int:
    """How many samples there are from `window` on, up to `limit`."""
    count = count_bits(window.occupied)
    while window.occupied != 0 and count < limit:
        window = next_window(grid, path, window.following, step)
        count += count_bits(window.occupied)
    return min(count, limit)


@function
def put_sample(samples: Samples, sample: int, ray: int, position: Vector, distance: float, step: float) -> None:
    samples.position[sample], samples.ray[sample] = position, ray
    samples.distance[sample], samples.step[sample] = distance, step


@function
def write_samples(
    grid: Grid, path: Path, window: Window, step: float, ray: int, samples: Samples, first: int, end: int
) -> float:
    """Fills the samples from `first` to `end`, and returns where the next would be looked for."""
    left, t = window.occupied, window.first
    for sample in range(first, end):
        if left == 0:
            window = next_window(grid, path, window.following, step)
            left = window.occupied
        t = window.first + to_float(lowest_bit(left)) * window.step
        left &= left - 1
        put_sample(samples, sample, ray, path.origin + t * path.direction, path.start + t, window.step)
    return t + window.step
