"""What the parsers of tasks and of examples have in common: what they make of a row, and what they learn from all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from rlcore.config.schema.tasks import DataConfig
from rlcore.core.errors import UserError
from rlcore.data.rows import Row

Item = TypeVar("Item")
Result = TypeVar("Result")


class Overlong(UserError):
    """A row that is valid but too long. `drop_overlong` leaves such rows out."""

    def __init__(self, message: str, length: int = 0) -> None:
        super().__init__(message)
        self.length = length


@dataclass
class Entry(Generic[Item]):
    """A valid row."""

    item: Item
    length: int  # in tokens
    question: str  # the last user message
    identity: bytes  # the same for duplicates
    content: bytes  # goes into the fingerprint that checkpoints store, so it must stay the same in later releases
    lacks_answer: bool = False  # although the reward takes one


@dataclass
class Findings:
    """All that a parser remembers from row to row. Worker processes send theirs back, and the cache stores them."""

    answer_key: str | None = None  # the first row that has an answer decides it
    columns: set[str] = field(default_factory=set)  # those of the required columns that some row has
    shapes: set[int] = field(default_factory=set)  # hashes of the shapes of chat that the template shows in full
    warnings: dict[str, str] = field(default_factory=dict)  # the first about each column
    has_a_preference: bool = False  # some row's chosen and rejected replies differ

    def agrees_with(self, later: "Findings") -> bool:
        """False if the later rows were read with another column for the answer."""
        return self.answer_key is None or later.answer_key in (None, self.answer_key)

    def add(self, later: "Findings") -> None:
        self.answer_key = self.answer_key or later.answer_key
        self.columns |= later.columns
        self.shapes |= later.shapes
        for name, text in later.warnings.items():
            self.warnings.setdefault(name, text)
        self.has_a_preference |= later.has_a_preference


class Parser(Protocol[Item]):
    findings: Findings

    def parse(self, rows: Sequence[tuple[str, Row] | UserError]) -> list[Entry[Item] | UserError]:
        """Each row comes with its file and line, for messages. A bad row gives its error, and an error stays one."""

    def finish(self, where: str, first_row: Row) -> None:
        """The checks that need every row."""

    def settings(self) -> object | None:
        """Everything but the rows and their data block that `parse` depends on, or None if that cannot be listed.

        Its `repr` is part of the cache's key.
        """


def for_each(step: Callable[[Item], Result], values: Sequence[Item | UserError]) -> list[Result | UserError]:
    """Takes the rows that are still valid through one step. A `UserError` that it raises takes the row's place.

    Finishing a step for many rows before the next is about a third faster than finishing each row in turn, because
    one step's code fits into the CPU's caches.
    """
    results: list[Result | UserError] = []
    for value in values:
        try:
            results.append(value if isinstance(value, UserError) else step(value))
        except UserError as error:
            results.append(error)
    return results


def check_prompt_length(length: int, config: DataConfig, key: str, where: str) -> None:
    if length == 0:
        raise UserError(f"{where}: the prompt has no tokens")
    if (limit := config.max_prompt_tokens) and length > limit:
        raise Overlong(f"{where}: the prompt has {length} tokens, over {key}.max_prompt_tokens={limit}", length)
