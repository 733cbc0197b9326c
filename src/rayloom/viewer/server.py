"""viser's server, kept to this machine and to its own page."""

import errno
import ipaddress
import os
import socket
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from unittest import mock

import rich
import viser
from websockets.asyncio.server import ServerConnection, serve
from websockets.http11 import Request, Response

from rayloom.errors import RayloomError
from rayloom.progress import log

USUAL_PORTS = range(8080, 8180)

_LOCAL_SOURCES = "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:"
_starting_or_stopping = threading.Lock()

Responder = Callable[[ServerConnection, Request], Response | None]


class Server(viser.ViserServer):
    """viser has no say in who may connect, and moves to another port in silence. So while it starts, its one call of
    `serve` is given a socket that is already bound, and a guard."""

    def __init__(self, host: str, port: int | None, title: str) -> None:
        listener = _listen(host, port)
        address, port = listener.getsockname()

        def guarded_serve(handler: Any, *_: object, process_request: Responder, **options: Any) -> serve:
            return serve(handler, sock=listener, process_request=_guarded(process_request, host), **options)

        with _quietly(), mock.patch("websockets.asyncio.server.serve", guarded_serve):
            super().__init__(address, port, label=title, verbose=False)
        self.url = f"http://{'127.0.0.1' if address == '0.0.0.0' else address}:{port}"
        if not ipaddress.ip_address(address).is_loopback:
            log.warning("whoever can reach %s at port %d can see the scene and write videos", host, port)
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


def _listen(host: str, port: int | None) -> socket.socket:
    if port is not None and not 0 <= port < 2**16:
        raise RayloomError(f"there is no port {port}; choose one from 1 to 65535, or 0 for any that is free")
    for candidate in USUAL_PORTS if port is None else [port]:
        try:
            return socket.create_server((host, candidate))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
                raise RayloomError(
                    f"cannot listen at {host}:{candidate} ({cause}); choose another --port, or an IPv4 address of this "
                    "machine as --host"
                ) from error
    taken = f"ports {USUAL_PORTS[0]} to {USUAL_PORTS[-1]} are" if port is None else f"port {port} is"
    raise RayloomError(f"{taken} in use; choose another with --port")


def _guarded(respond: Responder, host: str) -> Responder:
    def respond_to_own_page(connection: ServerConnection, request: Request) -> Response | None:
        if not _is_own_page(request, host):
            return connection.respond(HTTPStatus.FORBIDDEN, "Open the address that Rayloom printed.\n")
        if "?" in request.path:  # with viser's options, a link could make the page run another server's scripts
            redirect = connection.respond(HTTPStatus.SEE_OTHER, "")
            redirect.headers["Location"] = "/"
            return redirect
        if (response := respond(connection, request)) is not None:
            response.headers["Content-Security-Policy"] = f"{_LOCAL_SOURCES} ws://{request.headers['Host']}"
        return response

    return respond_to_own_page


def _is_own_page(request: Request, host: str) -> bool:
    """A browser lets any site open a websocket to this machine, but names that site as the origin. A site can also
    point its own name at this machine, so the only names allowed are those that no stranger controls."""
    hosts, origins = request.headers.get_all("Host"), request.headers.get_all("Origin")
    if len(hosts) != 1 or origins not in ([], [f"http://{hosts[0]}"]):
        return False
    name = hosts[0].partition(":")[0].lower()
    try:
        ipaddress.IPv4Address(name)
    except ValueError:
        return name in ("localhost", host.lower())
    return True
