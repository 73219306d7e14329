"""The lines of a text file, which may be compressed by gzip."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from rlcore.core.errors import UserError


class SizeLimit(NamedTuple):
    key: str
    mib: float

    @property
    def bytes(self) -> int:
        return int(self.mib * 2**20)

    def __str__(self) -> str:
        return f"the limit of {self.mib:g} MiB ({self.key}.max_row_mib)"


def open_text(path: Path) -> TextIO:
    """Bytes that are not UTF-8 become lone surrogates, so that `check_encoding` can name their line."""
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def check_encoding(text: str, path: Path, first_line: int = 1) -> None:
    try:
        text.encode()
        at = text.find("\0")  # UTF-16 without its mark is valid UTF-8
    except UnicodeEncodeError as error:
        at = error.start
    if at >= 0:
        line = first_line + text.count("\n", 0, at)
        raise UserError(f"{path}, line {line} is not UTF-8 text; save the file as UTF-8")


def read_lines(path: Path, limit: SizeLimit) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(limit.bytes + 1), ""), start=1):
            if len(line) > limit.bytes:
                raise UserError(f"{path}, line {number} is longer than {limit}")
            check_encoding(line, path, number)
            yield line.removeprefix("\ufeff")  # `cat` leaves each file's mark
