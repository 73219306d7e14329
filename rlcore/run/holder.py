"""The lock by which one process holds a run's or a sweep's folder, and who that process is.

`flock` alone is not enough: Lustre and NFS are often mounted without it, or with locks that only their own machine
sees. So the holder also takes a lease, which keeps other machines out. It writes its name into the lock file, keeps
touching that file, and empties it when it leaves.
"""

import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from rlcore.core import locks
from rlcore.core.errors import UserError
from rlcore.monitor.console import say, warn

LOCK_FILE = ".lock"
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


def is_held(lock: Path) -> bool:
    if (holder := holder_of(lock)) and holder.lives_elsewhere:
        return True
    try:
        with lock.open() as file:
            if locks.flock_if_supported(file, fcntl.LOCK_SH | fcntl.LOCK_NB):
                return False  # a lease that is still fresh is that of a process which has just been killed here
        return time.time() - locks.lease_file(lock).stat().st_mtime < locks.LEASE_SECONDS
    except OSError as error:
        return isinstance(error, BlockingIOError)


@contextmanager
def locked(lock: TextIO, folder: Path) -> Iterator[None]:
    """`lock` is the folder's open `LOCK_FILE`. However the process ends, the next one can take it."""
    file = folder / LOCK_FILE
    with ExitStack() as cleanup:
        try:
            _flock_patiently(lock)
            # Only by waiting can it tell a run on another machine from one that was killed there.
            if (holder := holder_of(file)) and holder.host != socket.gethostname():
                say(f"waiting to see whether {holder} still uses {folder}")
            cleanup.enter_context(locks.lease_on(file, timeout=1.25 * locks.LEASE_SECONDS))
        except (BlockingIOError, TimeoutError):
            owner = holder_of(file) or "another process"
            raise UserError(
                f"run.dir={folder} is already in use by {owner}; stop that run, or choose another folder"
            ) from None
        except OSError as error:
            warn(f"{folder} cannot be locked ({error.strerror}), so make sure that no other run uses it")
        with _signed(lock):
            yield


def _flock_patiently(lock: TextIO) -> None:
    try:
        locks.flock_if_supported(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:  # the doctor or the studio may be looking at this moment
        time.sleep(0.2)
        locks.flock_if_supported(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def _signed(lock: TextIO) -> Iterator[None]:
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
