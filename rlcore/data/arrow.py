"""Rows that Arrow stores: Parquet files, `save_to_disk` folders and the Hub's data sets. They keep their types."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import dataset_info, errors, hf_hub_download
from huggingface_hub.constants import REPOCARD_NAME

from rlcore.config.schema.tasks import Location
from rlcore.core.errors import UserError, blamed_on, first_line, suggest
from rlcore.data.rows import TEMPLATE_COLUMNS, Row, Rows, Source, numbered
from rlcore.formats.hub import Repository, fetching, not_fetched

_FOR_THE_TEMPLATE = (*TEMPLATE_COLUMNS, "tool_calls", "function_call")


def read_parquet(path: Path) -> Rows:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=256, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
            yield from _rows(rows, file.schema_arrow, str(path))
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {first_line(error)}") from None


def is_saved_data_set(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("state.json", "dataset_dict.json"))


def open_data_set(config: Location, key: str, usual_split: str | None) -> Source:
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
            found = _load_from_hub(path, config.subset, commit)
        else:
            found = datasets.load_from_disk(path) if is_saved else datasets.load_dataset(path, config.subset)
    except Exception as error:  # it passes on the errors of Arrow, the hub client and its HTTP library
        if isinstance(error, ValueError) and not config.subset and (names := _subsets_to_choose_from(path, commit)):
            raise UserError(f"{key}.path={path} has several subsets; set {key}.subset to one of {names}") from None
        if repository:
            raise UserError(f"{key}.path: {not_fetched(repository, error)}") from None
        raise UserError(f"{key}.path={path} cannot be read: {first_line(error)}") from None
    if not isinstance(found, dict):
        if config.split:
            raise UserError(f"{key}.split={config.split} has no effect: {path} has no splits")
        return _source(found, path)
    split = config.split or (next(iter(found)) if len(found) == 1 else usual_split)
    if split not in found:
        advice = suggest(config.split, found) if config.split else f"set {key}.split to one of: {', '.join(found)}"
        raise UserError(f"{key}.path={path} has {f'no split {split}' if config.split else 'several splits'}; {advice}")
    return _source(found[split], f"{path}, split {split}")


def _subsets_to_choose_from(path: str, commit: str | None) -> list[str]:
    """Empty unless the data set has several subsets and no default one."""
    import datasets

    with suppress(Exception):  # the caller reports the error that it already has
        names: list[str] = datasets.get_dataset_config_names(path, commit)
        if len(names) > 1 and datasets.get_dataset_default_config_name(path, commit) is None:
            return names
    return []


def _source(data_set: Any, name: str) -> Source:
    """Wherever the data set has come from, the library reads it from Arrow files, or else holds it in memory."""
    files = [Path(entry["filename"]) for entry in data_set.cache_files]
    settings = [name, len(data_set), data_set.features, data_set.format]
    return Source(_rows(data_set, data_set.data.schema, name), files, settings)


def _rows(rows: Iterable[Row], schema: Any, name: str) -> Rows:
    """Walking each row costs as much as reading it, so that is skipped where the schema shows that it is needless."""
    columns = " ".join(f"{column.name} {column.type}" for column in schema)
    may_be_padded = any(word in columns for word in (*_FOR_THE_TEMPLATE, "map<", "extension<"))
    return numbered(map(_without_padding, rows) if may_be_padded else rows, name)


def _without_padding(value: Any, is_shown: bool = False) -> Any:
    """Removes the nulls with which Arrow gives each dict in a column the keys of all the others.

    It does so only in the parts that a template would write out. A reward's columns keep theirs, as in verl and TRL.
    """
    if isinstance(value, dict):
        kept = (name for name, item in value.items() if item is not None or not is_shown)
        return {name: _without_padding(value[name], is_shown or name in _FOR_THE_TEMPLATE) for name in kept}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return [_without_padding(item, is_shown) for item in value] if is_nested else value


def commit_of_data_set(repository: Repository) -> str | None:
    """None if the Hub is out of reach, and no revision is asked for: the `datasets` library may still have a copy."""
    name, revision = repository.name, repository.revision
    with fetching(repository):
        try:  # by way of a file, because the cache then remembers the commit for a start without a network
            return Path(hf_hub_download(name, REPOCARD_NAME, repo_type="dataset", revision=revision)).parent.name
        except errors.RemoteEntryNotFoundError:
            return dataset_info(name, revision=revision).sha
        except errors.LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 403:
                raise
            if not revision:
                return None
            if re.fullmatch(r"[0-9a-f]{40}", revision):
                return revision
            raise


def _load_from_hub(name: str, subset: str | None, commit: str | None) -> Any:
    """The data set's splits, by name."""
    import datasets
    from datasets.packaged_modules.cache.cache import Cache

    builder = datasets.load_dataset_builder(name, subset, revision=commit)
    if commit and isinstance(builder, Cache):  # without the Hub, the library takes its newest copy, of any commit
        config, version = Path(builder.cache_dir).parts[-3:-1]
        if not Path(builder.cache_dir).with_name(commit).is_dir():
            raise ConnectionError("the data set is cached only at another commit")
        builder = Cache(
            repo_id=name, dataset_name=builder.dataset_name, config_name=config, version=version, hash=commit
        )
    builder.download_and_prepare()
    return builder.as_dataset()
