"""A torchrun rank's side of its watchdog. `watchdog_process` says how a frozen rank is found."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from rlcore.cluster import watchdog_process
from rlcore.core.torchrun import started_by_torchrun

_running: list["Watchdog"] = []


class Hub(NamedTuple):
    """Where rank 0's watchdog waits for the others."""

    address: str
    port: int
    secret: str
    name: str


class Watchdog:
    def __init__(self, rank: int, tick_seconds: float = 1.0) -> None:
        self._name, self._closed = f"rank {rank}, {this_process()}", threading.Event()
        script = [watchdog_process.__file__, str(os.getpid()), self._name, str(tick_seconds)]
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-P", *script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK")},
            start_new_session=True,  # a signal to the rank's process group must not reach it
        )
        self._pulse = threading.Thread(target=self._send_pulses, args=(tick_seconds,), daemon=True)
        self._pulse.start()

    def listen(self, address: str) -> Hub | None:
        reply = self._call("listen", address)
        return Hub(address, reply[0], reply[1], self._name) if reply else None

    def connect(self, hub: Hub) -> None:
        self._call("connect", hub.address, hub.port, hub.secret, self._name, hub.name)

    def close(self) -> None:
        self._closed.set()
        with self._process:
            self._process.kill()
            self._pulse.join()

    def _send_pulses(self, seconds: float) -> None:
        while not self._closed.wait(seconds):
            self._send("")

    def _call(self, *order: object) -> Any:
        """Returns None if the watchdog is gone, as it is after a scheduler's SIGTERM to every process."""
        assert self._process.stdout
        self._send(json.dumps(order))
        return json.loads(self._process.stdout.readline() or "null")

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())


@contextmanager
def watched_rank() -> Iterator[Watchdog | None]:
    """Nested uses share one watchdog. A process that torchrun has not started gets none: Ctrl-Z may stop it."""
    if _running or not started_by_torchrun():
        yield _running[0] if _running else None
        return
    with closing(Watchdog(int(os.environ["RANK"]))) as watchdog:
        _running.append(watchdog)
        try:
            yield watchdog
        finally:
            _running.clear()


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"
