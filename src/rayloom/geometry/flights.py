"""A smooth, level flight along the places where cameras stood."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rayloom.geometry.cameras import Array
from rayloom.geometry.level import Stations, direction
from rayloom.geometry.routes import route

# A track has a row for each moment. Its places are in a unit that changes the picture about as a radian's turn does.
_PLACE, _HEADING, _PITCH, _RANGE = slice(0, 3), 3, 4, 5
_MOTION = np.array([1, 1, 1, 0.5, 0.5, 0])  # how much each column counts towards speed

_HOPS_IN_A_UNIT = 30  # at most, so that a long walk's corners are not cut by more than a few of its steps
_SAFE_HOP = 0.6
_SHAKE, _WIDEST_BLUR = 0.08, 0.25  # detail of a track that is always smoothed away, and the most that ever is
_SAMPLES_IN_A_BLUR = 8
_MOST_SAMPLES = 2**18


@dataclass(frozen=True)
class Flight:
    """`length` adds travel and turning, in about radians of change in the picture; the track is even in it."""

    track: Array
    unit: float
    length: float

    @classmethod
    def through(cls, stations: Stations, *, look_ahead: bool) -> Self:
        """With `look_ahead`, it faces the way it goes instead of the way the cameras did."""
        unit = _unit(stations)
        places, headings, pitches = stations.places / unit, stations.headings, stations.pitches
        if look_ahead:
            headings, pitches = np.full_like(headings, headings[0]), 0 * pitches
        facing = np.hstack([direction(headings, 0 * headings), pitches[:, None]]) * _MOTION[_HEADING]
        track = np.column_stack([places, headings, pitches, np.linalg.norm(places, axis=1)])
        track = track[route(np.hstack([places, facing]), _SAFE_HOP)]
        track[:, _HEADING] = _unwrapped(track[:, _HEADING])
        if stations.has_subject:
            track = _round_the_subject(track)
        hops = np.diff(_progress(track))
        if hops.sum() < 1e-9:
            return cls(track[:1], unit, 0.0)
        blur = min(max(0.7 * np.median(hops), _SHAKE), _WIDEST_BLUR, hops.sum() / 50)
        # Shake lengthens a track, and so is blurred too little at first. The last pass only eases sharp reversals.
        for width in (blur, blur, blur / 2):
            track = _blurred(track, width)
            if look_ahead and width == blur:
                east, north, _ = np.gradient(track[:, _PLACE], axis=0).T
                track[:, _HEADING] = _unwrapped(np.arctan2(north, east))
            if stations.has_subject:  # chords and blurring both draw a curve towards its centre
                lengths = np.linalg.norm(track[:, _PLACE], axis=1).clip(min=1e-9)
                track[:, _PLACE] *= (track[:, _RANGE] / lengths)[:, None]
        return cls(track, unit, float(_progress(track)[-1]))

    def at(self, shares: Array) -> tuple[Array, Array, Array]:
        """Places, headings and pitches at these shares of the way."""
        rows = _interpolated(self.track, np.linspace(0, 1, len(self.track)), shares)
        return rows[:, _PLACE] * self.unit, rows[:, _HEADING], rows[:, _PITCH]


def _unit(stations: Stations) -> float:
    """The distance to what the cameras see, or a guess at it from how they are spread."""
    ranges = np.linalg.norm(stations.places, axis=1)
    if stations.has_subject:
        return float(np.median(ranges))
    hops = np.linalg.norm(np.diff(stations.places, axis=0), axis=1)
    hops = hops[hops > 1e-4 * ranges.max()]  # a rig's cameras share a place
    return float(min(2 * ranges.max(), _HOPS_IN_A_UNIT * np.median(hops))) if len(hops) else 1.0


def _unwrapped(headings: Array) -> Array:
    """Without jumps of a whole turn. An about-turn goes left, however it was rounded."""
    turns = (np.diff(headings) + np.pi - 1e-6) % (2 * np.pi) - np.pi + 1e-6
    return headings[0] + np.concatenate([[0], turns.cumsum()])


def _round_the_subject(track: Array) -> Array:
    """Adds a stop in each hop to the subject's far side, from which the subject is straight ahead."""
    far = np.flatnonzero(np.einsum("ni,ni->n", track[:-1, _PLACE], track[1:, _PLACE]) < 0)
    stops = (track[far] + track[far + 1]) / 2
    stops[:, _PLACE] = -direction(stops[:, _HEADING], stops[:, _PITCH]) * stops[:, _RANGE, None]
    return np.insert(track, far + 1, stops, axis=0)


def _progress(track: Array) -> Array:
    return np.concatenate([[0], np.linalg.norm(np.diff(track, axis=0) * _MOTION, axis=1).cumsum()])


def _interpolated(track: Array, known: Array, wanted: Array) -> Array:
    return np.column_stack([np.interp(wanted, known, column) for column in track.T])


def _blurred(track: Array, width: float) -> Array:
    """At even speed, under a Gaussian of this width. Mirroring the track through its ends keeps them in place."""
    progress = _progress(track)
    count = min(int(_SAMPLES_IN_A_BLUR * progress[-1] / width + 2.25), _MOST_SAMPLES)
    even = _interpolated(track, progress, np.linspace(0, progress[-1], count))
    reach = 4 * _SAMPLES_IN_A_BLUR
    weights = np.exp(-0.5 * (np.arange(-reach, reach + 1) / _SAMPLES_IN_A_BLUR) ** 2)
    padded = np.pad(even, ((reach, reach), (0, 0)), "reflect", reflect_type="odd")
    return np.column_stack([np.convolve(column, weights / weights.sum(), "valid") for column in padded.T])
