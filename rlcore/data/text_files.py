"""Rows from text files: JSON Lines, JSON lists, CSV and TSV, each optionally compressed by gzip.

No table library reads them, because it would give each column one type and so change values: `007` and `1.50` must
reach the reward as they were typed.
"""

import csv
import gzip
import json
import re
from collections import Counter
from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rlcore.core.errors import UserError
from rlcore.data.rows import TITLE_ADVICE, Rows, decoded_chat


class SizeLimit(NamedTuple):
    """The largest row that a data block allows."""

    key: str  # the block's name in the recipe
    mib: float

    @property
    def bytes(self) -> int:
        return int(self.mib * 2**20)

    def __str__(self) -> str:
        return f"the limit of {self.mib:g} MiB ({self.key}.max_row_mib)"


def _open_text(path: Path) -> TextIO:
    """Bytes that are not UTF-8 become lone surrogates, so that `_check_encoding` can name their line."""
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _check_encoding(text: str, path: Path, first_line: int = 1) -> None:
    try:
        text.encode()
        at = text.find("\0")  # UTF-16 without a byte-order mark is valid UTF-8, but full of NULs
    except UnicodeEncodeError as error:
        at = error.start
    if at >= 0:
        line = first_line + text.count("\n", 0, at)
        raise UserError(f"{path}, line {line} is not UTF-8 text; save the file as UTF-8")


def _read_lines(path: Path, limit: SizeLimit) -> Iterator[str]:
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(limit.bytes + 1), ""), start=1):
            if len(line) > limit.bytes:
                raise UserError(f"{path}, line {number} is longer than {limit}")
            _check_encoding(line, path, number)
            yield line.removeprefix("\ufeff")  # files joined by `cat` each keep their byte-order mark


MAX_LIST_MIB = 256  # it is parsed whole
_FORM = 'each row must be an object, such as {"prompt": "..."}: one on each line, or all in one list in a .json file'


