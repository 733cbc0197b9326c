"""Where the viewers listen, and whom they answer."""

import errno
import ipaddress
import os
import socket
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from websockets.http11 import Request, Response

from rayloom.errors import RayloomError
from rayloom.progress import log

USUAL_PORTS = range(8080, 8180)

_LOCAL_SOURCES = "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:"

Responder = Callable[[Any, Request], Response | None]


def address_of(listener: socket.socket, powers: str) -> str:
    """Its URL. If others can reach it, a note says what they can do."""
    address, port = listener.getsockname()
    if not ipaddress.ip_address(address).is_loopback:
        log.warning("whoever can reach %s at port %d can %s", address, port, powers)
    return f"http://{'127.0.0.1' if address == '0.0.0.0' else address}:{port}"


def listen(host: str, port: int | None) -> socket.socket:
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


def guarded(respond: Responder, host: str) -> Responder:
    def respond_to_own_page(connection: Any, request: Request) -> Response | None:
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
