"""Paths to fly among a set of cameras."""

from collections.abc import Sequence

import numpy as np

from rayloom.errors import RayloomError
from rayloom.geometry.cameras import Array, Camera
from rayloom.geometry.flights import Flight
from rayloom.geometry.gaze import see_all_around
from rayloom.geometry.level import Stations, direction, distances

MAX_FRAMES = 100_000

_MOST_STATIONS = 2000  # ordering them takes the square of this
_FRAMES_IN_A_RADIAN, _USUAL_FRAMES = 60, (120, 1800)
_MAX_ELEVATION = np.radians(85)  # at the pole a level camera has no heading
_STEEP = np.radians(65)
_MAX_SURROUNDING_GAP = np.radians(125)  # three evenly spaced cameras still surround
_LOOP_SHARE = 0.8  # of the covered angles; their very edge is seen by too few cameras to look good
_LOOP_DEVIATIONS = 1.25  # a ring's own radius is 1.41 standard deviations, and a filled square's is 1.73
_STRAY_SHARE = 0.6  # of the cameras' spread: a loop that is this far from them all may be in a wall


def check_frames(frames: int) -> None:
    if not 1 <= frames <= MAX_FRAMES:
        raise RayloomError(f"a path cannot have {frames} frames; choose 1 or more, and at most {MAX_FRAMES:,}")


def fly_through(cameras: Sequence[Camera], frames: int | None = None) -> list[Camera]:
    """Level pinhole cameras on a smooth path along the given ones, at an even speed in which turning counts too.

    It follows their order unless that zigzags. Without `frames`, there are enough for a calm pace at 30 a second.
    """
    stations = _stations(cameras)
    flight = _flight(stations, cameras)
    if frames is None:
        frames = int(np.clip(round(flight.length * _FRAMES_IN_A_RADIAN), *_USUAL_FRAMES))
    check_frames(frames)
    return stations.cameras(*flight.at(np.linspace(0, 1, frames)))


def orbit(cameras: Sequence[Camera], frames: int) -> list[Camera]:
    """A level loop of pinhole cameras among the given ones, at their typical size. The last frame leads into the first.

    It goes round their subject if they have one. Otherwise it is an ellipse amid them, which looks the way they do,
    or once all around if they do. Where that would leave them, as in a winding corridor, it flies there and back.
    """
    check_frames(frames)
    stations, phases = _stations(cameras), np.linspace(0, 2 * np.pi, frames, endpoint=False)
    if stations.has_subject:
        return stations.cameras(*_about_the_subject(stations.places, phases))
    steep = abs(np.median(stations.pitches)) > _STEEP
    all_around = see_all_around(cameras) or (not steep and _covered_arc(stations.headings) is None)
    loop = _looking_around if all_around else _looking_down if steep else _looking_ahead
    if _strays(loop(stations, np.linspace(0, 2 * np.pi, 64))[0], stations.places):
        return stations.cameras(*_flight(stations, cameras).at((1 - np.cos(phases)) / 2))
    return stations.cameras(*loop(stations, phases))


def _stations(cameras: Sequence[Camera]) -> Stations:
    return Stations.of(cameras[:: len(cameras) // (_MOST_STATIONS + 1) + 1])


def _flight(stations: Stations, cameras: Sequence[Camera]) -> Flight:
    """A panorama's own forward is of no more interest than any other direction."""
    return Flight.through(stations, look_ahead=see_all_around(cameras) and not stations.has_subject)


def _about_the_subject(places: Array, phases: Array) -> tuple[Array, Array, Array]:
    """A circle at the median elevation if they surround it, and otherwise an ellipse inside the angles they cover."""
    x, y, z = places.T
    azimuths, elevations = np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))
    low, middle, high = np.percentile(elevations, [5, 50, 95]).clip(-_MAX_ELEVATION, _MAX_ELEVATION)
    off_pole = np.abs(elevations) < _MAX_ELEVATION
    azimuths = azimuths[off_pole] if off_pole.any() else azimuths
    if (arc := _covered_arc(azimuths)) is None:
        azimuth, elevation = azimuths[0] + phases, np.full_like(phases, middle)
    else:
        azimuth = arc[0] + _LOOP_SHARE * arc[1] * np.sin(phases)
        elevation = (low + high) / 2 + _LOOP_SHARE * (high - low) / 2 * np.cos(phases)
    return np.median(np.linalg.norm(places, axis=1)) * direction(azimuth, elevation), azimuth + np.pi, -elevation


