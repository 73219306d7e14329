"""A replica's store of routes, from which the trainer's ranks fetch them, also while the replica decodes or sleeps.

After the secret, a client asks any number of questions. A question is little-endian int64s: the number of ranges, the
first layer and the end of the layers; then for each range a request's id, a first position and an end. The answer is
a byte that says whether all those routes are kept, and then the expert ids of one range after the other.
"""

import socket
from collections.abc import Iterable

import numpy as np

from rlcore.core.routes import Routes, RouteSpan
from rlcore.core.sockets import PrivateServer, ServerAddress

_ROW_BYTES = 3 * 8


class RouteServer:
    def __init__(self, host: str) -> None:
        self._routes: dict[int, Routes] = {}
        self._server = PrivateServer(host, self._serve)
        self._address = ServerAddress(host, self._server.port, self._server.secret)

    def __len__(self) -> int:
        return len(self._routes)

    def keep(self, key: int, routes: Routes, version: int) -> RouteSpan:
        self._routes[key] = routes
        return RouteSpan(self._address, key, routes.start, routes.start + len(routes.experts), version)

    def release(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._routes.pop(key, None)

    def close(self) -> None:
        self._server.close()
        self._routes.clear()

    def _serve(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with connection.makefile("rb") as stream:
            while len(head := stream.read(_ROW_BYTES)) == _ROW_BYTES:
                count, first_layer, end_layer = np.frombuffer(head, "<i8").tolist()
                if len(body := stream.read(count * _ROW_BYTES)) < count * _ROW_BYTES:
                    return
                ranges = np.frombuffer(body, "<i8").reshape(-1, 3).tolist()
                connection.sendall(self._answer(ranges, slice(first_layer, end_layer)))

    def _answer(self, ranges: list[list[int]], layers: slice) -> bytes:
        parts = []
        for key, start, stop in ranges:
            if not (routes := self._routes.get(key)):
                return b"\0"
            parts.append(routes.experts[start - routes.start : stop - routes.start, layers])
        return b"\1" + np.concatenate(parts).tobytes()  # NumPy copies without the GIL, so decoding goes on