class WrittenFloat(float):
    """A number that prints as it was typed, so that the answer 1.50 does not turn into 1.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_DECODER = json.JSONDecoder(parse_float=WrittenFloat)


def read_jsonl(path: Path, limit: SizeLimit) -> Rows:
    for number, line in enumerate(_read_lines(path, limit), start=1):
        if text := line.strip():
            where = f"{path}, line {number}"
            yield where, _as_row(_parse(text, path, number), where)


def read_json(path: Path, limit: SizeLimit) -> Rows:
    """One JSON list, or else JSON Lines, to which the `datasets` library also gives the name .json."""
    with _open_text(path) as file:
        text = file.read(4096)
        if not text.lstrip().startswith("["):
            yield from read_jsonl(path, limit)
            return
        text += file.read(MAX_LIST_MIB * 2**20)
        if file.read(1):
            raise UserError(f"{path} is over the {MAX_LIST_MIB} MiB that one JSON list may have; save it as JSON Lines")
    _check_encoding(text, path)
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


_SEPARATORS = {",": "','", ";": "';'", "\t": "tab", "|": "'|'"}  # each as an override spells it
_EXCELS_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


def read_table(path: Path, limit: SizeLimit, separator: str | None, usual: str, wanted: Collection[str]) -> Rows:
    """Without a `separator`, the header shows it; `usual` is the first guess. `wanted` are the columns looked for."""
    separator = separator or _separator_of(path, limit, usual, wanted)
    with closing(_records(path, limit, separator, spaced=False)) as records:
        first, header = next(records, (0, []))
    # Where the header is typed as `prompt, answer`, the space belongs to the separator.
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:] if name)
    is_one_column, names = len(header) == 1, list[str]()
    for line, cells in _records(path, limit, separator, spaced=spaced):
        where = f"{path}, line {line}"
        if not names:
            header = _column_names(cells, where, limit.key, separator)
            names = _as_wanted(header, wanted)
        elif (
            len(cells) > 1 and is_one_column and names[0] in wanted
        ):  # also for "Dear Sir,", which would lose its comma
            other = "tab" if separator != "\t" else "'|'"
            raise UserError(
                f"{where} has a {separator!r}, and {names[0]} is the only column; put that cell in quotes, or set "
                f"{limit.key}.separator={other} to read such lines whole"
            )
        elif len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            remedy = (
                TITLE_ADVICE if len(names) == 1 else f"put a cell that holds {separator!r} or a line break in quotes"
            )
            raise UserError(
                f"{where} has {len(cells)} cell(s), and line {first} names {len(names)} column(s); {remedy}"
            )
        elif separator == "\t" and _are_several_rows(cells):
            raise UserError(
                f'{where}: a cell begins with ", so the next lines are read as part of it, although each looks like '
                "a row; put that cell in quotes and double the quotes inside it, or save the rows as JSON Lines"
            )
        elif len(names) > 1 and [cell.strip() for cell in cells[: len(names)]] == header:
            raise UserError(f"{where} repeats the header; remove it, or name the files by a pattern such as *.csv")
        else:
            yield where, {name: cell_value(cell, name, where) for name, cell in zip(names, cells, strict=False) if name}


def _separator_of(path: Path, limit: SizeLimit, usual: str, wanted: Collection[str]) -> str:
    """The separator that gives the header the most wanted columns, or else one that splits it at all."""
    header = next((line for line in _read_lines(path, limit) if line.strip()), "")
    if hint := _EXCELS_HINT.fullmatch(header):
        return hint[1]
    csv.field_size_limit(limit.bytes)

    def fit(separator: str) -> tuple[int, bool]:
        names = [name.strip() for name in next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])]
        return sum(name in wanted for name in _as_wanted(names, wanted)), len(names) > 1

    return max([usual, *_SEPARATORS], key=fit)


def _as_wanted(names: list[str], wanted: Collection[str]) -> list[str]:
    """Respells `Prompt` as the wanted `prompt`, unless two columns would then have the same name."""
    spellings, counts = {name.casefold(): name for name in wanted}, Counter(name.casefold() for name in names)
    return [spellings.get(name.casefold(), name) if counts[name.casefold()] == 1 else name for name in names]


def _records(
    path: Path, limit: SizeLimit, separator: str, *, spaced: bool
) -> Generator[tuple[int, list[str]], None, None]:
    """The records that are not empty, each with the number of the line on which it begins."""
    csv.field_size_limit(limit.bytes)
    lines = _read_lines(path, limit)
    first = next(lines, "")
    lines = chain(["\n" if _EXCELS_HINT.fullmatch(first) else first], lines)
    reader, line = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):  # the csv module has one class for all errors, so only the text tells
            raise UserError(f"{path}, line {line} has a cell longer than {limit}, or a quote that never ends") from None
        raise UserError(
            f'{path}, line {line} is not valid ({error}); a cell that begins with " must end with ", and quotes '
            f"inside it must be doubled. If the separator is not {_SEPARATORS.get(separator, separator)}, set "
            f"{limit.key}.separator"
        ) from None


def _are_several_rows(cells: list[str]) -> bool:
    """Whether stray quotes have joined several rows into one record, as happens in TSV written without quoting."""
    lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
    return len(cells) > 1 and len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _column_names(cells: list[str], where: str, key: str, separator: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if len(names) == 1:
        for other, spelled in _SEPARATORS.items():
            if other != separator and other in names[0]:
                remedy = f"set {key}.separator={spelled}"
                raise UserError(f"{where} names one column, {names[0]!r:.80}; if {other!r} separates cells, {remedy}")
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise UserError(f"{where} names the column {name!r} twice; rename one")
    return names


def cell_value(cell: str, name: str, where: str) -> Any:
    """The cell's text, or its list of messages if it is the JSON text of a chat."""
    return decoded_chat(cell, name, where) if _CHAT.match(cell) else cell
