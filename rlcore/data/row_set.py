"""The usable rows of a data block. One pass checks every row, drops those that the recipe says to, and stores the rest.

A large set is checked on several cores and then cached. Neither changes the result, or which error is reported.
"""

import hashlib
import math
import pickle
import tempfile
import threading
import weakref
from array import array
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Generic, NamedTuple

from rlcore.config.schema.tasks import CurriculumConfig, DataConfig
from rlcore.core.errors import UserError, first_line
from rlcore.data.cache import BLOCK_BYTES, RowCache, cache_key
from rlcore.data.parser import Entry, Findings, Item, Overlong, Parser, for_each
from rlcore.data.rows import Row, Rows, Source, column
from rlcore.data.sources import open_source
from rlcore.data.text_files import SizeLimit
from rlcore.data.workers import map_in_workers, worker_count
from rlcore.monitor.console import warn

MAX_BYTES_IN_MEMORY = 32 * 2**20
MIN_CACHED_BYTES = 2**20  # a smaller source is checked in about a second
CHUNKS_BEFORE_WORKERS = 16  # a set that ends within these starts no process
_CHUNK_ROWS, _CHUNK_BYTES = 256, 2**20  # what a worker gets at once
_HASHED_BYTES_PER_ROW = 2**16  # hashing this much takes less time than checking one row
_MESSAGES_KEPT = 10
_SIZE_BYTES = 8

# Each row with its file and line. A row that is too large is replaced by its error.
Chunk = list[tuple[str, Row] | UserError]


class DataBlock(NamedTuple):
    """A block of the recipe that names rows, and how to read it."""

    config: DataConfig
    key: str  # the block's name in the recipe
    curriculum: CurriculumConfig | None = None
    keep_going: bool = False  # count the bad rows, where a run would stop at the first


