"""A store in one JSON Lines file. Its users take turns by a lease beside it."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from rlcore.buffer.log import HEADER, check_format
from rlcore.buffer.records import Record, as_text
from rlcore.core.errors import SourceFailed, UserError
from rlcore.core.locks import flock_if_supported, lease_on
from rlcore.monitor.console import warn

_MAX_HEADER_BYTES = 2**16
_FIRST_BYTES = as_text({"note": HEADER})[:-1].encode()


class JsonlLog:
    """Implements `rlcore.buffer.log.Log`. It keeps each group's key and offset, and reads only what is new."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._notes: dict[str, Record] = {}
        self._positions: dict[str, int] = {}
        self._offsets: list[int] = []
        self._end = self._lines = 0  # of the whole records
        self._reported: int | None = None  # the offset of a torn line
        self._failure: type[Exception] = UserError

    def open(self) -> Record | None:
        if self._path.exists():
            self.count()
        return self._header()

    def create(self, header: Record) -> Record:
        with self._reporting():
            self._path.parent.mkdir(parents=True, exist_ok=True)
        self.note(HEADER, header)
        return self._header() or header

    def note(self, key: str, value: Record) -> Record:
        with self._up_to_date("create") as file:
            self._write(file, [{"note": key} | value] * (key not in self._notes))
        return self._notes[key]

    def append(self, groups: Mapping[str, Record]) -> int:
        with self._up_to_date("append") as file:
            self._write(file, [{"group": key} | groups[key] for key in groups if key not in self._positions])
        return max(self._positions[key] for key in groups)

    def read(self, after: int, limit: int) -> list[Record]:
        records = []
        with self._up_to_date("read") as file:
            for offset in self._offsets[after : after + limit]:
                file.seek(offset)
                records.append(json.loads(file.readline()))
        return records

    def count(self) -> int:
        with self._up_to_date("read"):
            return len(self._offsets)

    def _header(self) -> Record | None:
        if HEADER in self._notes:  # from now on, the run has something to save
            self._failure = SourceFailed
        return self._notes.get(HEADER)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(f"buffer.store={self._path} cannot be used: {error.strerror}") from None

    @contextmanager
    def _up_to_date(self, use: Literal["read", "append", "create"]) -> Iterator[BinaryIO]:
        """Under the lock no write is under way, so a line that is cut off will stay so."""
        with self._reporting(), ExitStack() as locks:
            # `flock` may work on only some machines, or only within each, as under Lustre's localflock.
            # So everyone takes the lease, but for a reader who may not write to the folder.
            with suppress(OSError) if use == "read" else nullcontext():
                locks.enter_context(lease_on(self._path.resolve()))
            if use != "create":
                self._path.stat()
            # It is opened only now, because NFS shows others' writes on opening.
            file: BinaryIO = self._path.open("rb") if use == "read" else self._path.open("a+b")
            locks.enter_context(file)
            flock_if_supported(file, fcntl.LOCK_SH if use == "read" else fcntl.LOCK_EX)  # for that reader
            if file.seek(0, os.SEEK_END) < self._end:
                raise self._failure(f"buffer.store={self._path} has become shorter while it was in use")
            self._scan(file)
            yield file

    def _scan(self, file: BinaryIO) -> None:
        file.seek(self._end)
        while line := file.readline(-1 if self._notes else _MAX_HEADER_BYTES):
            if line.strip():
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError) as error:
                    return self._meet_broken(line, file, is_cut_off="Extra data" not in str(error))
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
        elif not isinstance(group, str):
            raise self._failure(f"{self._where} is neither a note nor a group; mend or delete that line")
        elif group not in self._positions:
            self._offsets.append(self._end)
            self._positions[group] = len(self._offsets)

    def _meet_broken(self, line: bytes, file: BinaryIO, *, is_cut_off: bool) -> None:
        if not self._notes and not _FIRST_BYTES.startswith(line.strip()[: len(_FIRST_BYTES)]):
            raise self._not_a_store()
        # A line without a line feed was the last when it was read, even if a writer has gone on since.
        if not is_cut_off or (line.endswith(b"\n") and any(rest.strip() for rest in file)):
            raise self._failure(f"{self._where} is not one JSON object that ends in a line feed; mend or delete it")
        if self._reported != self._end:
            warn(f"{self._where} is torn, as by a kill in mid-write; that record is left out, and the others are whole")
        self._reported = self._end

    def _write(self, file: BinaryIO, records: list[Record]) -> None:
        if not records:
            return
        lines = "".join(as_text(record) + "\n" for record in records).encode()
        self._scan(file)  # a process that was suspended has lost its lease, and must not take others' records for torn
        if self._reported == self._end:  # it would swallow the next record; but it may be a user's edit, so it is kept
            file.seek(self._end)
            with self._path.with_name(f"{self._path.name}.torn").open("ab") as aside:
                aside.write(file.read() + b"\n")
            file.truncate(self._end)
            self._reported = None
        file.seek(max(0, self._end - 1))
        file.write(b"\n" * (file.read(1) not in (b"", b"\n")) + lines)
        file.flush()
        os.fsync(file.fileno())
        self._scan(file)

    @property
    def _where(self) -> str:
        return f"{self._path}, line {self._lines + 1}"

    def _not_a_store(self) -> UserError:
        return UserError(
            f"buffer.store={self._path} is no experience store: it does not begin with a store's header in UTF-8. "
            "Name a new file; rows of tasks belong in data.path"
        )
