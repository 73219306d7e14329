"""Reading JSON Lines: one object per line, in UTF-8."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlcore.core.errors import UserError

MAX_LINE_BYTES = 4 * 2**20
_FORM = "the file must hold one JSON object per line"


class WrittenFloat(float):
    """A number that prints as it was typed, so that the answer 1.50 does not turn into 1.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def read_jsonl(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with its line number. Blank lines are skipped."""
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), start=1):
            if (row := _parse(line, f"{path}, line {number}")) is not None:
                yield number, row


def _parse(line: bytes, where: str) -> dict[str, Any] | None:
    if len(line) > MAX_LINE_BYTES:
        raise UserError(f"{where} is longer than the limit of 4 MiB; {_FORM}")
    try:
        text = line.decode("utf-8-sig").strip()
        if not text:
            return None
        row = json.loads(text, parse_float=WrittenFloat)
    except UnicodeDecodeError:
        raise UserError(f"{where} is not UTF-8 text; save the file as JSON Lines in UTF-8") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{where} is not valid JSON ({error.msg}: column {error.colno}); {_FORM}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} cannot be read: {error}") from None
    if not isinstance(row, dict):
        raise UserError(f"{where} is not a JSON object; {_FORM}")
    return row
