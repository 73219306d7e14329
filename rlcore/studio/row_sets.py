"""A recipe's sets of rows, and whether their first rows have the columns that a run would read.

A run's own parsers need the model's tokenizer. This check does not, and it reports only what they are sure to refuse.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from rlcore.config.schema import Recipe
from rlcore.config.schema.tasks import DataConfig
from rlcore.config.sets import COMMAND, SetSpec, evaluation_sets, generated_sets, training_sets
from rlcore.core.errors import UserError
from rlcore.core.urls import Url
from rlcore.data import rows as usual
from rlcore.data.rows import ABSENT, Row, Source, as_chat, lookup, missing_column
from rlcore.data.sources import is_data_set_folder, is_on_the_hub, open_source, resolve_path
from rlcore.formats.database import sqlite_file
from rlcore.rewards.builtin import BUILTIN_REWARDS

ROWS_CHECKED = 100
# A key that is left at its default also finds these columns.
_ALSO_FOUND = {
    "prompt_key": (usual.INSTRUCTION, *usual.CHAT_COLUMNS),
    "answer_key": (*usual.ANSWER_COLUMNS, "output"),
    "response_key": (*usual.REPLY_COLUMNS, *usual.CHAT_COLUMNS),
}
Located = tuple[str, Row]  # a row, with its file and line
_last_read: dict[str, tuple[object, list[Located]]] = {}  # by the set's key, because a JSON list is parsed whole


@dataclass(frozen=True)
class RowSet:
    key: str  # its block in the recipe
    path_key: str
    config: DataConfig
    columns: Sequence[str]  # the settings that name the columns which it must have, such as "prompt_key"

    def rows(self) -> Iterator[Located]:
        """Wherever they are, so this may contact the Hub or a database."""
        return self._open().rows

    def why_not_read(self) -> str | None:
        """The form reads only this machine's files. For any other set, this is its note at the path."""
        config = self._resolved
        if config.loader:
            return "Your loader reads these rows, and the studio runs none of your code."
        if isinstance(config.path, Url) and not sqlite_file(config.path):
            return "Open the Data tab to read from this database."
        if is_on_the_hub(config):
            return "There is no such file here, so this is taken as a name on Hugging Face. The Data tab fetches it."
        return "Open the Data tab to read this data set." if is_data_set_folder(Path(str(config.path))) else None

    def first_rows(self) -> list[Located]:
        """They are read again only if the settings or the files have changed."""
        source = self._open()
        files = filter(None, [*source.files, sqlite_file(str(self.config.path))])
        version = self.config, [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.exists()]
        known, rows = _last_read.get(self.key, (None, []))
        if version != known:
            rows = list(islice(source.rows, ROWS_CHECKED))
            _last_read[self.key] = version, rows
        return rows

    def missing_columns(self, rows: Sequence[Located]) -> dict[str, str]:
        """A message for each setting whose column none of these rows has."""
        where, first = rows[0]
        return {
            f"{self.key}.{name}": str(missing_column(first, getattr(self.config, name), f"{self.key}.{name}", where))
            for name in self.columns
            if not any(self._has(row, name) for _, row in rows)
        }

    def _has(self, row: Row, setting: str) -> bool:
        name = getattr(self.config, setting)
        is_default = name == getattr(DataConfig, setting)
        if any(lookup(row, each) is not ABSENT for each in (name, *_ALSO_FOUND.get(setting, ()) * is_default)):
            return True
        # In supervised rows, one column can hold the whole chat: both the prompt and the reply.
        if setting == "prompt_key":
            replies = [getattr(self.config, each) for each in ("response_key", "chosen_key") if each in self.columns]
            return any(_roles(row, reply) for reply in [*replies, *usual.REPLY_COLUMNS * bool(replies)])
        return setting == "response_key" and is_default and "assistant" in _roles(row, self.config.prompt_key or "")

    def _open(self) -> Source:
        source = open_source(self._resolved, self.key)
        if odd := [file for file in source.files if file.exists() and not file.is_file()]:  # a pipe would block
            raise UserError(f"{self.path_key}: {odd[0]} is not an ordinary file")
        return source

    @property
    def _resolved(self) -> DataConfig:
        return replace(self.config, path=resolve_path(self.config.path or "", has_loader=bool(self.config.loader)))


def row_sets(recipe: Recipe) -> list[RowSet]:
    """Those that have a path."""
    supervised = ["chosen_key", "rejected_key"] if recipe.algorithm.name == "dpo" else ["response_key"]
    generated, sets = generated_sets(recipe), []
    for spec in [*training_sets(recipe), *evaluation_sets(recipe)]:
        columns = _columns_of_tasks(spec) if spec in generated else ["prompt_key", *supervised]
        sets.append(RowSet(spec.key, f"{spec.key}.path", spec.data, columns))
    if recipe.sft.steps:
        from rlcore.run.data import warm_up_block  # it imports PyTorch

        path_key = "sft.path" if recipe.sft.path else "data.path"
        sets.append(RowSet("sft", path_key, warm_up_block(recipe), ["prompt_key", "response_key"]))
    named = (replace(own, columns=[name for name in own.columns if getattr(own.config, name)]) for own in sets)
    return [own for own in named if own.config.path]


def _columns_of_tasks(spec: SetSpec) -> list[str]:
    def is_named(setting: str) -> bool:
        return bool(getattr(spec.data, setting) != getattr(DataConfig, setting))

    builtins = [BUILTIN_REWARDS[part.name] for part in spec.reward if part.name in BUILTIN_REWARDS]
    compares = any("answer" in inspect.signature(reward).parameters for reward in builtins)
    is_needed = {
        "prompt_key": spec.workflow.name != COMMAND or is_named("prompt_key"),  # a program gets the whole row
        "answer_key": spec.is_scored and (compares or is_named("answer_key")),
        "source_key": is_named("source_key"),
    }
    return [setting for setting in is_needed if is_needed[setting]]


def _roles(row: Row, name: str) -> list[str]:
    """Of the messages in that column. Empty if it holds no chat."""
    try:
        return [message["role"] for message in as_chat(lookup(row, name), name, "") or []]
    except UserError:  # no such column, or neither text nor messages
        return []
