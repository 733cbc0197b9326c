"""The controls of a scene that moves."""

import time
from collections.abc import Callable

import viser

from rayloom.scene.scene import Scene
from rayloom.viewer.server import set_value

_LOOP_SECONDS = 4.0


def _share(slider: viser.GuiSliderHandle[float]) -> float:
    return min(max(slider.value, 0), 1)


class Playback:
    def __init__(self, server: viser.ViserServer, scene: Scene, changed: Callable[[], None]) -> None:
        def slider(label: str, value: float, order: float, *, visible: bool) -> viser.GuiSliderHandle[float]:
            return server.gui.add_slider(label, 0.0, 1.0, 0.005, value, marks=(), visible=visible, order=order)

        self._time = slider("Time", 0.0, 0.5, visible=scene.moves)
        self._playing = server.gui.add_checkbox("Play", False, visible=scene.moves, order=0.6)
        self._other = slider("Blend with", 1.0, 0.7, visible=scene.blends)
        self._share = slider("Blend", 0.0, 0.8, visible=scene.blends)
        self._scene = scene
        self._last_tick: float | None = None
        for control in (self._time, self._playing, self._other, self._share):
            control.on_update(lambda _: changed())

    @property
    def time(self) -> float:
        return _share(self._time)

    @property
    def blend(self) -> tuple[float, float] | None:
        """The other time, and the share of its code."""
        return (_share(self._other), _share(self._share)) if self._scene.blends and _share(self._share) else None

    def advance(self, *, paused: bool) -> None:
        now, playing = time.perf_counter(), self._scene.moves and self._playing.value and not paused
        if playing:
            set_value(self._time, (self.time + (now - (self._last_tick or now)) / _LOOP_SECONDS + 1e-6) % 1)
        self._last_tick = now if playing else None
