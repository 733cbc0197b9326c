"""The viewer's Python interface, and which thread renders when."""

import atexit
import contextlib
import threading
import time
from pathlib import Path
from typing import Self

from rayloom.errors import RayloomError
from rayloom.files import FilePath
from rayloom.geometry.boxes import Box
from rayloom.progress import log
from rayloom.scene.scene import Scene
from rayloom.signals.image import FittedImage
from rayloom.viewer.server import Server, set_value
from rayloom.viewer.studio import Studio
from rayloom.viewer.tiles import ImageViewer

_LONGEST_HOLD = 1.0  # seconds for which a moving camera may hold up training at a time
_RESTING_SHARE = 0.25  # of training's own time, for the frames of resting cameras
_RELOAD_SECONDS, _POLL_SECONDS = 3.0, 0.2


class Viewer:
    """Serves a page at `url` until it is closed. Give it a scene with `show`, or pass its `watch` to `train`.

    Args:
        port: by default, the first free one from 8080 on; 0 takes any that is free.
        host: the IPv4 address to listen at. Any other than this machine's loopback lets others in, with no password.
        title: heads the controls, and names the videos.
        videos: the folder for videos and edited scenes. Nothing else is written, and no file is replaced.

    Raises:
        RayloomError: if it cannot listen there.
    """

    def __init__(
        self, *, port: int | None = None, host: str = "127.0.0.1", title: str = "Rayloom", videos: FilePath = "."
    ) -> None:
        self._title, self._videos = title.encode(errors="replace").decode(), Path(videos).absolute()
        self._server = Server(host, port, self._title)
        self.url = self._server.url
        self._studio: Studio | None = None
        self._changed, self._closed = threading.Event(), threading.Event()
        self._turn = threading.Lock()  # held by whichever thread renders
        self._credit, self._returned = 0.0, time.perf_counter()
        self._state = self._server.gui.add_text("Training", "preparing", disabled=True, order=0)
        self._server.on_client_connect(self._on_visit)
        self._server.on_client_disconnect(self._on_visit)
        self._thread = threading.Thread(target=self._render_until_closed, name="rayloom-viewer", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # a kernel must not be running while Python frees its tensors
        log.warning("the viewer is at %s", self.url)  # the level that Python shows unless told otherwise

    @property
    def pages(self) -> int:
        """How many are open."""
        return len(self._server.get_clients())

    @property
    def crop(self) -> Box | None:
        """The crop box, as `Scene.render` takes it; None while cropping is off."""
        return self._studio.crop.box if self._studio else None

    def show(self, scene: Scene) -> None:
        """Renders a scene that no longer changes, on the viewer's own thread."""
        self._studio_for(scene, training=False)
        self._state.visible = False
        self._changed.set()

    def watch(self, scene: Scene) -> None:
        """The `watch` of `rayloom.train`. It renders on the caller's thread, so never at the same time as a step."""
        if self._closed.is_set():
            return
        if scene.history.finished:
            self.show(scene)
            return
        studio = self._studio_for(scene, training=True)
        if self.pages:
            set_value(self._state, f"{scene.history.steps} steps, {scene.history.seconds:.0f} s")
            with self._turn:
                self._render_between_bursts(studio)
        self._returned = time.perf_counter()

    def wait(self, *, while_watched: bool = False) -> None:
        """Blocks until `close` or Ctrl-C; with `while_watched`, also until no page has been open for a few seconds."""
        watched = time.monotonic()
        while not self._closed.wait(_POLL_SECONDS):
            if self.pages or (self._studio and self._studio.key_frames.order):
                watched = time.monotonic()
            elif while_watched and time.monotonic() - watched > _RELOAD_SECONDS:
                return

    def close(self) -> None:
        """Frees the port. A video that is not finished is cancelled."""
        if self._closed.is_set():
            return
        atexit.unregister(self.close)
        self._closed.set()
        self._changed.set()
        self._thread.join()
        with self._turn:
            self._server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _on_visit(self, _: object) -> None:
        self._changed.set()

    def _studio_for(self, scene: Scene, *, training: bool) -> Studio:
        if self._closed.is_set():
            raise RayloomError("this viewer is closed; open another")
        if self._studio is None:
            self._studio = Studio(self._server, scene, self._changed, training=training)
        if self._studio.scene is not scene:
            raise RayloomError("this viewer already shows another scene; open one for each")
        self._studio.training = training
        return self._studio

    def _render_between_bursts(self, studio: Studio) -> None:
        """Moving cameras come before training. Resting ones get a share of the time, in whole frames: strips from
        different steps would show as bands."""
        began = time.perf_counter()
        self._credit = min(self._credit + _RESTING_SHARE * (began - self._returned), _LONGEST_HOLD)
        while (now := time.perf_counter()) < began + _LONGEST_HOLD and not self._closed.is_set():
            self._changed.clear()
            if studio.draft():
                continue
            if pause := studio.seconds_to_rest:
                self._changed.wait(pause)
            elif (self._credit > 0 or studio.is_amid_a_frame) and studio.refine():
                self._credit -= time.perf_counter() - now
            else:
                return

    def _render_until_closed(self) -> None:
        while True:
            self._changed.clear()
            if self._closed.is_set():
                return
            pause = None
            if (studio := self._studio) is not None and not studio.training:
                with self._turn:
                    studio.edit(self._videos, self._title)
                    if studio.draft() or studio.film(self._videos, self._title, self._closed):
                        continue
                    if not (pause := studio.seconds_to_rest or None) and studio.refine():
                        continue
            self._changed.wait(pause)


def view(
    scene: Scene,
    *,
    port: int | None = None,
    host: str = "127.0.0.1",
    title: str = "Rayloom",
    videos: FilePath = ".",
    block: bool = True,
) -> Viewer | ImageViewer:
    """Shows a scene in the browser until Ctrl-C. Without `block` it returns at once, and the caller closes the viewer.

    The other arguments are those of `Viewer`. A fitted image gets a page of its own, which pans and zooms.
    """
    viewer: Viewer | ImageViewer
    with contextlib.ExitStack() as closing:
        if isinstance(scene, FittedImage):
            viewer = closing.enter_context(ImageViewer(scene, port=port, host=host, title=title))
        else:
            viewer = closing.enter_context(Viewer(port=port, host=host, title=title, videos=videos))
            viewer.show(scene)
        if block:
            with contextlib.suppress(KeyboardInterrupt):
                viewer.wait()
        else:
            closing.pop_all()
    return viewer
