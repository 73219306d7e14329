"""From a data block's `path` to its rows, whether files, a data set, a database or the user's loader hold them."""

import glob
import inspect
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import fields, replace
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rlcore.config.schema.tasks import DataConfig
from rlcore.core.errors import UserError, suggest
from rlcore.core.files import expanded
from rlcore.core.urls import Url
from rlcore.core.user_code import load_function, users_traceback
from rlcore.data import ages, arrow, staff
from rlcore.data.rows import ANSWER_COLUMNS, CHAT_COLUMNS, PROMPT_COLUMNS, REPLY_COLUMNS, Rows, Source, numbered
from rlcore.data.text_files import SizeLimit, WrittenFloat, cell_value, read_json, read_jsonl, read_table
from rlcore.formats.database import open_database, refusing_errors, resolve_url, sqlite_file

_SEPARATORS = {"csv": ",", "tsv": "\t"}
_SELECTORS = ("revision", "subset", "split", "table")
_FORMATS = ("jsonl", "ndjson", "json", "parquet", *_SEPARATORS)
_BUILT_IN = {split: task.rows for task in (ages, staff) for split in task.SPLITS}
_DATABASES = ("db", "sqlite", "sqlite3")
_UNSUPPORTED = ("xlsx", "xls", "ods", "numbers", "zip", "arrow", "pkl")


def resolve_path(path: str, *, has_loader: bool = False) -> str:
    """The form of `data.path` that means the same from any working folder."""
    if isinstance(path, Url):
        return path if has_loader else resolve_url(path)
    local = expanded(path)
    is_a_name = has_loader or path.startswith("builtin:") or _is_hub_name(path)
    return path if is_a_name and not os.path.exists(local) else str(local.absolute())  # noqa: PTH110 (or a long name)


def is_on_the_hub(config: DataConfig) -> bool:
    path = str(config.path)
    return not config.loader and _is_hub_name(path) and not os.path.exists(path)  # noqa: PTH110 (or a long name)


def is_data_set_folder(folder: Path) -> bool:
    """Whether the `datasets` library reads it: it is from `save_to_disk`, or a clone of one of the hub's."""
    return arrow.is_saved_data_set(folder) or _has_data_card(folder)


def read_rows(config: DataConfig, key: str) -> Rows:
    """`key` is the block's name in the recipe, such as `data`."""
    yield from open_source(config, key).rows


def open_source(config: DataConfig, key: str) -> Source:
    """Finds the files, and downloads a data set of the Hub, but reads no row yet."""
    source = _source(config, key)
    return replace(source, rows=_first_rows(source.rows, config, key))


def _first_rows(rows: Rows, config: DataConfig, key: str) -> Rows:
    is_empty = True
    for entry in islice(rows, config.max_rows):
        is_empty = False
        yield entry
    if is_empty:
        raise UserError(f"{key}.path={config.path} holds no rows")


def _source(config: DataConfig, key: str) -> Source:
    path = str(config.path)
    if config.loader:
        _check_unset(config, key, ["separator"], "a loader reads this set")
        return Source(_from_loader(config, key))
    if not is_on_the_hub(config):
        _check_unset(config, key, ["revision"], "this set is not fetched from the hub")
    if isinstance(config.path, Url):
        _check_unset(config, key, ["subset", "split", "separator"], "this set is in a database")
        return Source(_from_database(config.path, config.table, key))
    if _format(Path(path)) in _DATABASES:
        raise UserError(f"{key}.path={path} is a database; write sqlite:///{path}, and set {key}.table")
    _check_unset(config, key, ["table"], f"{path} is not a database URL")
    if path.startswith("builtin:"):
        if path not in _BUILT_IN:
            raise UserError(f"{key}.path={path} is not a built-in task set; {suggest(path, _BUILT_IN)}")
        _check_unset(config, key, ["subset", "split", "separator"], "this set is built in")
        return Source(numbered(_BUILT_IN[path](path), path))
    if is_data_set_folder(Path(path)) or is_on_the_hub(config):
        _check_unset(config, key, ["separator"], "it is for CSV and TSV files")
        return arrow.open_data_set(config, key, None if key.startswith("eval.") else "train")
    _check_unset(
        config, key, ["subset", "split"], f"{path} is neither a Hub data set nor a folder written by save_to_disk"
    )
    files = _files(path, key)
    return Source((entry for file in files for entry in _from_file(file, config, key)), files)


def _files(path: str, key: str) -> list[Path]:
    if Path(path).is_dir():
        kinds = sorted({file.suffix for file in Path(path).iterdir() if _format(file) in _FORMATS}) or [".jsonl"]
        raise UserError(f"{key}.path={path} is a folder; name a file, or a pattern such as {path}/*{kinds[0]}")
    if Path(path).exists() or not re.search(r"[*?[]", path):
        return [Path(path)]
    files = [Path(name) for name in sorted(glob.glob(path, recursive=True)) if Path(name).is_file()]  # noqa: PTH207
    if not files:
        raise UserError(f"{key}.path={path} matches no file")
    return files


