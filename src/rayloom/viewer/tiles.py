"""The viewer of a fitted image: a page that pans and zooms, and asks for tiles that are decoded on demand."""

import functools
import html
import io
import logging
import re
import string
import threading
from http import HTTPStatus
from importlib import resources
from typing import Self

from PIL import Image
from websockets.datastructures import Headers
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from rayloom.compute import threads
from rayloom.exports.pictures import picture_of
from rayloom.progress import log
from rayloom.signals.image import FittedImage
from rayloom.viewer.guard import address_of, guarded, listen

TILE, FINEST_LEVEL = 256, -3  # a pixel of level L covers 2^L of the image's a side

_TILE_PATH = re.compile(r"/tile/(-?[0-9]{1,2})/([0-9]{1,9})/([0-9]{1,9})")
_TILE_SAMPLES, _TILES_KEPT, _POLL_SECONDS = 2**20, 1024, 0.2
_QUIET = logging.Logger("tiles", logging.CRITICAL)  # browsers open spare connections, and drop them unused


class ImageViewer:
    """Serves a page at `url` until it is closed. The arguments are those of `Viewer`."""

    def __init__(
        self, image: FittedImage, *, port: int | None = None, host: str = "127.0.0.1", title: str = "Rayloom"
    ) -> None:
        self._image, self._coarsest = image, max(((max(image.size) - 1) // TILE).bit_length(), 0)
        self._page = string.Template((resources.files(__package__) / "tiles.html").read_text("utf-8")).substitute(
            title=html.escape(title),
            width=image.size[0],
            height=image.size[1],
            tile=TILE,
            finest=FINEST_LEVEL,
            coarsest=self._coarsest,
        )
        self._turn, self._closed = threading.Lock(), threading.Event()
        self._tile = functools.lru_cache(_TILES_KEPT)(self._decode)
        listener = listen(host, port)
        self.url = address_of(listener, "see the image")
        self._server = serve(lambda _: None, sock=listener, process_request=guarded(self._respond, host), logger=_QUIET)
        self._thread = threading.Thread(target=self._server.serve_forever, name="rayloom-viewer", daemon=True)
        self._thread.start()
        log.warning("the viewer is at %s", self.url)

    def wait(self) -> None:
        """Blocks until `close` or Ctrl-C."""
        while not self._closed.wait(_POLL_SECONDS):
            pass

    def close(self) -> None:
        """Frees the port."""
        with self._turn:
            self._closed.set()
        self._server.shutdown()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _respond(self, connection: ServerConnection, request: Request) -> Response:
        if request.path == "/":
            return _response(self._page.encode(errors="replace"), "text/html; charset=utf-8")
        if (match := _TILE_PATH.fullmatch(request.path)) and (tile := self._tile(*map(int, match.groups()))):
            return _response(tile, "image/png")
        return connection.respond(HTTPStatus.NOT_FOUND, "There is no such tile.\n")

    def _decode(self, level: int, column: int, row: int) -> bytes | None:
        (width, height), scale = self._image.size, 2.0**level
        left, top = column * TILE * scale, row * TILE * scale
        if not (FINEST_LEVEL <= level <= self._coarsest and left < width and top < height):
            return None
        right, bottom = min(left + TILE * scale, width), min(top + TILE * scale, height)
        size = max(round((right - left) / scale), 1), max(round((bottom - top) / scale), 1)
        with self._turn, threads.exclusive():
            if self._closed.is_set():
                return None
            picture = picture_of(self._image, (left, top, right, bottom), size, None, samples=_TILE_SAMPLES)
        Image.fromarray(picture).save(encoded := io.BytesIO(), "PNG", compress_level=0)
        return encoded.getvalue()


def _response(body: bytes, kind: str) -> Response:
    """No other site's page may embed it, and the next image at this port must not show it."""
    headers = {"Content-Type": kind, "Content-Length": str(len(body)), "Connection": "close"}
    headers |= {"Cross-Origin-Resource-Policy": "same-origin", "Cache-Control": "no-store"}
    return Response(HTTPStatus.OK, "OK", Headers(headers), body)
