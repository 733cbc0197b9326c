"""The key frames and their controls. All pages share them, so they outlive a closed tab."""

from collections.abc import Callable, Mapping

import numpy as np
import viser

from rayloom.geometry.gaze import typical_pinhole
from rayloom.geometry.stage import Stage, Viewpoint
from rayloom.viewer.markers import pyramids
from rayloom.viewer.page import Page
from rayloom.viewer.route import Route
from rayloom.viewer.server import set_value
from rayloom.viewer.video import Take

_SIZES = [(640, 360), (1280, 720), (1920, 1080), (3840, 2160)]
_SHORTEST, _USUAL, _LONGEST = 0.1, 5.0, 600.0  # seconds
_LINE_POINTS = 200
_GREEN = (0, 170, 90)


class KeyFrames:
    """`order` is the video that is wanted or being written, with the page that asked. Cancelling takes it away."""

    def __init__(
        self,
        server: viser.ViserServer,
        stage: Stage,
        marker_size: float,
        pages: Mapping[int, Page],
        changed: Callable[[], None],
    ) -> None:
        self.order: tuple[Take, Page] | None = None
        self._keys: list[Viewpoint] = []
        self._server, self._stage, self._marker_size = server, stage, marker_size
        self._pages, self._changed, gui = pages, changed, server.gui
        self._sizes = {f"{w} × {h}": (w, h) for w, h in [typical_pinhole(stage.cameras)[:2], *_SIZES]}
        self._lines: viser.LineSegmentsHandle | None = None
        with gui.add_folder("Key frames", order=3, expand_by_default=False):
            self._button("Add key frame", self._add)
            self._chosen = gui.add_dropdown("Key frame", ["none"])
            self._for_one = [self._button("Go to key frame", self._go), self._button("Remove key frame", self._remove)]
            self._path_shown = gui.add_checkbox("Path", True)
            self._seconds = gui.add_number("Seconds", _USUAL, min=_SHORTEST, max=_LONGEST, step=0.1)
            self._size = gui.add_dropdown("Video size", list(self._sizes))
            self._preview = self._button("Preview or stop", self._play)
            self._write = self._button("Write MP4", self._order, "It waits for training, if that is going on")
            self._bar, self._cancel = gui.add_progress_bar(0), self._button("Cancel the video", self._withdraw)
        self._path_shown.on_update(self._redraw)
        self._refresh()

    def report(self, done: float) -> None:
        set_value(self._bar, round(100 * done))

    def finish(self, order: tuple[Take, Page]) -> None:
        if self.order is order:
            self.order = None
        self._refresh()

    def _button(self, label: str, action: Callable[[Page], None], hint: str | None = None) -> viser.GuiButtonHandle:
        button = self._server.gui.add_button(label, hint=hint)

        @button.on_click
        async def act(event: viser.GuiEvent) -> None:
            # A click may have been on its way when the button was disabled.
            if not button.disabled and event.client and (page := self._pages.get(event.client.client_id)):
                action(page)
                self._refresh()

        return button

    @property
    def _index(self) -> int:
        return self._chosen.options.index(self._chosen.value)

    @property
    def _duration(self) -> float:
        return float(np.clip(np.nan_to_num(self._seconds.value), _SHORTEST, _LONGEST))

    def _add(self, page: Page) -> None:
        index = self._index + 1 if self._keys else 0
        self._keys.insert(index, page.viewpoint)
        self._list(index)

    def _remove(self, _: Page) -> None:
        index = self._index
        del self._keys[index]
        self._list(max(index - 1, 0))

    def _go(self, page: Page) -> None:
        page.go_to(self._keys[self._index]._replace(up=(0, 0, 1)))

    def _play(self, page: Page) -> None:
        if page.is_playing:
            page.stop_playing()
        else:
            page.play(Route(self._keys), self._duration)

    def _order(self, page: Page) -> None:
        size, strip_rays = self._sizes[self._size.value], page.feed.strip_rays
        self.report(0)
        self.order = Take(Route(self._keys), self._duration, size, page.look, strip_rays), page
        self._changed()

    def _withdraw(self, _: Page) -> None:
        self.order = None

    def _list(self, chosen: int) -> None:
        count = len(self._keys)
        self._chosen.options = [f"{number + 1} of {count}" for number in range(count)] or ["none"]
        set_value(self._chosen, self._chosen.options[chosen])
        self._draw()

    async def _redraw(self, _: object) -> None:
        self._draw()

    def _draw(self) -> None:
        if self._lines is not None:
            self._lines.remove()
            self._lines = None
        if not (self._keys and self._path_shown.value):
            return
        lines = pyramids(self._stage, [self._stage.camera(key, 4, 3) for key in self._keys], self._marker_size)
        if len(self._keys) > 1:
            route = Route(self._keys)
            eyes = np.array([route.at(share).eye for share in np.linspace(0, 1, _LINE_POINTS)])
            lines = np.concatenate([lines, np.stack([eyes[:-1], eyes[1:]], axis=1)])
        self._lines = self._server.scene.add_line_segments(
            "/path", lines, _GREEN, thickness=2, thickness_units="screen"
        )

    def _refresh(self) -> None:
        for control in (self._chosen, *self._for_one):
            control.disabled = not self._keys
        self._preview.disabled = len(self._keys) < 2
        self._write.disabled = len(self._keys) < 2 or self.order is not None
        self._bar.visible = self._cancel.visible = self.order is not None