def _from_file(file: Path, config: DataConfig, key: str) -> Rows:
    kind, limit = _format(file), SizeLimit(key, config.max_row_mib)
    if kind in _UNSUPPORTED:
        raise UserError(f"{file}: .{kind} files are not read; save the rows as CSV, JSON Lines or Parquet")
    if kind in _FORMATS and kind not in _SEPARATORS:
        _check_unset(config, key, ["separator"], "it is for CSV and TSV files")
    try:
        if config.separator or kind in _SEPARATORS:
            separator = "\t" if config.separator == "tab" else config.separator
            yield from read_table(file, limit, separator, _SEPARATORS.get(kind, ","), _columns_looked_for(config))
        elif kind == "parquet":
            yield from arrow.read_parquet(file)
        else:
            yield from (read_json if kind == "json" else read_jsonl)(file, limit)
    except (OSError, EOFError, zlib.error) as error:
        cause = os.strerror(number) if (number := getattr(error, "errno", None)) else error
        raise UserError(f"{key}.path: {file} cannot be read: {cause}") from None


def _columns_looked_for(config: DataConfig) -> list[str]:
    """The recipe's own spellings come last, so that they win."""
    named = [getattr(config, field.name) for field in fields(config) if field.name.endswith("_key")]
    return [*PROMPT_COLUMNS, *ANSWER_COLUMNS, *CHAT_COLUMNS, *REPLY_COLUMNS, *named, *config.ignore_columns]


def _from_loader(config: DataConfig, key: str) -> Rows:
    function = load_function(config.loader or "", f"{key}.loader")
    takes = inspect.signature(function).parameters
    _check_unset(
        config, key, [name for name in _SELECTORS if name not in takes], "the loader has no argument of that name"
    )
    given = {name: getattr(config, name) for name in ("path", *_SELECTORS) if name in takes}
    if isinstance(url := given.get("path"), Url):
        given["path"] = url.as_typed
    try:
        rows = function(**{name: value for name, value in given.items() if value is not None})
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, Mapping):
                raise UserError(f"{key}.loader={config.loader} must give a dict for each row, and gave {row!r:.80}")
            yield f"{config.path}, row {number}", _without_arrays(row)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}.loader={config.loader} failed:\n{users_traceback(error)}") from None


def _without_arrays(value: Any) -> Any:
    """pandas gives a Parquet file's lists as NumPy arrays."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _without_arrays(item) for name, item in value.items()}
    return list(map(_without_arrays, value)) if isinstance(value, list) else value


def _format(file: Path) -> str:
    return file.name.lower().removesuffix(".gz").rpartition(".")[2]


def _is_hub_name(path: str) -> bool:
    is_file_name = "." in Path(path).name and _format(Path(path)) in (*_FORMATS, *_UNSUPPORTED, "txt")
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)) and not is_file_name


def _has_data_card(folder: Path) -> bool:
    """Whether it is a clone of one of the hub's data sets, whose card says which files make up each split."""
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"^configs:", card.read_bytes(), re.MULTILINE))


def _check_unset(config: DataConfig, key: str, names: list[str], reason: str) -> None:
    for name in names:
        if value := getattr(config, name):
            raise UserError(f"{key}.{name}={value} has no effect: {reason}")


def _from_database(url: Url, name: str | None, key: str) -> Rows:
    """A table's or view's rows, sorted by the primary key or else by all columns, so a resume gets the same order."""
    import sqlalchemy as sql

    if (file := sqlite_file(url)) and not file.is_file():  # connecting would make one
        raise UserError(f"{key}.path={url}: there is no file {file}")
    with refusing_errors(url, f"{key}.path"), open_database(url, f"{key}.path").connect() as connection:
        inspector = sql.inspect(connection)
        schema, _, bare = (name or "").rpartition(".")
        if not name or not inspector.has_table(bare, schema or None):
            known = sorted([*inspector.get_table_names(), *inspector.get_view_names()])
            fault = f"has no table {name}" if name else f"needs {key}.table"
            raise UserError(f"{key}.path={url} {fault}; {suggest(bare, known) if known else 'it is empty'}")
        table = sql.Table(bare, sql.MetaData(), schema=schema or None, autoload_with=connection, resolve_fks=False)
        order: list[Any] = list(table.primary_key) or [sql.cast(column, sql.Text) for column in table.columns]
        # As the driver gives them: SQLite lets a column hold values of any type, whatever it declares.
        columns = [sql.type_coerce(each, sql.types.NullType()).label(each.name) for each in table.columns]
        rows = connection.execution_options(yield_per=256).execute(sql.select(*columns).order_by(*order))
        for number, row in enumerate(rows.mappings(), start=1):
            where = f"{url}, table {name}, row {number}"
            yield where, {str(column): _sql_value(value, str(column), where) for column, value in row.items()}


def _sql_value(value: Any, column: str, where: str) -> Any:
    if isinstance(value, Decimal):
        return WrittenFloat(str(value))
    if isinstance(value, bytes):  # text that contains a NUL is stored as bytes where a text column refuses it
        value = value.decode(errors="surrogateescape")
    return cell_value(value, column, where) if isinstance(value, str) else value
