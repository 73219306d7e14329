"""What a store needs of the file or database behind it."""

from collections.abc import Mapping
from typing import Protocol

from rlcore.buffer.records import Record
from rlcore.core.errors import UserError

FORMAT_VERSION = 2  # 1 is the same, but its samples do not say how they have failed
HEADER = "store"  # the first note


class Log(Protocol):
    """Notes and groups, each under a key. Nothing is ever changed, and of two with one key the first stays.

    So a write may be repeated, whether or not the first attempt got through. Several processes may use it at once.
    """

    def open(self) -> Record | None:
        """Returns the header, if there is one yet, and changes nothing. A failure here is the user's to mend."""

    def create(self, header: Record) -> Record:
        """Returns the header that stands, which may be another process's."""

    def note(self, key: str, value: Record) -> Record:
        """Returns the value that stands."""

    def append(self, groups: Mapping[str, Record]) -> int:
        """Returns the highest of their positions, which count from 1 without a gap."""

    def read(self, after: int, limit: int) -> list[Record]:
        """The groups that follow a position."""

    def count(self) -> int: ...


def check_format(header: Record, name: str) -> None:
    """Before anything else is read: a later format may lay that out in any way."""
    if (version := header.get("format")) not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"buffer.store={name} has format {version!r}; this rlcore reads up to {FORMAT_VERSION}, so upgrade it"
        )
