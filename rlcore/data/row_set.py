"""One pass over a data block: check each row, drop those that the recipe says to, and keep the rest."""

import hashlib
import math
import pickle
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from rlcore.config.schema.tasks import CurriculumConfig, DataConfig
from rlcore.core.errors import UserError, first_line
from rlcore.data.lines import SizeLimit
from rlcore.data.rows import Row, column
from rlcore.data.sources import read_rows
from rlcore.data.spool import Spool

Item = TypeVar("Item")
_CHUNK_ROWS, _CHUNK_BYTES = 256, 2**20  # tokenised in one call
_SHOWN = 10


class Overlong(UserError):
    def __init__(self, message: str, length: int) -> None:
        super().__init__(message)
        self.length = length


@dataclass(frozen=True)
class Entry(Generic[Item]):
    item: Item
    length: int  # in tokens
    question: str  # the last user message
    identity: bytes  # the same for duplicates
    content: bytes  # for a checkpoint's fingerprint


class Parser(Protocol[Item]):
    def parse(self, rows: list[tuple[str, Row]]) -> Sequence[Entry[Item] | UserError]: ...

    def finish(self) -> None:
        """The checks that need every row."""


@dataclass
class Faults:
    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, message: str) -> None:
        self.count += 1
        self.first += [message] * (len(self.first) < _SHOWN)


class Reading(NamedTuple):
    config: DataConfig
    key: str  # the block's name in the recipe
    curriculum: CurriculumConfig | None = None
    goes_on: bool = False  # past a bad row, to list them all


class RowSet(Generic[Item]):
    """The arrays have an entry for each item, and `lengths` also for each row that was too long."""

    def __init__(self, parser: Parser[Item], reading: Reading) -> None:
        self.items: Spool[Item] = Spool()
        self.lengths, self.questions, self.identities = array("I"), array("Q"), array("Q")
        self.difficulties = array("d")
        self.bad, self.overlong, self.dropped_duplicates, self.longest = Faults(), Faults(), 0, 0
        self.reading, self._checksum, self._seen = reading, hashlib.sha256(), set[int]()
        for chunk in self._chunks():
            entries = zip(chunk, parser.parse(chunk), strict=True)
            self.items.extend([item for (where, row), entry in entries for item in self._kept(where, row, entry)])
        self._seen.clear()
        self.fingerprint = self._checksum.hexdigest()
        if self.items:
            parser.finish()
        elif not reading.goes_on:
            raise UserError(
                f"{reading.key}.drop_overlong leaves no row of {reading.config.path}; {self.overlong.first[0]}"
            )

    def __len__(self) -> int:
        return len(self.items)

    def _chunks(self) -> Iterator[list[tuple[str, Row]]]:
        config, key = self.reading.config, self.reading.key
        chunk, total, limit = [], 0, SizeLimit(key, config.max_row_mib)
        for where, row in read_rows(config, key):
            try:
                size = len(pickle.dumps(row))
            except Exception as error:  # a loader's objects can raise anything
                raise UserError(f"{where} cannot be sent to the reward's process: {first_line(error)}") from None
            if size > limit.bytes:
                self._refuse(UserError(f"{where} is larger than {limit}"))
                continue
            chunk.append((where, row))
            total += size
            if len(chunk) == _CHUNK_ROWS or total >= _CHUNK_BYTES:
                yield chunk
                chunk, total = [], 0
        if chunk:
            yield chunk

    def _kept(self, where: str, row: Row, entry: Entry[Item] | UserError) -> Iterator[Item]:
        """Yields the item, unless it is bad or dropped."""
        config, key, curriculum, _ = self.reading
        if isinstance(entry, Overlong):
            self.lengths.append(entry.length)
            self.overlong.add(str(entry))
            if not config.drop_overlong and not self.reading.goes_on:
                raise UserError(f"{entry}; {key}.drop_overlong=true leaves such rows out")
            return
        if isinstance(entry, UserError):
            return self._refuse(entry)
        identity = _hash(entry.identity)
        if identity in self._seen:
            self.dropped_duplicates += 1
            return
        if curriculum and curriculum.name == "difficulty":
            try:
                self.difficulties.append(_difficulty(row, curriculum, where))
            except UserError as error:
                return self._refuse(error)
        if config.deduplicate:
            self._seen.add(identity)
        self.lengths.append(entry.length)
        self.longest = max(self.longest, entry.length)
        self.identities.append(identity)
        self.questions.append(_hash(" ".join(entry.question.casefold().split()).encode()))
        self._checksum.update(entry.content)
        yield entry.item

    def _refuse(self, error: UserError) -> None:
        if not self.reading.goes_on:
            raise error
        self.bad.add(str(error))


def check_prompt_length(length: int, config: DataConfig, key: str, where: str) -> None:
    if length == 0:
        raise UserError(f"{where}: the prompt has no tokens")
    if (limit := config.max_prompt_tokens) and length > limit:
        raise Overlong(f"{where}: the prompt has {length} tokens, over {key}.max_prompt_tokens={limit}", length)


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
