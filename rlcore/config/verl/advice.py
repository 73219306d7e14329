"""Looking verl's keys up in the table, and wording the answer."""

import re
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase

from rlcore.config.keys import allows_null, type_of
from rlcore.config.verl.table import ROWS, VERSION, Row
from rlcore.core.errors import UserError

_PARENT = "actor_rollout_ref."
_UNLISTED = Row(f"{_PARENT}*", note=f"It is not among the keys of verl {VERSION} that rlcore knows.")
_MOST_NAMES = 4  # on one line


def full_name(name: str) -> str:
    return _PARENT + name if name.startswith(("actor.", "ref.", "rollout.", "model.")) else name


_BY_NAME = {full_name(name): row for row in [*ROWS, _UNLISTED] for name in row.names.split()}


def row_of(key: str) -> Row | None:
    """`rollout.n` is understood without its parent. Patterns are not, or they would take rlcore's typos for verl's."""
    by_pattern = (row for name, row in _BY_NAME.items() if "*" in name and fnmatchcase(key, name))
    return _BY_NAME.get(full_name(key)) or next(by_pattern, None)


def overrides_for(key: str, given: Mapping[str, str]) -> str | None:
    """What to write for one of the `given` keys: empty if nothing is needed, and None if that cannot be told."""
    values = {full_name(name): _plain(value) for name, value in given.items() if value and "${" not in value}
    row, value = row_of(key), values.get(full_name(key))
    if row is None or value is None:
        return None
    if values.get(full_name(row.switch)) == "false":
        return ""
    if value in row.values:
        return row.values[value]
    if value == "null" and row.convert and not allows_null(type_of(row.keys.split()[0])):
        return ""  # verl's complete configs write null for whatever is not set
    with suppress(KeyError, ValueError, ZeroDivisionError):  # a key that it depends on is not given, or is no number
        if row.convert and (converted := row.convert(value, values)) is not None:
            return f"{row.keys.split()[0]}={converted}"
    return None


def _plain(value: str) -> str:
    """Hydra's users quote text, and write True and False."""
    value = re.sub(r"""^(['"])(.*)\1$""", r"\2", value)
    return value.lower() if value.lower() in ("true", "false", "null") else value


def verl_error(given: Mapping[str, str]) -> UserError | None:
    """One answer for all of verl's keys among `given`, which holds keys that no recipe has, and their values."""
    keys_by_answer: dict[tuple[str, str], list[str]] = {}
    for key in given:
        if row := row_of(key):
            keys_by_answer.setdefault((row.names, _answer(key, row, given)), []).append(key)
    lines = [f"{_listed(keys)}: {answer}" for (_, answer), keys in keys_by_answer.items()]
    if not lines:
        return None
    count = sum(map(len, keys_by_answer.values()))
    head = f"{count} keys are verl's" if count > 1 else "this key is verl's"
    return UserError("\n  ".join([f"{head}, not rlcore's (docs/migrating.md ports a whole script):", *lines]))


def _answer(key: str, row: Row, given: Mapping[str, str]) -> str:
    overrides, value, note = overrides_for(key, given), given[key], row.note.replace("`", "")
    if not row.keys:
        return f"no counterpart. {note}"
    if overrides == "":
        return "leave it out; this value needs no setting."
    if overrides is None and row.values and not row.convert and value and "${" not in value:
        return f"rlcore has nothing for the value {value}; see {' or '.join(row.keys.split())}. {note}".rstrip()
    return f"use {overrides or ' or '.join(row.keys.split())}. {note}".rstrip()


def _listed(keys: list[str]) -> str:
    return ", ".join(keys) if len(keys) <= _MOST_NAMES else f"{keys[0]} and {len(keys) - 1} similar keys"
