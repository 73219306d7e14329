"""A Python process that runs one function of rlcore, exchanges messages with its parent, and never outlives it.

Rewards, the comparison of formulas and a sweep's trials each run in one. It is hand-written because no library does
the job. pebble has deadlines, but kills only the worker and not what the worker has started; and it starts workers
through multiprocessing, which either forks a process that has threads or imports the user's `__main__` again. loky
avoids that import, but has no deadline for a call, and one crash fails every call in its pool.
"""

import fcntl
import math
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

_PROGRAM = """
import os, sys
from multiprocessing.connection import Connection
sys.path.append({root!r})
from {module} import {function}
os.set_inheritable({descriptor}, False)
{function}(Connection({descriptor}))
"""


class ChildProcess:
    """Runs `main(connection)`, a module-level function, in a new interpreter that leads its own process group.

    So a Ctrl-C in the terminal does not reach it, and `kill` also ends whatever it has started. One thread uses it at a
    time, but any thread may call `kill`.
    """

    def __init__(self, main: Callable[[Connection], object], variables: Mapping[str, str] | None = None) -> None:
        self._connection, theirs = Pipe()
        their_lifeline, self._lifeline = Pipe(duplex=False)
        with theirs, their_lifeline:
            root, descriptor = str(Path(__file__).parents[2]), theirs.fileno()
            program = _PROGRAM.format(root=root, module=main.__module__, function=main.__name__, descriptor=descriptor)
            self._process = subprocess.Popen(
                # With -P, a user's math.py in the working folder does not hide the real module.
                [sys.executable, "-P", "-u", "-c", program],
                stdin=subprocess.DEVNULL,
                env=os.environ | dict(variables or {}),
                pass_fds=[descriptor, their_lifeline.fileno()],
                start_new_session=True,
            )
            _kill_group_when_closed(their_lifeline, self._process.pid)
        self._poller, self._lock, self._is_killed = select.poll(), threading.Lock(), False
        self._poller.register(self._connection, select.POLLIN)

    def send(self, message: object) -> None:
        """If the process has ended, the next `receive` says so."""
        with suppress(ConnectionError):
            self._connection.send(message)

    def receive(self, seconds: float = math.inf) -> Any:
        """Raises TimeoutError if no message comes in time, and EOFError if the process has ended."""
        if not self._poller.poll(None if seconds * 1000 >= 2**31 else max(seconds, 0) * 1000):
            raise TimeoutError
        try:
            return self._connection.recv()
        except OSError:  # it has ended in the middle of a message, or without reading ours
            raise EOFError from None

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def wait(self, seconds: float | None = None) -> int:
        """Gives the process that long to exit, and then kills its group. Returns its status: -9 for a SIGKILL."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self.kill()
        return self._process.returncode

    def kill(self) -> None:
        with self._lock:
            if not self._is_killed:  # later, its id may be another group's
                self._is_killed = True
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
                self._lifeline.close()


def _kill_group_when_closed(read_end: Connection, group: int) -> None:
    """Has the kernel send SIGKILL to the group when the pipe's other end closes, as it does when this process dies.

    A watching thread in the child could not do that while a reward holds the GIL, in a regular expression for instance.
    """
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
