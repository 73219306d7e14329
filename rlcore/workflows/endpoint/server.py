"""A process's HTTP server. It has a thread and an event loop of its own, so a workflow that blocks holds up no call."""

import asyncio
import errno
import hashlib
import logging
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import uvicorn

from rlcore.config.schema.tasks import EndpointConfig
from rlcore.core.errors import RunError
from rlcore.workflows.endpoint.app import new_app
from rlcore.workflows.endpoint.exchanges import Exchanges
from rlcore.workflows.state import EpisodeState

_THREAD = "endpoint"
_PORTS = 256  # that are tried from workflow.endpoint.port on, as a machine may have several servers
_BACKLOG = 8192  # a step's agents all connect at once
_OPEN_FILES = 2**16
_IDLE_SECONDS = 3600  # if the server closed a connection first, a client could send a request into it


class Server:
    def __init__(self, host: str, port: int | None) -> None:
        _allow_open_files()
        listener = _listen(host, port)
        self.port: int = listener.getsockname()[1]
        self._episodes: dict[bytes, Exchanges] = {}  # by the key's hash, so a look-up's time tells nothing of a key
        config = uvicorn.Config(
            new_app(lambda key: self._episodes.get(_hashed(key))),
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        for name in ("uvicorn.error", "uvicorn.access"):
            logging.getLogger(name).addFilter(_is_of_another_server)
        self._uvicorn, self._loop = uvicorn.Server(config), asyncio.new_event_loop()
        # For large requests. More threads would add only to the memory, as most of their work holds the GIL.
        self._loop.set_default_executor(ThreadPoolExecutor(2, "large requests"))
        self._thread = threading.Thread(target=self._serve, args=(listener,), name=_THREAD, daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return not self._episodes

    def admit(self, key: str, state: EpisodeState, config: EndpointConfig) -> None:
        """The key is valid until the episode ends."""
        exchanges = self._episodes[_hashed(key)] = Exchanges(state, config)

        def expire() -> None:
            self._loop.call_soon_threadsafe(exchanges.close)
            del self._episodes[_hashed(key)]

        state.at_end(expire)

    def close(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join(5)

    def _serve(self, listener: socket.socket) -> None:
        with listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._uvicorn.serve([listener]))


def _listen(host: str, first_port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(first_port, min(first_port + _PORTS, 2**16)) if first_port else [0]:
        try:
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise RunError(
                    f"{socket.gethostname()} cannot listen on workflow.endpoint.host={host}: {error}"
                ) from None
        else:
            # Its connections inherit this. Without it, a response's body waits 40 ms for its headers' receipt.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return listener
    raise RunError(f"{socket.gethostname()} has no free port at or above workflow.endpoint.port={first_port}")


def _allow_open_files() -> None:
    """An episode takes a socket at each end of each connection, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _is_of_another_server(record: logging.LogRecord) -> bool:
    """A bad request is for its client to hear of, and must not fill the run's log. A user's own uvicorn still logs."""
    return record.threadName != _THREAD


def _hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