def _looking_around(stations: Stations, phases: Array) -> tuple[Array, Array, Array]:
    """One turn on a horizontal ellipse: facing outwards, or across it if that is what the cameras do."""
    floor, ahead = stations.places[:, :2], direction(stations.headings, 0 * stations.headings)[:, :2]
    variances, axes = np.linalg.eigh(floor.T @ floor / len(floor))
    stretch = axes * np.sqrt(variances.clip(min=0)) @ axes.T
    across = np.sum(floor * ahead) < -0.1 * np.linalg.norm(floor, axis=1).sum()
    headings = stations.headings[0] + phases
    places = direction(headings, 0 * phases)
    places[:, :2] = places[:, :2] @ stretch * (-_LOOP_DEVIATIONS if across else _LOOP_DEVIATIONS)
    return places, headings, np.full_like(phases, np.median(stations.pitches))


def _looking_down(stations: Stations, phases: Array) -> tuple[Array, Array, Array]:
    """Rows are flown in both directions, so one heading is kept."""
    heading, pitch = (np.full_like(phases, angle) for angle in (stations.headings[0], np.median(stations.pitches)))
    return _ellipse(stations.places, phases), heading, pitch


def _looking_ahead(stations: Stations, phases: Array) -> tuple[Array, Array, Array]:
    """An ellipse through places and angles together, so that it turns as the cameras do from place to place."""
    middle, _ = _covered_arc(stations.headings) or (0, 0)
    turns = (stations.headings - middle + np.pi) % (2 * np.pi) - np.pi
    unit = _spread(stations.places) or 1.0
    loop = _ellipse(np.column_stack([stations.places / unit, turns, stations.pitches]), phases)
    return loop[:, :3] * unit, loop[:, 3] + middle, loop[:, 4]


def _ellipse(points: Array, phases: Array) -> Array:
    """In the plane of the points' two principal axes. It starts towards the first of them, and goes on to the next."""
    mean = points.mean(axis=0)
    scores, deviations, axes = np.linalg.svd(np.vstack([points - mean, 0 * mean]), full_matrices=False)
    flat = deviations[1] <= 1e-5 * deviations[0]
    bearings = (scores[:, 0] + (0 if flat else 1j) * scores[:, 1]) * np.sqrt(len(points))
    start = next((bearing / abs(bearing) for bearing in bearings if abs(bearing) > 0.1), 1)
    sense = next((np.sign(side) for side in (bearings / start).imag if abs(side) > 0.1), 1)
    circle = start * np.exp(1j * sense * phases) * _LOOP_DEVIATIONS / np.sqrt(len(points))
    return mean + np.column_stack([circle.real, circle.imag]) * deviations[:2] @ axes[:2]


def _strays(loop: Array, places: Array) -> bool:
    apart = distances(places, places)
    spacing = np.median(np.where(apart > 1e-4 * apart.max(), apart, np.inf).min(axis=1))
    return bool(distances(loop, places).min(axis=1).max() > max(_STRAY_SHARE * _spread(places), spacing))


def _spread(places: Array) -> float:
    return float(np.sqrt(places.var(axis=0).sum()))


def _covered_arc(azimuths: Array) -> tuple[float, float] | None:
    """The middle and the half-width of the arc that holds them all; None if they go all around."""
    ordered = np.sort(azimuths)
    gaps = np.diff(ordered, append=ordered[0] + 2 * np.pi)
    if gaps.max() < _MAX_SURROUNDING_GAP:
        return None
    # Of gaps that differ only by rounding, take the first after the first camera, wherever azimuth zero lies.
    widest = np.where(gaps > gaps.max() - 1e-6, (ordered - azimuths[0]) % (2 * np.pi), np.inf).argmin()
    half_arc = np.pi - gaps[widest] / 2
    return ordered[widest] - half_arc, half_arc