@dataclass
class Tally:
    """How many rows have some problem, and the messages about the first few."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, message: str) -> None:
        self.count += 1
        if len(self.first) < _MESSAGES_KEPT:
            self.first.append(message)


class PickledList(Generic[Item]):
    """A list that moves to a temporary file once it is large, so that memory does not grow with a data set.

    Any thread may read it, and gets its own copy of the item.
    """

    def __init__(self) -> None:
        # The file has no name, so no other process can change it, and it is deleted however this process ends.
        self._file = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()  # for the file's position
        self.offsets = array("Q", [0])  # where each item begins, and where the last one ends
        weakref.finalize(self, _discard, self._file)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Item:
        index = range(len(self))[index]
        item: Item = pickle.loads(self.read(self.offsets[index], self.offsets[index + 1]))
        return item

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def extend(self, pickles: list[bytes]) -> None:
        self.write(self.offsets[-1], b"".join(pickles))
        for each in pickles:
            self.offsets.append(self.offsets[-1] + len(each))

    def read(self, start: int, end: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(end - start)

    def write(self, start: int, content: bytes) -> None:
        try:
            with self._lock:
                self._file.seek(start)
                self._file.write(content)
                self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise UserError(
                f"the rows do not fit into {folder}: {error.strerror}; set TMPDIR to a folder with more room"
            ) from None


class _Checked(NamedTuple):
    """An `Entry` with its item pickled and its texts hashed, which a worker can do too."""

    pickled: bytes
    length: int
    question: int
    identity: int
    content: bytes
    lacks_answer: bool


class RowSet(Generic[Item]):
    """`items` are the tasks or examples. The arrays have an entry for each; `lengths` also covers over-long rows."""

    def __init__(self, parser: Parser[Item], block: DataBlock, cache: RowCache | None = None) -> None:
        self.block, self.items = block, PickledList[Item]()
        self.lengths, self.longest = array("I"), 0  # in tokens
        self.questions, self.identities = array("Q"), array("Q")  # hashes, by which overlaps and duplicates are found
        self.difficulties = array("d")
        self.bad, self.overlong, self.unanswered, self.dropped_duplicates = Tally(), Tally(), Tally(), 0
        self.fingerprint = ""  # of the items; checkpoints store it

        source = open_source(block.config, block.key)
        key = self._cache_key(parser, source) if cache else None
        self.is_from_cache = bool(cache and key and self._load(parser, cache, key))
        try:
            if not self.is_from_cache:
                self._check_all(parser, source.rows)
        finally:  # a warning may explain an error
            for text in parser.findings.warnings.values():
                warn(text)
        # The key is made again, because a file may have changed while it was read.
        if cache and key and not self.is_from_cache and key == self._cache_key(parser, source):
            self._save(parser, cache, key)

    def __len__(self) -> int:
        return len(self.items)

    def _check_all(self, parser: Parser[Item], rows: Rows) -> None:
        config, key, _, keep_going = self.block
        checksum, seen, first = hashlib.sha256(), set[int](), None
        with closing(_checked_chunks(parser, _chunks(rows, SizeLimit(key, config.max_row_mib)))) as chunks:
            for chunk, outcomes in chunks:
                kept = []
                first = first or next((each for each in chunk if isinstance(each, tuple)), None)
                for located, outcome in zip(chunk, outcomes, strict=True):
                    if isinstance(outcome, UserError):
                        self._reject(outcome)
                    elif outcome.identity in seen:
                        self.dropped_duplicates += 1
                    elif isinstance(located, tuple) and self._accept(outcome, *located):
                        kept.append(outcome.pickled)
                        checksum.update(outcome.content)
                        if config.deduplicate:
                            seen.add(outcome.identity)
                self.items.extend(kept)
        self.fingerprint = checksum.hexdigest()
        if self.items and first:
            parser.finish(*first)
        elif not keep_going:
            raise UserError(f"{key}.drop_overlong leaves no row of {config.path}; {self.overlong.first[0]}")

    def _accept(self, checked: _Checked, where: str, row: Row) -> bool:
        """Records a parsed row, unless it lacks the difficulty that the curriculum needs."""
        curriculum = self.block.curriculum
        if curriculum and curriculum.name == "difficulty":
            try:
                self.difficulties.append(_difficulty(row, curriculum, where))
            except UserError as error:
                self._reject(error)
                return False
        if checked.lacks_answer:
            self.unanswered.add(where)
        self.lengths.append(checked.length)
        self.longest = max(self.longest, checked.length)
        self.identities.append(checked.identity)
        self.questions.append(checked.question)
        return True

    def _reject(self, error: UserError) -> None:
        config, key, _, keep_going = self.block
        if isinstance(error, Overlong):
            self.lengths.append(error.length)
            self.overlong.add(str(error))
            if not config.drop_overlong and not keep_going:
                raise UserError(f"{error}; {key}.drop_overlong=true leaves such rows out")
        elif keep_going:
            self.bad.add(str(error))
        else:
            raise error

    def _cache_key(self, parser: Parser[Item], source: Source) -> str | None:
        """None for a set that cannot be cached, or that is quicker to read again than to hash."""
        config, key, curriculum, _ = self.block
        with suppress(OSError):  # reading the rows will report it
            size = sum(file.stat().st_size for file in source.files)
            is_worth_it = MIN_CACHED_BYTES <= size <= (config.max_rows or math.inf) * _HASHED_BYTES_PER_ROW
            is_regular = source.files and all(file.is_file() for file in source.files)  # a pipe can be read only once
            if is_worth_it and is_regular and (settings := parser.settings()) is not None:
                return cache_key(source.files, [source.settings, config, key, curriculum, settings])
        return None

    def _save(self, parser: Parser[Item], cache: RowCache, key: str) -> None:
        """Only a set that a run would accept is saved, so that `rlcore check` and `rlcore train` can share it."""
        if not self.items or self.bad.count or (self.overlong.count and not self.block.config.drop_overlong):
            return
        attributes = {
            name: value for name, value in vars(self).items() if name not in ("block", "items", "is_from_cache")
        }
        summary, end = pickle.dumps((attributes, self.items.offsets, parser.findings)), self.items.offsets[-1]
        blocks = (self.items.read(start, min(start + BLOCK_BYTES, end)) for start in range(0, end, BLOCK_BYTES))
        cache.write(key, chain(blocks, [summary, end.to_bytes(_SIZE_BYTES)]), end + len(summary))

    def _load(self, parser: Parser[Item], cache: RowCache, key: str) -> bool:
        """An entry holds the items' pickles, a summary, and last the place where the summary begins."""
        items, size = PickledList[Item](), 0
        try:
            for block in cache.read(key):
                items.write(size, block)
                size += len(block)
        except OSError:
            return False
        start = int.from_bytes(items.read(size - _SIZE_BYTES, size))
        attributes, items.offsets, findings = pickle.loads(items.read(start, size - _SIZE_BYTES))
        vars(self).update(attributes, items=items)
        parser.findings.add(findings)
        return True


