"""What surfaces are made of: procedural patterns, each faded where it is finer than a pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from rayloom.compute.language import (
    Buffer,
    Vector,
    absolute,
    clamp,
    corner_products,
    corner_xors,
    dot,
    function,
    maximum,
    random_bits,
    select,
    sqrt,
    to_float,
    to_int,
    vector,
)

PLAIN, MARBLE, WOOD, BANDS, MOTTLE, TILES, ROSETTE, MEADOW = range(8)

_OCTAVES = 4
_OCTAVE_RATIO = 2.17  # not a whole number, so that the lattices do not line up
_SWIRL_BLUR = 0.3  # leaves only the coarse octaves, so that veins flow
_GAMMA = 2.2


def linear(colour: str) -> list[float]:
    """Linear RGB from "#rrggbb"."""
    return [(byte / 255) ** _GAMMA for byte in bytes.fromhex(colour.removeprefix("#"))]


@dataclass(frozen=True)
class Material:
    """A pattern that runs through a ramp of three colours, or one plain colour.

    Attributes:
        frequency: the pattern's repeats per unit length.
        gloss: 0 for chalk, 1 for polish.
        metal: how far reflections take the surface's colour.
    """

    colours: tuple[str] | tuple[str, str, str]
    pattern: int = PLAIN
    frequency: float = 1.0
    gloss: float = 0.0
    metal: float = 0.0


class MaterialTable(NamedTuple):
    """Materials as kernels read them, one to a row."""

    pattern: Buffer
    low: Buffer
    middle: Buffer
    high: Buffer
    frequency: Buffer
    gloss: Buffer
    metal: Buffer

    @classmethod
    def of(cls, materials: Sequence[Material]) -> Self:
        ramps = [[linear(colour) for colour in (each.colours * 3)[:3]] for each in materials]
        low, middle, high = (torch.tensor(stop) for stop in zip(*ramps, strict=True))
        numbers = [(each.frequency, each.gloss, each.metal) for each in materials]
        frequency, gloss, metal = (torch.tensor(column, dtype=torch.float32) for column in zip(*numbers, strict=True))
        pattern = torch.tensor([each.pattern for each in materials], dtype=torch.int32)
        return cls(pattern, low, middle, high, frequency, gloss, metal)


@function
def mix(start: Vector, end: Vector, share: Vector) -> Vector:
    return start + (end - start) * share


@function
def smoothstep(low: float, high: float, value: Vector) -> Vector:
    share = clamp((value - low) / (high - low), 0.0, 1.0)
    return share * share * (3.0 - 2.0 * share)


@function
def _floor(value: Vector) -> Vector:
    whole = to_float(to_int(value))
    return select(value < whole, whole - 1.0, whole)


@function
def _contrast(blur: float) -> float:
    """What is left of a pattern when a pixel covers `blur` of its period: nothing at the Nyquist limit."""
    return 1.0 - smoothstep(0.12, 0.5, blur)


@function
def _wave(phase: float, blur: float) -> float:
    """Nearly a cosine of period one."""
    return (2.0 * smoothstep(0.0, 0.5, absolute(phase - _floor(phase) - 0.5)) - 1.0) * _contrast(blur)


@function
def noise(point: Vector, blur: float) -> float:
    """Fractal value noise, about zero and mostly within ±0.5, for a pixel that is `blur` wide."""
    value, amplitude = 0.0, 1.0
    for _ in range(_OCTAVES):
        if blur >= 1.0:
            break
        cell = _floor(point)
        share = smoothstep(0.0, 1.0, point - cell)
        primes = vector(73856093, 19349663, 83492791)
        keys = to_int(cell) * primes
        corners = to_float(random_bits(corner_xors(keys, keys + primes)) >> 8) * 2.0**-24 - 0.5
        value += amplitude * _contrast(0.5 * blur) * dot(corners, corner_products(1.0 - share, share))
        point = vector(point.y, point.z, point.x) * _OCTAVE_RATIO + 7.3
        amplitude, blur = 0.5 * amplitude, _OCTAVE_RATIO * blur
    return value


@function
def _rosette(point: Vector, blur: float) -> float:
    """Rings of petals about the z axis, as on an inlaid floor."""
    radius = sqrt(point.x * point.x + point.y * point.y) + 1e-6
    # Doubling the angle four times gives the cosine of sixteen times the azimuth.
    petal = point.x / radius
    for _ in range(4):
        petal = 2.0 * petal * petal - 1.0
    petal *= _contrast(2.5 * blur / radius)
    return (petal + _wave(radius, blur)) / (0.05 + 3.5 * blur)


@function
def _pattern(pattern: int, point: Vector, blur: float) -> float:
    """A place on the ramp, from -1 to 1."""
    if pattern == PLAIN:
        return 0.0
    if pattern == ROSETTE:
        return _rosette(point, blur)
    if pattern == TILES:
        checks = _wave(point.x, blur) * _wave(point.y, blur) * _wave(point.z, blur)
        return checks / (0.1 + 2.0 * blur)
    if pattern == MARBLE:
        swirl = noise(point, maximum(blur, _SWIRL_BLUR))
        veins = 0.7 * (point.x + point.z) + 2.6 * swirl
        return 0.55 * _wave(veins, 1.8 * blur) + 0.22 * _wave(3.0 * veins, 5.4 * blur) + 1.1 * swirl - 0.1
    grain = noise(point * vector(select(pattern == WOOD, 0.15, 1.0), 1.0, 1.0), blur)
    if pattern == WOOD:
        return 0.55 * _wave(1.5 * (point.y + point.z) + 2.5 * grain, 2.0 * blur) + grain
    if pattern == BANDS:
        return 0.8 * _wave(point.z + 0.45 * grain, blur) + 0.8 * grain
    if pattern == MEADOW:
        return 1.6 * (grain + noise(point * 0.08, blur * 0.08))
    return 3.0 * grain


@function
def albedo(materials: MaterialTable, row: int, point: Vector, footprint: float) -> Vector:
    """Linear RGB around `point`, which is in the shape's own frame."""
    frequency = materials.frequency[row]
    place = clamp(_pattern(materials.pattern[row], point * frequency, footprint * frequency), -1.0, 1.0)
    return mix(materials.middle[row], select(place < 0.0, materials.low[row], materials.high[row]), absolute(place))
