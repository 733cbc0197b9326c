"""One browser tab: its camera, its own controls, and its frames."""

import time
from collections import deque
from collections.abc import Callable

import numpy as np
import viser
from viser.transforms import SO3

from rayloom.exports.frames import Picture
from rayloom.geometry.stage import Stage, Viewpoint, triple
from rayloom.viewer.feed import Feed
from rayloom.viewer.markers import Markers
from rayloom.viewer.route import Route
from rayloom.viewer.server import set_value
from rayloom.viewer.shots import VOXELS, Look, Photographer, Shot

_CHANNELS = {"Colour": "rgb", "Depth": "depth", "Normals": "normal", "Voxels": VOXELS}
_DRAFT_QUALITY, _FINAL_QUALITY = 80, 93
_READOUT_SECONDS, _PAUSE_SECONDS = 0.25, 1.0
_FARTHEST_NEAR_PLANE = 0.5  # viser hangs the picture one unit ahead
_BLUE = (30, 130, 255)


class Page:
    """`changed` is called, on the server's thread, whenever `shot` may have a new answer."""

    def __init__(
        self,
        client: viser.ClientHandle,
        stage: Stage,
        markers: Markers,
        shared_look: Callable[[], Look],
        photographer: Photographer,
        changed: Callable[[], None],
    ) -> None:
        self.client, self.feed = client, Feed(photographer, self._send)
        self._stage, self._markers, self._shared_look, self._changed = stage, markers, shared_look, changed
        self._playing: tuple[Route, float, float] | None = None  # with when it began, and its length
        self._draft_times: deque[float] = deque(maxlen=20)
        self._readout_due = 0.0
        self._lines: viser.LineSegmentsHandle | None = None
        gui, start = client.gui, stage.best_camera()
        with gui.add_folder("View", order=1):
            self._channel = gui.add_dropdown("Show", list(_CHANNELS))
            self._background = gui.add_rgb("Background", (255, 255, 255), visible=not stage.space.sky)
            self._cameras = gui.add_checkbox("Cameras", False, hint="Click one to go there")
            self._number = gui.add_slider("Go to camera", 0, max(len(stage.cameras) - 1, 1), 1, start, marks=())
            self._rate = gui.add_text("Frame rate", "", disabled=True, hint="During the last move")
            self._resolution = gui.add_text("Resolution", "", disabled=True)
        self.go_to(stage.viewpoint(start))
        for control in (self._channel, self._background, client.camera):
            control.on_update(self._on_change)
        self._cameras.on_update(self._show_cameras)
        self._number.on_update(self._go_to_number)

    @property
    def viewpoint(self) -> Viewpoint:
        """While the browser eases a move, `look_at` is already at its end, so the direction is the rotation's."""
        camera = self.client.camera
        eye, (_, down, forward) = camera.position, SO3(camera.wxyz).as_matrix().T
        pivot = eye + forward * np.linalg.norm(camera.look_at - eye)
        return Viewpoint(triple(eye), triple(pivot), camera.fov, triple(-down))

    @property
    def look(self) -> Look:
        background = triple(np.clip(self._background.value, 0, 255) / 255)
        return self._shared_look()._replace(channel=_CHANNELS[self._channel.value], background=background)

    @property
    def is_playing(self) -> bool:
        return self._playing is not None

    def shot(self) -> Shot | None:
        """What it should show now; None if its window has no area, or its camera is nowhere."""
        camera, viewpoint = self.client.camera, self._advance() or self.viewpoint
        if min(camera.image_width, camera.image_height) < 1 or not np.isfinite(np.hstack(viewpoint)).all():
            return None
        return Shot(viewpoint, camera.image_width, camera.image_height, self.look)

    def go_to(self, viewpoint: Viewpoint) -> None:
        camera = self.client.camera
        with self.client.atomic():
            camera.position, camera.look_at = viewpoint.eye, viewpoint.pivot
            camera.up_direction, camera.fov = viewpoint.up, viewpoint.fov
            camera.near = min(1.2 * self._markers.size, _FARTHEST_NEAR_PLANE)  # hides the marker that it stands in
        self._changed()

    def play(self, route: Route, seconds: float) -> None:
        self._playing = route, time.perf_counter(), seconds
        self._changed()

    def stop_playing(self) -> None:
        self._playing = None

    def tell(self, title: str, text: str) -> None:
        """Both are shown as they are, with no markup."""
        self.client.add_notification(title, text, auto_close_seconds=10)

    def _advance(self) -> Viewpoint | None:
        """The browser's camera follows a preview, but reports back too late to render from."""
        if (playing := self._playing) is None:
            return None
        route, began, seconds = playing
        if (share := (time.perf_counter() - began) / seconds) >= 1:
            self.stop_playing()
        self.go_to(viewpoint := route.at(min(share, 1)))
        return viewpoint

    def _send(self, picture: Picture, draft: bool) -> None:
        quality = _DRAFT_QUALITY if draft else _FINAL_QUALITY
        self.client.scene.set_background_image(picture, "jpeg", jpeg_quality=quality)
        now, times = time.perf_counter(), self._draft_times
        if draft:
            if times and now - times[-1] > _PAUSE_SECONDS:
                times.clear()
            times.append(now)
        if not draft or now >= self._readout_due:
            self._readout_due = now + _READOUT_SECONDS
            set_value(self._resolution, f"{picture.shape[1]} × {picture.shape[0]}")
            if len(times) > 2:
                set_value(self._rate, f"{1 / np.median(np.diff(times)):.0f} a second")
        self.client.flush()

    async def _on_change(self, _: object) -> None:
        self._changed()

    async def _go_to_number(self, _: object) -> None:
        self.go_to(self._stage.viewpoint(min(max(self._number.value, 0), len(self._stage.cameras) - 1)))

    async def _show_cameras(self, _: object) -> None:
        if self._lines is None:
            scene = self.client.scene
            self._lines = scene.add_line_segments(
                "/cameras", self._markers.lines, _BLUE, thickness=1.5, thickness_units="screen"
            )
            scene.on_click()(self._go_to_clicked)
        self._lines.visible = self._cameras.value

    def _go_to_clicked(self, click: viser.SceneClickEvent) -> None:
        if self._cameras.value and (index := self._markers.hit_by(click.ray_origin, click.ray_direction)) is not None:
            set_value(self._number, index)
            self.go_to(self._stage.viewpoint(index))
