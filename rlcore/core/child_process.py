"""A Python process that runs one function of rlcore, exchanges messages with its parent, and never outlives it.

Rewards, the comparison of formulas and a sweep's trials each run in one. It is hand-written because no library does
the job. pebble has deadlines, but kills only the worker and not what the worker has started; and it starts workers
through multiprocessing, which either forks a process that has threads or imports the user's `__main__` again. loky
avoids that import, but has no deadline for a call, and one crash fails every call in its pool.
"""

import fcntl
import math
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

_LONGEST_POLL_SECONDS = 2**31 // 1000
_PROGRAM = """
import socket, sys
sys.path.append({root!r})
from rlcore.core.child_process import Channel
from {module} import {function}
{function}(Channel(socket.socket(fileno={descriptor})))
"""


class Channel:
    """One end of a socket, over which a parent and its child take turns to send pickled objects.

    Unlike multiprocessing's `Connection`, it needs one write and one read for a message, and so wakes the reader once.
    """

    def __init__(self, end: socket.socket) -> None:
        end.set_inheritable(False)
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self._socket, self._reader, self._poller = end, end.makefile("rb", 2**17), select.poll()
        self._poller.register(end, select.POLLIN)

    def send(self, message: object) -> None:
        """If the other process has ended, the next `receive` says so."""
        with suppress(ConnectionError):
            self._socket.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self, seconds: float = math.inf) -> Any:
        """Raises TimeoutError if no message comes in time, and EOFError if the other process has ended."""
        if seconds < _LONGEST_POLL_SECONDS and not self._poller.poll(max(seconds, 0) * 1000):
            raise TimeoutError
        try:
            return pickle.load(self._reader)
        except (ConnectionError, pickle.UnpicklingError):  # it has ended without reading ours, or in mid-message
            raise EOFError from None


class ChildProcess(Channel):
    """Runs `main(channel)`, a module-level function, in a new interpreter that leads its own process group.

    So a Ctrl-C in the terminal does not reach it, and `kill` also ends whatever it has started. One thread uses it at a
    time, but any thread may call `kill`.
    """

    def __init__(self, main: Callable[[Channel], object], variables: Mapping[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        weakref.finalize(self, ours.close)  # not in `kill`: another thread may be reading it then
        read_end, write_end = os.pipe()
        self._lifeline, self._lock = os.fdopen(write_end, "wb"), threading.Lock()
        with theirs, os.fdopen(read_end, "rb") as their_lifeline:
            root, descriptor = str(Path(__file__).parents[2]), theirs.fileno()
            program = _PROGRAM.format(root=root, module=main.__module__, function=main.__name__, descriptor=descriptor)
            self._process = subprocess.Popen(
                # With -P, a user's math.py in the working folder does not hide the real module.
                [sys.executable, "-P", "-u", "-c", program],
                stdin=subprocess.DEVNULL,
                env=os.environ | dict(variables or {}),
                pass_fds=[descriptor, read_end],
                start_new_session=True,
            )
            _kill_group_when_closed(their_lifeline, self._process.pid)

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
            if not self._lifeline.closed:  # only once: later, its id may be another group's
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
                self._lifeline.close()


def _kill_group_when_closed(read_end: BinaryIO, group: int) -> None:
    """Has the kernel send SIGKILL to the group when the pipe's other end closes, as it does when this process dies.

    A watching thread in the child could not do that while a reward holds the GIL, in a regular expression for instance.
    """
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
