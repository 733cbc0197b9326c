"""viser's server, kept to this machine and to its own page."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import rich
import viser
from websockets.asyncio.server import serve

from rayloom.viewer.guard import Responder, address_of, guarded, listen

_starting_or_stopping = threading.Lock()


class Server(viser.ViserServer):
    """viser has no say in who may connect, and moves to another port in silence. So while it starts, its one call of
    `serve` is given a socket that is already bound, and a guard."""

    def __init__(self, host: str, port: int | None, title: str) -> None:
        listener = listen(host, port)
        address, port = listener.getsockname()

        def guarded_serve(handler: Any, *_: object, process_request: Responder, **options: Any) -> serve:
            return serve(handler, sock=listener, process_request=guarded(process_request, host), **options)

        with _quietly(), mock.patch("websockets.asyncio.server.serve", guarded_serve):
            super().__init__(address, port, label=title, verbose=False)
        self.url = address_of(listener, "see and edit the scene, and write videos and scenes")
        # A tab may close while its frame is being rendered.
        warnings.filterwarnings("ignore", "Queued a .* on a closed connection", UserWarning)
        self.gui.configure_theme(show_logo=False, show_share_button=False)
        self.scene.configure_default_lights(enabled=False, cast_shadow=False)

    def request_share_url(self, verbose: bool = True) -> None:
        """Does nothing. viser would open a public tunnel for any page that asks, with or without the button."""

    def stop(self) -> None:
        with _quietly():
            super().stop()


def set_value(control: Any, value: object) -> None:
    """mypy takes the value of viser's controls to be read-only."""
    control.value = value


@contextmanager
def _quietly() -> Iterator[None]:
    """viser prints banners on standard output, which belongs to --json."""
    with _starting_or_stopping, mock.patch.object(rich.get_console(), "quiet", True):
        yield
