"""Who holds a folder, as its lock file says.

A lock alone cannot tell a live run from a dead one on another machine: Lustre and NFS are often mounted with locks that
only their own machine sees. So the holder also keeps touching the file, and empties it when it leaves.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

HEARTBEAT_SECONDS = 10.0
SILENCE_SECONDS = 60.0  # after which a holder counts as dead; the rest is for clocks that differ


@dataclass(frozen=True)
class Holder:
    pid: int
    host: str
    last_seen: float  # as a `time.time()`

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def lives_elsewhere(self) -> bool:
        return self.host != socket.gethostname() and time.time() - self.last_seen < SILENCE_SECONDS


def holder_of(lock: Path) -> Holder | None:
    """The process that has the lock, or that died with it. Earlier releases wrote a text there, which gives None."""
    with suppress(OSError, ValueError), lock.open() as file:  # on NFS, only opening renews the cached time
        match json.load(file):
            case {"pid": int(pid), "host": str(host)}:
                return Holder(pid, host, os.fstat(file.fileno()).st_mtime)
    return None


@contextmanager
def signed(lock: TextIO) -> Iterator[None]:
    """For the process that has just got the lock. A full disk does not stop it."""
    file, has_left = lock.fileno(), threading.Event()

    def keep_touching() -> None:
        while not has_left.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(file)

    with suppress(OSError):
        os.ftruncate(file, 0)
        os.write(file, json.dumps({"pid": os.getpid(), "host": socket.gethostname()}).encode())
    (heartbeat := threading.Thread(target=keep_touching, name="heartbeat", daemon=True)).start()
    try:
        yield
    finally:
        has_left.set()
        heartbeat.join()
        with suppress(OSError):
            os.ftruncate(file, 0)
