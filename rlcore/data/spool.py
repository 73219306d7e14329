"""A list that moves to a temporary file once it is large, so that memory does not grow with a data set."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from rlcore.core.errors import UserError

Item = TypeVar("Item")
MAX_BYTES_IN_MEMORY = 32 * 2**20


class Spool(Generic[Item]):
    def __init__(self) -> None:
        # It has no name, so no other process can change it, and it goes however this one ends.
        self._file = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._ends = array("Q", [0])
        weakref.finalize(self, _discard, self._file)

    def extend(self, items: list[Item]) -> None:
        try:
            self._file.seek(self._ends[-1])
            for item in items:
                self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(item, pickle.HIGHEST_PROTOCOL)))
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise UserError(f"the rows do not fit into {folder}: {error.strerror}; set TMPDIR to another") from None

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Item:
        """A copy."""
        index = range(len(self))[index]
        self._file.seek(self._ends[index])
        item: Item = pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index]))
        return item

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))


def _discard(file: "tempfile.SpooledTemporaryFile[bytes]") -> None:
    with suppress(OSError):  # on a full disk, closing tries to write once more
        file.close()
