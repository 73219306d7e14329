"""Locks between processes, also on a file system without `flock`, as Lustre and NFS often are."""

import errno
import fcntl
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import SoftFileLease, Timeout

LEASE_SECONDS = 30.0  # filelock refuses a lease of another length, so this is part of a store's format
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def flock_if_supported(file: IO[Any], operation: int) -> bool:
    """False if the file system has no such locks."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def lease_file(locked: Path) -> Path:
    return locked.with_name(f"{locked.name}.lease")


@contextmanager
def lease_on(locked: Path, timeout: float = math.inf) -> Iterator[None]:
    """A lock that needs only the exclusive creation of a file, which its holder keeps touching.

    A killed holder's lease is taken over at once if this machine can tell that the process is gone, and otherwise after
    `LEASE_SECONDS`.
    """
    lease = SoftFileLease(lease_file(locked), lease_duration=LEASE_SECONDS, thread_local=False)  # any thread may end it
    deadline = time.monotonic() + timeout
    while not lease.is_locked:
        try:
            lease.acquire(timeout=1)
        except Timeout:
            if time.monotonic() > deadline:
                raise
            _spoil_if_left_empty(lease_file(locked))
    try:
        yield
    finally:
        lease.release()


def _spoil_if_left_empty(file: Path) -> None:
    """A holder that dies between creating its file and writing it leaves an empty one, which filelock never takes over.

    It does take over a malformed one. Deleting the file instead could delete a lease that another waiter just got.
    """
    with suppress(OSError), file.open("r+b") as marker:
        found = os.fstat(marker.fileno())
        if not found.st_size and time.time() - found.st_mtime > LEASE_SECONDS:
            marker.write(b"abandoned")
