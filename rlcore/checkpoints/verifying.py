"""Who reads a checkpoint to compare it with its checksums. That of a 32B model has 459 GB, too much for one process."""

from collections.abc import Sequence
from pathlib import Path

from rlcore.cluster.launch import Launcher
from rlcore.core.errors import UserError
from rlcore.core.layout import Placement
from rlcore.formats.checkpoint import Hasher, checksum_or_error, hash_here

MOST_BYTES_HERE = 2**30  # the controller hashes these in less time than ranks take to start


def hasher_on(launcher: Launcher, placement: Placement, threads: int | None) -> Hasher:
    """It shares a large checkpoint's files out among the job's ranks, before they build their models."""

    def hash_files(files: Sequence[Path]) -> Sequence[str | OSError]:
        if _is_small(files):
            return hash_here(files)
        checksums = launcher.launch(placement, threads).map(checksum_or_error, files)
        for file, checksum in zip(files, checksums, strict=True):
            if isinstance(checksum, FileNotFoundError) and file.exists():  # so it is no damage
                raise UserError(f"a rank's node does not see {file}; put it on a file system that all nodes share")
        return checksums

    return hash_files


def hash_if_small(files: Sequence[Path]) -> Sequence[str | OSError | None]:
    """For choosing a checkpoint before there are ranks. They check a large one when it is used."""
    return hash_here(files) if _is_small(files) else [None] * len(files)


def _is_small(files: Sequence[Path]) -> bool:
    return sum(file.stat().st_size for file in files) <= MOST_BYTES_HERE
