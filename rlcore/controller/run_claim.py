"""The claim of one process to a run's folder."""

import fcntl
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from rlcore.controller.run_folder import LOCK_FILE, MARKER_FILE, RunFolder, checked_format
from rlcore.core import locks
from rlcore.core.errors import UserError
from rlcore.formats import checkpoint
from rlcore.monitor.console import warn


@contextmanager
def claim(path: Path) -> Iterator[RunFolder]:
    """Take a run's folder, or a new or empty one. A run that ends with no result and no failure leaves it empty."""
    folder = RunFolder(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        _check_kind(path)
        lock = (path / LOCK_FILE).open("a+")
    except OSError as error:
        raise UserError(f"run.dir={path} cannot be written: {error.strerror}") from None
    with lock, locked(lock, path):
        try:
            folder.remove_leftovers()
            if not (path / MARKER_FILE).exists():
                folder.mark(finished_at=None)
            yield folder
        finally:
            folder.remove_leftovers()
            if not folder.has_results and not ((path / MARKER_FILE).exists() and folder.failure):
                for logs in ("tensorboard", "wandb"):
                    shutil.rmtree(path / logs, ignore_errors=True)
                for file in (folder.recipe, path / MARKER_FILE, path / LOCK_FILE):
                    file.unlink(missing_ok=True)


def _check_kind(path: Path) -> None:
    if not (path / MARKER_FILE).exists():
        if saved := checkpoint.by_step(path):
            remedy = f"set checkpoint.start_from={saved[max(saved)]} and a new run.dir"
            raise UserError(f"run.dir={path} has checkpoints, but no {MARKER_FILE}; copy that too, or {remedy}")
        # A run that was killed in its first moment has left no more than these.
        if any(not file.name.startswith((LOCK_FILE, f"{MARKER_FILE}.partial-")) for file in path.iterdir()):
            raise UserError(f"run.dir={path} is already in use, and not by a run; choose a new or empty folder")
        return
    if checked_format(path, f"run.dir={path}") == 1:
        raise UserError(f"run.dir={path} is already in use, by a run of format 1, which saved no checkpoints to resume")


@contextmanager
def locked(lock: TextIO, path: Path) -> Iterator[None]:
    """`lock` is the open `LOCK_FILE` of the folder `path`. However the process ends, the next one can take it."""
    with ExitStack() as cleanup:
        try:
            if not _flock_patiently(lock):
                # Only by waiting can it tell a run on another machine from one that was killed there.
                cleanup.enter_context(locks.lease_on(path / LOCK_FILE, timeout=1.25 * locks.LEASE_SECONDS))
        except (BlockingIOError, TimeoutError):
            lock.seek(0)
            owner = lock.read() or "another process"
            raise UserError(
                f"run.dir={path} is already in use by {owner}; stop that run, or choose another folder"
            ) from None
        except OSError as error:
            warn(f"{path} cannot be locked ({error.strerror}), so see to it that no other run uses it")
        with suppress(OSError):  # only for that message
            os.ftruncate(lock.fileno(), 0)
            os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield


def _flock_patiently(lock: TextIO) -> bool:
    with suppress(BlockingIOError):  # the doctor or the studio may be looking at this moment
        return locks.flock_if_supported(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    time.sleep(0.2)
    return locks.flock_if_supported(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
