"""One scene and the pages that look at it: decides what is rendered next. One thread at a time may call it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import viser

from rayloom.compute import threads
from rayloom.errors import RayloomError
from rayloom.geometry.stage import Stage
from rayloom.progress import log
from rayloom.scene.scene import Scene
from rayloom.viewer.crop import CropBox
from rayloom.viewer.editor import Editor
from rayloom.viewer.keyframes import KeyFrames
from rayloom.viewer.markers import Markers
from rayloom.viewer.page import Page
from rayloom.viewer.playback import Playback
from rayloom.viewer.shots import Look, Photographer, Shot
from rayloom.viewer.video import write_video
from rayloom.volume.volume_scene import VolumeScene

_LARGEST_DOWNLOAD = 200e6  # bytes; it passes through memory, here and in the browser
_FASTEST_RATE = 60


class _CancelledError(Exception):
    """The video is no longer wanted."""


class Studio:
    """`changed` is set whenever there may be something new to render."""

    def __init__(self, server: viser.ViserServer, scene: Scene, changed: threading.Event, *, training: bool) -> None:
        self.scene, self.training = scene, training
        self._server, self._changed = server, changed
        self._pages: dict[int, Page] = {}
        self._stage = stage = Stage(scene.space, scene.history.viewpoints)
        self._markers = Markers(stage)
        self.crop = CropBox(server, stage, changed.set)
        self.key_frames = KeyFrames(server, stage, self._markers.size, self._pages, changed.set)
        self.editor: Editor | None = None
        self._playback = Playback(server, scene, changed.set)
        self._asked: dict[int, Shot | None] = {}
        self._last_fault, self._draft_due = "", 0.0
        start, camera = stage.viewpoint(stage.best_camera()), server.initial_camera
        camera.position, camera.look_at, camera.fov = start.eye, start.pivot, start.fov

    @property
    def seconds_to_rest(self) -> float:
        """Until the last of the moving pages will count as resting."""
        return max((page.feed.seconds_to_rest for page in self._pages.values()), default=0)

    @property
    def is_amid_a_frame(self) -> bool:
        return any(page.feed.is_amid_a_frame for page in self._pages.values())

    def _look(self) -> Look:
        edited = self.editor.scene if self.editor else None
        return Look(crop=self.crop.box, time=self._playback.time, edited=edited, blend=self._playback.blend)

    def edit(self, folder: Path, title: str) -> None:
        """Carries out what the editor's controls have asked for. They appear once training has ended."""
        if self.editor is None and isinstance(self.scene, VolumeScene):
            self.editor = Editor(self._server, self.scene, self._stage, self.crop, self._changed.set)
        if self.editor is not None:
            try:
                with threads.exclusive():
                    self.editor.update(self._look().time, folder, title)
            except Exception as error:
                for page in self._pages.values():
                    self._report(page, "The edit failed", error)

    def draft(self) -> bool:
        """Sends a quick frame to each page whose view has changed, and says whether there was one."""
        self._follow_clients()
        self._playback.advance(paused=not self._pages or self.key_frames.order is not None)
        moved = []
        for number, page in self._pages.items():
            with self._contained(page):
                if (shot := page.shot()) != self._asked.get(number) and shot is not None:
                    self._asked[number] = shot
                    moved.append((page, shot))
        if moved:
            time.sleep(max(self._draft_due - time.perf_counter(), 0))  # a GPU would outrun the screen
            self._draft_due = time.perf_counter() + 1 / _FASTEST_RATE
        for page, shot in moved:
            with self._contained(page):
                page.feed.draft(shot, share=1 / len(moved))
        return bool(moved)

    def refine(self) -> bool:
        """Renders a strip for each page that could be sharper, unless one is moving. Says whether there was any."""
        if self.seconds_to_rest:
            return False
        worked = False
        for page in self._pages.values():
            with self._contained(page):
                worked |= page.feed.refine(self.scene.history.steps, training=self.training)
        return worked

    def film(self, folder: Path, title: str, stopping: threading.Event) -> bool:
        """Writes the video that was ordered, if there is one. The pages are served between its strips."""
        if (order := self.key_frames.order) is None:
            return False
        take, page = order

        def between(done: float) -> None:
            self.key_frames.report(done)
            while not stopping.is_set() and self.key_frames.order is order:
                if not (self.draft() or self.refine()):
                    return
            raise _CancelledError

        try:
            path = write_video(take, Photographer(self.scene, self._stage), folder, title, between)
            log.info("wrote %s", path)
            page.tell("Wrote the video", str(path))
            if page.client.client_id in self._pages and path.stat().st_size <= _LARGEST_DOWNLOAD:
                page.client.send_file_download(path.name, path.read_bytes())
        except _CancelledError:
            log.info("the video was cancelled")
        except Exception as error:
            self._report(page, "The video failed", error)
        finally:
            self.key_frames.finish(order)
        return True

    def _follow_clients(self) -> None:
        clients = self._server.get_clients()
        for number in self._asked.keys() - clients.keys():
            del self._asked[number]
            self._pages.pop(number, None)
        for number in clients.keys() - self._asked.keys():
            self._asked[number], photographer = None, Photographer(self.scene, self._stage)
            try:
                page = Page(clients[number], self._stage, self._markers, self._look, photographer, self._changed.set)
            except Exception as error:
                log.warning("a page could not be set up (%s); reload it", error)
            else:
                self._pages[number] = page

    @contextmanager
    def _contained(self, page: Page) -> Iterator[None]:
        """A failure costs one page one frame. It must stop neither the other pages nor training."""
        try:
            yield
        except Exception as error:
            page.feed.abandon()
            page.stop_playing()
            if repr(error) != self._last_fault:  # it may well come again with every frame
                self._last_fault = repr(error)
                self._report(page, "A frame failed", error)

    @staticmethod
    def _report(page: Page, what: str, error: Exception) -> None:
        cause = str(error) if isinstance(error, RayloomError) else f"{type(error).__name__}: {error}"
        log.warning("%s: %s", what.lower(), cause)
        log.debug("its traceback", exc_info=error)
        page.tell(what, cause)
