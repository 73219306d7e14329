"""The append-only log behind a store: what a JSONL file and a SQL database both provide."""

from collections.abc import Callable, Mapping
from typing import Protocol

from rlcore.buffer.records import FORMAT_VERSION, Record
from rlcore.core.errors import UserError

HEADER = "store"  # the key of the first note
# By key, a function that returns the group's JSON. A log calls them one by one, so it never holds a whole step as text.
Encoders = Mapping[str, Callable[[], bytes]]


class Log(Protocol):
    """Holds groups and small notes, each under a key. Nothing is ever changed: the first record under a key wins.

    So a write may be repeated, whether or not the first attempt got through. Several processes may use it at once.
    """

    def open(self) -> Record | None:
        """Returns the header, if there is one yet. Writes nothing, and reports a failure as a `UserError`."""

    def create(self, header: Record) -> Record:
        """Writes the header unless another process was first. Returns the one that is stored."""

    def note(self, key: str, value: Record) -> Record:
        """Writes the note unless its key is taken. Returns the one that is stored."""

    def append(self, groups: Encoders) -> int:
        """Writes those whose keys are new. Returns the highest position of any of them; positions count from 1."""

    def read(self, after: int, limit: int) -> list[Record]:
        """Up to `limit` groups that follow the position `after`."""

    def count(self) -> int:
        """The number of groups."""


def check_format(header: Record, name: str) -> None:
    """Call it before reading anything else, which a later format may lay out differently."""
    if (version := header.get("format")) not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"buffer.store={name} has format {version!r}, and this rlcore reads up to {FORMAT_VERSION}; upgrade rlcore"
        )
