"""Rows that Arrow stores: Parquet files, `save_to_disk` folders and the hub's data sets. They keep their types."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlcore.config.schema.tasks import Location
from rlcore.core.errors import UserError, blamed_on, first_line, suggest
from rlcore.data.hub_sets import commit_of_data_set, load_from_hub
from rlcore.data.rows import Row, Rows, numbered
from rlcore.formats.hub import Repository, not_fetched

_FOR_THE_TEMPLATE = ("tools", "functions", "chat_template_kwargs", "tool_calls", "function_call")


def read_parquet(path: Path) -> Rows:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=256, use_threads=False)
            yield from _rows((row for each in batches for row in each.to_pylist(maps_as_pydicts="lossy")), str(path))
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {first_line(error)}") from None


def is_saved_data_set(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("state.json", "dataset_dict.json"))


def read_data_set(config: Location, key: str, usual_split: str | None) -> Rows:
    """A `save_to_disk` folder, a name on the hub, or a clone of one."""
    import datasets

    path, is_saved = str(config.path), is_saved_data_set(Path(str(config.path)))
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a call to a server that holds no data
    if is_saved and config.subset:
        raise UserError(f"{key}.subset={config.subset} has no effect: {path} has no subsets")
    repository, commit = None if Path(path).is_dir() else Repository(path, config.revision, is_data_set=True), None
    if repository:
        with blamed_on(f"{key}.path"):
            commit = commit_of_data_set(repository)
    try:
        if repository:
            found = load_from_hub(path, config.subset, commit)
        else:
            found = datasets.load_from_disk(path) if is_saved else datasets.load_dataset(path, config.subset)
    except Exception as error:  # it passes on the errors of Arrow, the hub client and its HTTP library
        if "Config name is missing" in str(error):
            choices = str(error).partition("configs:")[2].partition("\n")[0]
            raise UserError(f"{key}.path={path} has several subsets; set {key}.subset to one of{choices}") from None
        if repository:
            raise UserError(f"{key}.path: {not_fetched(repository, error)}") from None
        raise UserError(f"{key}.path={path} cannot be read: {first_line(error)}") from None
    if not isinstance(found, dict):
        if config.split:
            raise UserError(f"{key}.split={config.split} has no effect: {path} has no splits")
        return _rows(found, path)
    split = config.split or (next(iter(found)) if len(found) == 1 else usual_split)
    if split not in found:
        advice = suggest(config.split, found) if config.split else f"set {key}.split to one of: {', '.join(found)}"
        raise UserError(f"{key}.path={path} has {f'no split {split}' if config.split else 'several splits'}; {advice}")
    return _rows(found[split], f"{path}, split {split}")


def _rows(rows: Iterable[Row], name: str) -> Rows:
    return numbered(map(_without_padding, rows), name)


def _without_padding(value: Any, is_shown: bool = False) -> Any:
    """Arrow gives each dict of a column the keys of all of them, as nulls. A template would write those out.

    A reward's columns keep theirs, as they do in verl and TRL.
    """
    if isinstance(value, dict):
        kept = (name for name, item in value.items() if item is not None or not is_shown)
        return {name: _without_padding(value[name], is_shown or name in _FOR_THE_TEMPLATE) for name in kept}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return [_without_padding(item, is_shown) for item in value] if is_nested else value
