"""Reading JSON Lines, and JSON lists. A table library would give each column one type, and so change its values."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlcore.core.errors import UserError
from rlcore.data.lines import SizeLimit, check_encoding, open_text, read_lines

MAX_LIST_MIB = 256  # it is parsed whole
_FORM = "the file must hold one JSON object per line, or else a list of them and be named .json"


class WrittenFloat(float):
    """A number that prints as it was typed, so that the answer 1.50 does not turn into 1.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_DECODER = json.JSONDecoder(parse_float=WrittenFloat)


def read_jsonl(path: Path, limit: SizeLimit) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path, limit), start=1):
        if text := line.strip():
            where = f"{path}, line {number}"
            yield where, _as_row(_parse(text, path, number), where)


def read_json(path: Path, limit: SizeLimit) -> Iterator[tuple[str, dict[str, Any]]]:
    """`datasets` gives the name .json to JSON Lines too."""
    with open_text(path) as file:
        text = file.read(4096)
        if not text.lstrip().startswith("["):
            yield from read_jsonl(path, limit)
            return
        text += file.read(MAX_LIST_MIB * 2**20)
        if file.read(1):
            raise UserError(f"{path} is over the {MAX_LIST_MIB} MiB that one JSON list may have; save it as JSON Lines")
    check_encoding(text, path)
    for number, row in enumerate(_parse(text, path, 1), start=1):
        where = f"{path}, row {number}"
        yield where, _as_row(row, where)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise UserError(f"{where} is not valid JSON ({error.msg}: column {error.colno}); {_FORM}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {line} cannot be read: {error}") from None


def _as_row(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{where} is not a JSON object; {_FORM}")
    return value