def _chunks(rows: Rows, limit: SizeLimit) -> Iterator[Chunk]:
    chunk: Chunk = []
    total, max_bytes = 0, limit.bytes
    for where, row in rows:
        try:
            size = len(pickle.dumps(row))
        except Exception as error:  # a loader's objects can raise anything
            raise UserError(f"{where} cannot be sent to the reward's process: {first_line(error)}") from None
        chunk.append((where, row) if size <= max_bytes else UserError(f"{where} is larger than {limit}"))
        total += size
        if len(chunk) == _CHUNK_ROWS or total >= _CHUNK_BYTES:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def _checked_chunks(
    parser: Parser[Item], chunks: Iterator[Chunk]
) -> Generator[tuple[Chunk, list[_Checked | UserError]], None, None]:
    """Yields each chunk with its rows' outcomes, exactly as if this process had parsed all the rows in order."""

    def check(chunk: Chunk) -> list[_Checked | UserError]:
        return for_each(_packed, parser.parse(chunk))

    def check_in_worker(chunk: Chunk) -> tuple[list[_Checked | UserError], Findings] | None:
        """A worker has not seen every earlier row, and whether a row is bad can depend on those. So it gives up."""
        outcomes = check(chunk)
        is_clean = all(isinstance(each, _Checked | Overlong) for each in outcomes)
        return (outcomes, parser.findings) if is_clean else None

    for chunk in islice(chunks, CHUNKS_BEFORE_WORKERS):
        yield chunk, check(chunk)
    with closing(map_in_workers(check_in_worker, chunks, worker_count())) as results:
        for chunk, result in results:
            if result and parser.findings.agrees_with(result[1]):
                parser.findings.add(result[1])
                yield chunk, result[0]
            else:
                yield chunk, check(chunk)


def _packed(entry: Entry[Item]) -> _Checked:
    pickled = pickle.dumps(entry.item, pickle.HIGHEST_PROTOCOL)
    question = _hash(" ".join(entry.question.casefold().split()).encode())
    return _Checked(pickled, entry.length, question, _hash(entry.identity), entry.content, entry.lacks_answer)


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def _difficulty(row: Row, config: CurriculumConfig, where: str) -> float:
    value: Any = column(row, config.key, "data.curriculum.key", where)
    try:
        rank = config.levels.index(str(value).strip()) if config.levels else float(value)
    except (TypeError, ValueError):
        rank = math.nan
    if not math.isfinite(rank):
        wanted = "one of data.curriculum.levels" if config.levels else "a number, and data.curriculum.levels is not set"
        raise UserError(f"{where}: the {config.key} {value!r:.60} is not {wanted}")
    return rank


def _discard(file: "tempfile.SpooledTemporaryFile[bytes]") -> None:
    with suppress(OSError):  # on a full disk, closing tries to write once more
        file.close()
