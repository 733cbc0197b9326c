"""The frames of one page: quick drafts while its view changes, and sharper ones once it rests."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from rayloom.exports.frames import Picture
from rayloom.viewer.shots import Photographer, Shot

REST_SECONDS = 0.15  # without a change, before refining begins

# Frames a second, and the most rays for which a draft slows down to that rate. Below the last size, a picture is
# hard to make out, and too small to keep all of the CPU's threads busy.
_MOST_RAYS = 3840 * 2160
_TRADE_OFFS = (30, _MOST_RAYS), (19, 280**2), (8, 110**2)
_FEWEST_RAYS = 32**2
_FIRST_GUESS = 5e-6  # seconds a ray
_TOLERATED_CHANGE = 1.15  # a size that changed with every frame would shimmer
_GROWTH = 6  # in rays, from one stage of refinement to the next
_TRAINING_FRAME_SECONDS = 0.2


def _affordable(rays_a_second: float) -> float:
    return max(_FEWEST_RAYS, *(min(rays_a_second / rate, rays) for rate, rays in _TRADE_OFFS))


class Feed:
    """`send` gets each frame, and whether it is a draft.

    Attributes:
        shot: the view that was asked for last.
    """

    def __init__(self, photographer: Photographer, send: Callable[[Picture, bool], None]) -> None:
        self._photographer, self._send = photographer, send
        self.shot: Shot | None = None
        self._costs = deque([_FIRST_GUESS] * 2, maxlen=3)  # their median ignores a frame that compiled kernels
        self._draft_rays, self._shown_rays, self._drafted = 1.0, 0, -math.inf
        self._refining: Iterator[None] | None = None
        self._steps_shown = 0

    @property
    def _rays_a_second(self) -> float:
        return 1 / statistics.median(self._costs)

    @property
    def strip_rays(self) -> float:
        """As many as a draft has, so that a new move waits for one frame at most."""
        return _affordable(self._rays_a_second)

    @property
    def seconds_to_rest(self) -> float:
        return max(self._drafted + REST_SECONDS - time.perf_counter(), 0)

    @property
    def is_amid_a_frame(self) -> bool:
        return self._refining is not None

    def draft(self, shot: Shot, *, share: float = 1) -> None:
        """Sends a frame at once. `share` is how much of the renderer's time this page can expect."""
        self.shot, self._refining = shot, None
        rays, began = _affordable(share * self._rays_a_second), time.perf_counter()
        if not 1 / _TOLERATED_CHANGE < rays / self._draft_rays < _TOLERATED_CHANGE:
            self._draft_rays = rays
        small = shot.within(self._draft_rays)
        (picture,) = self._photographer.strips(small, small.rays)
        self._send(picture, True)
        self._drafted, self._shown_rays, self._steps_shown = time.perf_counter(), small.rays, -1
        self._costs.append((self._drafted - began) / small.rays)

    def refine(self, steps: int, *, training: bool) -> bool:
        """Renders one strip of a better frame, if there is one to make. `steps` changes whenever the scene does."""
        if self._refining is None:
            if self.shot is None or (better := self._better(self.shot, steps, training)) is None:
                return False
            self._refining, self._shown_rays, self._steps_shown = self._in_strips(better), better.rays, steps
        try:
            next(self._refining)
        except StopIteration:
            self._refining = None
        return True

    def abandon(self) -> None:
        """Makes no more frames until the next draft."""
        self.shot = self._refining = None

    def _better(self, shot: Shot, steps: int, training: bool) -> Shot | None:
        """A scene in training is soon out of date, so it gets frequent frames instead of large ones."""
        if training:
            rays = max(self._rays_a_second * _TRAINING_FRAME_SECONDS, _FEWEST_RAYS)
            return shot.within(min(rays, _MOST_RAYS)) if steps != self._steps_shown else None
        full = shot.within(_MOST_RAYS)
        if self._shown_rays >= full.rays and steps == self._steps_shown:
            return None
        return full if full.rays < 2 * _GROWTH * self._shown_rays else shot.within(_GROWTH * self._shown_rays)

    def _in_strips(self, shot: Shot) -> Iterator[None]:
        strips, seconds, began = [], 0.0, time.perf_counter()
        for strip in self._photographer.strips(shot, self.strip_rays):
            strips.append(strip)
            seconds += time.perf_counter() - began
            yield
            began = time.perf_counter()
        self._costs.append(seconds / shot.rays)
        self._send(np.concatenate(strips), False)
