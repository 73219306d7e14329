"""A store in one JSON Lines file. The processes that use it take turns through a lease file beside it.

A group's line begins with its key and its length: `{"group":"RUN/7","bytes":1843200,...`. So indexing a file reads only
the two ends of each line, and a group is parsed when it is read.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from rlcore.buffer.log import HEADER, Encoders, check_format
from rlcore.buffer.records import Record, as_json
from rlcore.core.errors import SourceFailed, UserError
from rlcore.core.locks import flock_if_supported, lease_on
from rlcore.monitor.console import warn

_MAX_HEADER_BYTES = 2**16
_FIRST_BYTES = as_json({"note": HEADER})[:-1]
# `bytes` counts the rest of the line, with its line feed. Earlier releases did not write it.
_GROUP_START = re.compile(rb'\{"group":"([\w/-]+)",(?:"bytes":(\d{1,12}),)?')
_MAX_START_BYTES = 256
_BUFFER_BYTES = 2**15  # a line's length and end each cost one read of this size


class JsonlLog:
    """Implements `rlcore.buffer.log.Log`. It keeps each group's key and offset, and reads only what is new."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._notes: dict[str, Record] = {}
        self._positions: dict[str, int] = {}
        self._places: list[tuple[int, int]] = []  # each group's offset and line number
        self._end = self._lines = 0  # the bytes and the lines that are indexed
        self._torn_at: int | None = None  # the offset of a last line that was cut off
        self._failure: type[Exception] = UserError

    def open(self) -> Record | None:
        if self._path.exists():
            self.count()
        return self._header()

    def create(self, header: Record) -> Record:
        with self._reporting_os_errors():
            self._path.parent.mkdir(parents=True, exist_ok=True)
        self.note(HEADER, header)
        return self._header() or header

    def note(self, key: str, value: Record) -> Record:
        with self._up_to_date("create") as file:
            if key not in self._notes:
                self._write(file, [as_json({"note": key} | value) + b"\n"])
        return self._notes[key]

    def append(self, groups: Encoders) -> int:
        with self._up_to_date("append") as file:
            if new := [key for key in groups if key not in self._positions]:
                self._write(file, (_group_line(key, groups[key]()) for key in new))
        return max(self._positions[key] for key in groups)

    def read(self, after: int, limit: int) -> list[Record]:
        records = []
        with self._up_to_date("read") as file:
            for offset, line_number in self._places[after : after + limit]:
                file.seek(offset)
                try:
                    records.append(json.loads(file.readline()))
                except (ValueError, RecursionError):
                    raise self._not_json(line_number) from None
        return records

    def count(self) -> int:
        with self._up_to_date("read"):
            return len(self._places)

    def _header(self) -> Record | None:
        if HEADER in self._notes:  # the run may have started, and a SourceFailed lets it save before it ends
            self._failure = SourceFailed
        return self._notes.get(HEADER)

    @contextmanager
    def _reporting_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(f"buffer.store={self._path} cannot be used: {error.strerror}") from None

    @contextmanager
    def _up_to_date(self, use: Literal["read", "append", "create"]) -> Iterator[BinaryIO]:
        """Locks and opens the file, and indexes what is new. No write is under way, so a cut-off line is torn."""
        with self._reporting_os_errors(), ExitStack() as locks:
            # `flock` may work on only some machines, or only within each, as under Lustre's localflock.
            # So everyone takes the lease, except a reader who may not write to the folder.
            with suppress(OSError) if use == "read" else nullcontext():
                locks.enter_context(lease_on(self._path.resolve()))
            if use != "create":
                self._path.stat()
            # It is opened only now, because NFS shows others' writes on opening.
            file: BinaryIO = self._path.open("rb" if use == "read" else "a+b", _BUFFER_BYTES)
            locks.enter_context(file)
            flock_if_supported(file, fcntl.LOCK_SH if use == "read" else fcntl.LOCK_EX)  # for that reader
            if file.seek(0, os.SEEK_END) < self._end:
                raise self._failure(
                    f"buffer.store={self._path} has become shorter while it was in use; do not edit or replace a "
                    "store while a run uses it"
                )
            self._scan(file)
            yield file

    def _scan(self, file: BinaryIO, *, has_just_written: bool = False) -> None:
        """Indexes the lines from `_end` on."""
        size = file.seek(0, os.SEEK_END)
        while self._end < size:
            file.seek(self._end)
            key = _skip_group(file) if self._notes else None
            # The last line is parsed: after a machine's crash it may have both of its ends, and a hole between them.
            if key and (file.tell() < size or has_just_written):
                self._index_group(key)
                self._end, self._lines = file.tell(), self._lines + 1
                continue
            file.seek(self._end)
            if not (line := file.readline(-1 if self._notes else _MAX_HEADER_BYTES)):
                return  # a writer has just removed a torn line
            if line.strip():
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    return self._handle_broken(line, file)
                self._index(record)
            self._end, self._lines = self._end + len(line), self._lines + line.count(b"\n")

    def _index(self, record: Record) -> None:
        note, group = (record.get(name) if isinstance(record, dict) else None for name in ("note", "group"))
        if note == HEADER:
            check_format(record, str(self._path))
        elif not self._notes:
            raise self._not_a_store()
        if isinstance(note, str):
            self._notes.setdefault(note, record)
        elif isinstance(group, str):
            self._index_group(group)
        else:
            raise self._failure(
                f"{self._path}, line {self._lines + 1} is not a valid record of a store; repair or delete that line"
            )

    def _index_group(self, key: str) -> None:
        if key not in self._positions:
            self._places.append((self._end, self._lines + 1))
            self._positions[key] = len(self._places)

    def _handle_broken(self, line: bytes, file: BinaryIO) -> None:
        """A last line that was cut off is reported and left out. Any other damage is an error."""
        if not self._notes and not _FIRST_BYTES.startswith(line.strip()[: len(_FIRST_BYTES)]):
            raise self._not_a_store()
        # A line without a line feed was the last when it was read, even if a writer has gone on since.
        is_last = not line.endswith(b"\n") or not any(rest.strip() for rest in file)
        if not is_last or _starts_with_whole_json(line):
            raise self._not_json(self._lines + 1)
        if self._torn_at != self._end:
            warn(
                f"{self._path}, line {self._lines + 1} is torn: a writer was probably killed in the middle of it. "
                "That record is skipped, and the others are intact"
            )
        self._torn_at = self._end

    def _write(self, file: BinaryIO, lines: Iterable[bytes]) -> None:
        for line in lines:
            # A process that was suspended has lost its lease, and must not take others' new records for torn.
            self._scan(file)
            if self._torn_at == self._end:
                self._move_torn_line_aside(file)
            file.seek(max(0, self._end - 1))
            if file.read(1) not in (b"", b"\n"):  # an editor may have dropped the last line feed
                line = b"\n" + line
            file.write(line)
            file.flush()
            self._scan(file, has_just_written=True)
        os.fsync(file.fileno())

    def _move_torn_line_aside(self, file: BinaryIO) -> None:
        """Left in place, it would swallow the next record. It is not deleted, because it may be a user's edit."""
        file.seek(self._end)
        with self._path.with_name(f"{self._path.name}.torn").open("ab") as aside:
            aside.write(file.read() + b"\n")
        file.truncate(self._end)
        self._torn_at = None

    def _not_json(self, line_number: int) -> Exception:
        return self._failure(
            f"{self._path}, line {line_number} is not one JSON object that ends in a line feed; repair or delete that "
            "line"
        )

    def _not_a_store(self) -> UserError:
        return UserError(
            f"buffer.store={self._path} is not an experience store: it does not begin with a store's header in UTF-8. "
            "Name a new file. If this file holds your training rows, put it in data.path"
        )


def _group_line(key: str, record: bytes) -> bytes:
    start = as_json({"group": key, "bytes": len(record)})[:-1]  # the record loses its brace, and gains a line feed
    return b"".join([start, b",", memoryview(record)[1:], b"\n"])


def _skip_group(file: BinaryIO) -> str | None:
    """If the next line looks like a whole group, moves past it without parsing it, and returns its key."""
    offset = file.tell()
    if not (start := _GROUP_START.match(file.read(_MAX_START_BYTES))):
        return None
    if start[2]:
        file.seek(offset + start.end() + int(start[2]) - 2)
        if file.read(2) == b"}\n":
            return start[1].decode()
    file.seek(offset)  # the line has no length, or has been edited
    return start[1].decode() if file.readline().endswith(b"}\n") else None


def _starts_with_whole_json(line: bytes) -> bool:
    """Then the line was not cut off: it has lost the line feed between two records, for instance."""
    with suppress(ValueError, RecursionError):
        json.JSONDecoder().raw_decode(line.decode("utf-8-sig", errors="replace").lstrip())
        return True
    return False
