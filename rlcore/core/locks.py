"""Locks between processes, also on a file system without `flock`, as Lustre and NFS often are."""

import errno
import fcntl
from pathlib import Path
from typing import IO, Any

from filelock import SoftFileLease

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


def lease_on(locked: Path) -> SoftFileLease:
    """A lock that needs only the exclusive creation of a file, which its holder keeps touching.

    A killed holder's lease is taken over at once on the same machine, and after `LEASE_SECONDS` on another.
    """
    return SoftFileLease(lease_file(locked), lease_duration=LEASE_SECONDS)
