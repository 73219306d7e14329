"""The columns of a row."""

from collections.abc import Iterable, Iterator
from typing import Any

from rlcore.core.errors import UserError

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its file and line, for messages
ABSENT: Any = object()
TITLE_ADVICE = "if that is a title above the header, remove it"
ANSWER_COLUMNS = ("answer", "reward_model.ground_truth", "ground_truth", "solution")  # verl's and TRL's names too
CHAT_COLUMNS = ("messages", "conversations")
REPLY_COLUMNS = ("response", "completion", "output")  # TRL's and Alpaca's names too


def numbered(rows: Iterable[Row], name: str) -> Rows:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, start=1))


def lookup(row: Row, name: str) -> Any:
    """The value of a column, or `ABSENT`. Dots reach into dicts, and numbers into lists."""
    if name in row:
        return row[name]
    value: Any = row
    for part in name.split("."):
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.removeprefix("-").isdecimal() and -len(value) <= int(part) < len(value):
            value = value[int(part)]
        else:
            return ABSENT
    return value


def column(row: Row, name: str, key: str, where: str) -> Any:
    if (value := lookup(row, name)) is ABSENT:
        raise missing_column(row, name, key, where)
    return value


def missing_column(row: Row, name: str, key: str, where: str) -> UserError:
    names = column_names(row)
    if alike := spelled_otherwise(row, name):
        return UserError(f"{where} has no column {name!r}, but has {alike!r}; rename it, or set {key} to that")
    listed = ", ".join(f"{each!r:.60}" for each in names[:30]) + ", ..." * (len(names) > 30)
    title = f"; {TITLE_ADVICE}" * (len(names) == 1 and " " in listed)
    return UserError(f"{where} has no column {name!r}; set {key} to one of: {listed or '(none)'}{title}")


def spelled_otherwise(row: Row, name: str) -> str | None:
    return next((each for each in column_names(row) if each.strip().casefold() == name.casefold()), None)


def column_names(row: Row, prefix: str = "") -> list[str]:
    names = []
    for name, value in row.items():
        is_block = isinstance(value, dict) and value and prefix.count(".") < 2
        names += column_names(value, f"{prefix}{name}.") if is_block else [f"{prefix}{name}"]
    return names
