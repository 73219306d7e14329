"""The small servers that a rank runs for the controller and for other ranks."""

import hmac
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_SECRET_SECONDS = 10.0  # that a new connection has to give the secret


def listen_on(address: str) -> socket.socket:
    """On a port that the kernel picks, so that two runs never collide."""
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def close_now(connection: socket.socket) -> None:
    """Also wakes a thread that waits on it, which `close` alone does not."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


class ServerAddress(NamedTuple):
    host: str
    port: int
    secret: bytes  # the first bytes that a client must send; until then, the server reads nothing else


class PrivateServer:
    """Calls `serve` for each connection that begins with `secret`. Only the launcher passes that secret on."""

    def __init__(self, address: str, serve: Callable[[socket.socket], None]) -> None:
        self._listener, self._serve = listen_on(address), serve
        self.port: int = self._listener.getsockname()[1]
        self.secret = secrets.token_bytes(32)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        close_now(self._listener)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError, RuntimeError):  # a thread for each, so that a silent stranger holds nobody up
                threading.Thread(target=self._admit, args=(self._listener.accept()[0],), daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        with suppress(OSError), connection:
            connection.settimeout(_SECRET_SECONDS)
            given = b""
            while (missing := len(self.secret) - len(given)) and (part := connection.recv(missing)):
                given += part
            if hmac.compare_digest(given, self.secret):
                connection.settimeout(None)
                self._serve(connection)
