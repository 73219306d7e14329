"""The watchdog of one torchrun rank: a small process that names a frozen rank, and ends the job's attempt.

A thread could not do this. It freezes with its process, and it is just as silent while a busy rank holds the GIL.

- The rank is frozen if it neither writes to the watchdog's standard input nor uses any CPU time. A thread that waits
  for the GIL wakes every 5 ms, so even a rank that sleeps with the GIL uses some.
- A frozen machine takes its watchdogs with it. So rank 0's watchdog exchanges heartbeats with every other one.

Either way the watchdog kills its own rank, and torchrun ends or restarts the rest. Ticks are counted, not the clock,
so a job that is suspended as a whole goes on afterwards.

This file is run as a script, and imports only the standard library.
"""

import hmac
import json
import os
import secrets
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

FROZEN_TICKS = 60
SILENT_TICKS = 90  # longer, so that a rank's own watchdog speaks first
_CONNECT_SECONDS = 30
_MOST_NAMED = 8


class Status(NamedTuple):
    state: str
    parent: int
    cpu_time: int

    @classmethod
    def of(cls, process: int) -> "Status":
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
        return cls(fields[0].decode(), int(fields[1]), int(fields[11]) + int(fields[12]))


@dataclass
class Link:
    connection: socket.socket
    peer: str | None  # None until it has given the secret
    silent_ticks: int = 0


class Heartbeats:
    """A peer that closes its link has ended, which is for its launcher to report."""

    def __init__(self) -> None:
        self._links: list[Link] = []
        self._listener: socket.socket | None = None
        self._secret = secrets.token_hex(16).encode()

    def listen(self, address: str) -> tuple[int, str]:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        listener.setblocking(False)
        self._listener = listener
        return listener.getsockname()[1], self._secret.decode()

    def connect(self, address: str, port: int, secret: str, own_name: str, peer: str) -> None:
        with suppress(OSError):
            connection = socket.create_connection((address, port), _CONNECT_SECONDS)
            connection.sendall(f"{secret}{own_name}\n".encode())
            self._add(connection, peer)

    def exchange(self) -> list[str]:
        """Call it once a tick. When a peer has been silent for too long, returns it and those that soon will be."""
        with suppress(OSError):
            while self._listener:
                self._add(self._listener.accept()[0], None)
        for link in list(self._links):
            if not self._beat(link):
                link.connection.close()
                self._links.remove(link)
        if all(link.silent_ticks < SILENT_TICKS for link in self._links):
            return []
        return [link.peer for link in self._links if link.peer and link.silent_ticks > SILENT_TICKS // 2]

    def _add(self, connection: socket.socket, peer: str | None) -> None:
        connection.setblocking(False)
        self._links.append(Link(connection, peer))

    def _beat(self, link: Link) -> bool:
        """Returns whether to keep the link."""
        link.silent_ticks += 1
        try:
            if link.peer:
                link.connection.send(b"\n")
            received = link.connection.recv(4096)
        except BlockingIOError:
            return link.peer is not None or link.silent_ticks < SILENT_TICKS // 2
        except OSError:
            return False
        link.silent_ticks = 0
        if not link.peer and hmac.compare_digest(received[: len(self._secret)], self._secret):
            link.peer = received[len(self._secret) :].strip().decode(errors="replace")
        return bool(received and link.peer)


class Watchdog:
    def __init__(self, process: int, name: str) -> None:
        self._process, self._name, self._heartbeats, self._pulses = process, name, Heartbeats(), 0

    def read_orders(self) -> None:
        """An empty line is a pulse. Any other is a call of `Heartbeats` as JSON, and gets a line in reply."""
        for line in sys.stdin:
            self._pulses += 1
            if line.strip():
                method, *arguments = json.loads(line)
                try:
                    result = getattr(self._heartbeats, method)(*arguments)
                except OSError:
                    result = None
                print(json.dumps(result), flush=True)

    def wait_for_a_fault(self, tick_seconds: float) -> str | None:
        """Returns None when the rank has ended."""
        last_signs, still_ticks = None, 0
        while os.getppid() == self._process:
            status = Status.of(self._process)
            signs = self._pulses, status.cpu_time
            if signs != last_signs or status.state == "t":  # a debugger holds it
                last_signs, still_ticks = signs, 0
            elif status.state == "T" and Status.of(status.parent).state == "T":  # suspended together with torchrun
                time.sleep(tick_seconds)
                continue
            elif (still_ticks := still_ticks + 1) >= FROZEN_TICKS:
                cause = " (a signal has stopped it)" * (status.state == "T")
                return f"{self._name}, is frozen: it has not run for {FROZEN_TICKS * tick_seconds:g} seconds{cause}"
            if silent := self._heartbeats.exchange():
                more = f"; and {len(silent) - _MOST_NAMED} more" * (len(silent) > _MOST_NAMED)
                return (
                    f"no sign of life for {SILENT_TICKS * tick_seconds:g} seconds from "
                    f"{'; '.join(silent[:_MOST_NAMED])}{more}. That machine is frozen or out of reach"
                )
            time.sleep(tick_seconds)
        return None


def main(process: int, name: str, tick_seconds: float) -> None:
    watchdog = Watchdog(process, name)
    threading.Thread(target=watchdog.read_orders, daemon=True).start()
    with suppress(FileNotFoundError, ProcessLookupError):  # the rank has just ended
        if fault := watchdog.wait_for_a_fault(tick_seconds):
            with suppress(OSError):
                os.write(2, f"error: {fault}\n".encode())
            os.kill(process, signal.SIGKILL)
    os._exit(0)  # Python's own exit would abort on the thread that holds standard input


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
