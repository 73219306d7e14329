"""A disk cache of checked rows, so that a restart does not check and tokenise them again.

An entry is a file: its key, its contents, and a checksum of both. The contents are pickled and hold the user's rows, so
only a folder and files that no other user can read or write are used. Whatever goes wrong here only costs time.

A run copies an entry and closes it. On a shared file system, another node may delete or replace it at any moment.
"""

import hashlib
import os
import shutil
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from rlcore.core.errors import UserError
from rlcore.core.files import expanded, partial_name
from rlcore.monitor.console import warn

FOLDER_VARIABLE, SIZE_VARIABLE = "RLCORE_ROW_CACHE", "RLCORE_ROW_CACHE_GIB"
BLOCK_BYTES = 2**22
_DEFAULT_GIB = 10.0
_MAX_UNUSED_SECONDS = 30 * 24 * 3600
_MAX_WRITE_SECONDS = 3600  # a partial file that has not grown for this long belongs to a killed process
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "numpy", "pyarrow", "datasets")
_CHECKSUM_BYTES = 4


def cache_key(files: Sequence[Path], settings: object) -> str:
    """Covers the files' names and bytes, the `repr` of `settings`, rlcore's source, and the libraries' versions."""
    contents = [(str(file), _digest_of(file)) for file in files]
    return hashlib.sha256(ascii([contents, settings, _software()]).encode()).hexdigest()


@dataclass(frozen=True)
class RowCache:
    folder: Path
    max_bytes: float

    @classmethod
    def from_environment(cls) -> "RowCache | None":
        """None if it is switched off. The default is in the home folder, which a cluster's nodes usually share."""
        text = os.environ.get(SIZE_VARIABLE) or str(_DEFAULT_GIB)
        try:
            gib = float(text)
        except ValueError:
            raise UserError(
                f"{SIZE_VARIABLE}={text} must be a number of GiB; 0 switches the cache of rows off"
            ) from None
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        parent = expanded(os.environ.get(FOLDER_VARIABLE) or f"{caches}/rlcore")
        return cls(parent / f"rows-{os.getuid()}", gib * 2**30) if gib > 0 else None

    def read(self, key: str) -> Iterator[bytes]:
        """Yields an entry's contents in blocks. They can be trusted only if it ends without an `OSError`."""
        path = self.folder / f"{key}.rows"
        _check_is_private(self.folder.stat())
        with path.open("rb") as file:
            _check_is_private(status := os.fstat(file.fileno()))
            if file.read(len(key)) != key.encode():
                raise OSError(f"{path} holds another entry")
            checksum, left = zlib.crc32(key.encode()), status.st_size - len(key) - _CHECKSUM_BYTES
            while left > 0 and (block := file.read(min(left, BLOCK_BYTES))):
                checksum, left = zlib.crc32(block, checksum), left - len(block)
                yield block
            if file.read() != checksum.to_bytes(_CHECKSUM_BYTES):
                raise OSError(f"{path} is damaged")
        with suppress(OSError):
            os.utime(path)  # the entries that were used longest ago are deleted first

    def write(self, key: str, blocks: Iterable[bytes], size: int) -> None:
        """`size` is that of all blocks. A failure is only a warning."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _check_is_private(self.folder.stat())
            self._make_room(size)
            self._write(key, blocks)
        except OSError as error:
            warn(
                f"the checked rows were not cached in {self.folder}, so a restart will check them again: "
                f"{error.strerror or error}. Set {FOLDER_VARIABLE} to use another folder, or {SIZE_VARIABLE} to "
                "change the cache's size"
            )

    def _write(self, key: str, blocks: Iterable[bytes]) -> None:
        """It is not flushed to the disk: after a power cut, the checksum shows what is missing."""
        path = self.folder / f"{key}.rows"
        partial, checksum = partial_name(path), zlib.crc32(key.encode())
        try:
            with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                _check_is_private(os.fstat(file.fileno()))
                file.write(key.encode())
                for block in blocks:
                    checksum = zlib.crc32(block, checksum)
                    file.write(block)
                file.write(checksum.to_bytes(_CHECKSUM_BYTES))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        if size > self.max_bytes:
            raise OSError(f"they take {size / 2**30:.3g} GiB, and the cache may hold {self.max_bytes / 2**30:g}")
        entries = []
        for path in self.folder.glob("*.rows*"):
            with suppress(FileNotFoundError):  # another run has just deleted it
                status = path.stat()
                entries.append((time.time() - status.st_mtime, status.st_size, path))
        total = size
        for age, own_size, path in sorted(entries):
            total += own_size
            is_complete = path.suffix == ".rows"
            is_expired = age > (_MAX_UNUSED_SECONDS if is_complete else _MAX_WRITE_SECONDS)
            if is_expired or (is_complete and total > self.max_bytes):
                path.unlink(missing_ok=True)
        if size > shutil.disk_usage(self.folder).free / 4:  # checkpoints need the space more
            raise OSError("they would take over a quarter of the disk's free space")


def _check_is_private(status: os.stat_result) -> None:
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise OSError("other users have access to it")


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _software() -> list[str]:
    """rlcore counts by its source, because a checkout changes without a new version number."""
    found = [sys.version, *map(_digest_of, sorted(Path(__file__).parents[1].rglob("*.py")))]
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{library} {metadata.version(library)}")
    return found
