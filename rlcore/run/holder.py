"""The lock by which one process holds a run's or a sweep's folder, and who that process is.

`flock` alone is not enough: Lustre and NFS are often mounted without it, or with locks that only their own machine
sees. So the holder also takes a lease, which keeps other machines out. It writes its name into the lock file, keeps
touching that file, and empties it when it leaves.
"""

import fcntl
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TextIO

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
    except BlockingIOError:
        return True
    except OSError:
        return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """However the process ends, the next one can take the folder."""
    file = folder / LOCK_FILE
    with ExitStack() as cleanup:
        try:
            _flocked(file).close()  # where `flock` sees the holder, nobody need wait for the lease
            _take_lease(file, cleanup)
            lock = cleanup.enter_context(_flocked(file))  # the last holder may have deleted the file meanwhile
        except (BlockingIOError, TimeoutError):
            owner = holder_of(file) or "another process"
            raise UserError(
                f"run.dir={folder} is already in use by {owner}; stop that run, or choose another folder"
            ) from None
        with _signed(lock, file):
            yield


def _flocked(file: Path) -> TextIO:
    try:
        lock = file.open("a+")
    except OSError as error:
        raise UserError(f"run.dir={file.parent} cannot be written: {error.strerror}") from None
    for pause in (0, 0.2):  # the doctor or the studio may be looking at this moment
        time.sleep(pause)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        except OSError:  # the lease does without it
            pass
        return lock
    lock.close()
    raise BlockingIOError


def _take_lease(file: Path, cleanup: ExitStack) -> None:
    if not os.access(file.parent, os.W_OK):  # a lock file that can be written does not prove that
        raise UserError(f"run.dir={file.parent} cannot be written; check its permissions, or choose another folder")
    try:
        with suppress(TimeoutError):
            return cleanup.enter_context(locks.lease_on(file, timeout=0))
        # Only by waiting can it tell a live holder from one that was killed.
        owner = holder_of(file) or "another process"
        say(f"waiting up to 40 s to see whether {owner} still uses {file.parent}")
        cleanup.enter_context(locks.lease_on(file, timeout=1.25 * locks.LEASE_SECONDS))
    except TimeoutError:
        raise
    except OSError as error:
        warn(f"{file.parent} cannot be locked ({error.strerror}), so make sure that no other run uses it")


@contextmanager
def _signed(lock: TextIO, file: Path) -> Iterator[None]:
    """For the process that has just got the lock. A full disk does not stop it."""
    descriptor, pid, has_left = lock.fileno(), os.getpid(), threading.Event()
    with suppress(OSError):
        os.ftruncate(descriptor, 0)
        os.write(descriptor, json.dumps({"pid": pid, "host": socket.gethostname()}).encode())
    signature = os.pread(descriptor, 4096, 0)

    def is_taken_over() -> bool:
        """As when this process has been suspended for longer than its lease lasts."""
        with file.open("rb") as now:
            return os.path.sameopenfile(now.fileno(), descriptor) and now.read() != signature

    def keep_touching() -> None:
        while not has_left.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                if is_taken_over():
                    _abandon(file.parent)
                os.utime(descriptor)

    (heartbeat := threading.Thread(target=keep_touching, name="heartbeat", daemon=True)).start()
    try:
        yield
    finally:
        has_left.set()
        heartbeat.join()
        with suppress(OSError):
            if os.getpid() == pid and not is_taken_over():
                os.ftruncate(descriptor, 0)


def _abandon(folder: Path) -> NoReturn:
    """It ends as if it were killed, because saving or cleaning up would damage the run that has the folder now."""
    with suppress(OSError):
        print(f"error: another process took over {folder} while this one was suspended", file=sys.stderr, flush=True)
    os._exit(1)
