"""Looking keys up in the schema."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import is_dataclass
from functools import cache, reduce
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError, suggest

hints_of: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


@cache
def all_keys(block: Any = Recipe, prefix: str = "") -> tuple[str, ...]:
    """The dotted name of every setting."""
    keys: list[str] = []
    for name, hint in hints_of(block).items():
        is_block = is_dataclass(hint)
        keys += all_keys(hint, f"{prefix}{name}.") if is_block else [prefix + name]
    return tuple(keys)


def settings_of(block: Any, prefix: str = "") -> dict[str, Any]:
    """Every value by its dotted key, also those of named sets and reward parts."""
    settings: dict[str, Any] = {}
    for name, value in (block if isinstance(block, dict) else vars(block)).items():
        if is_dataclass(value) or (isinstance(value, dict) and any(map(is_dataclass, value.values()))):
            settings |= settings_of(value, f"{prefix}{name}.")
        elif value != {}:
            settings[prefix + name] = value
    return settings


def keys_in(block: str, *but: str) -> list[str]:
    return [key for key in all_keys() if key.startswith(f"{block}.") and key.removeprefix(f"{block}.") not in but]


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested dicts, by their dotted keys. An empty dict is a value."""
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def value_of(recipe: Recipe, key: str) -> Any:
    return reduce(lambda at, name: at[name] if isinstance(at, dict) else getattr(at, name), key.split("."), recipe)


def is_within(key: str, blocks: Iterable[str]) -> bool:
    """`blocks` holds keys, or whole blocks of them."""
    return any(f"{key}.".startswith(f"{block}.") for block in blocks)


def as_typed(value: Any) -> str:
    return {"None": "null", "True": "true", "False": "false"}.get(str(value), str(value))


def type_of(path: Sequence[str]) -> Any:
    """The declared type of a key. An unknown key is the user's mistake."""
    hint: Any = Recipe
    for depth, name in enumerate(path):
        parent = "".join(f"{part}." for part in path[:depth])
        if get_origin(hint) is dict:
            hint = get_args(hint)[1]
        elif is_dataclass(hint) and name in hints_of(hint):
            hint = hints_of(hint)[name]
        elif is_dataclass(hint):
            raise UserError(f"unknown key {'.'.join(path)}; {_advice(path, depth, hint, parent)}")
        elif hint is not Any:
            raise UserError(f"unknown key {'.'.join(path)}; {parent[:-1]} is a single setting")
    return hint


def _advice(path: Sequence[str], depth: int, block: Any, parent: str) -> str:
    if "." in path[depth]:
        return f"in a file, nest it: {path[depth].replace('.', ': {')}: ...{'}' * path[depth].count('.')}"
    if path[-1] in ("top_p", "top_k", "min_p"):
        return "training samples from the whole distribution, so that the trainer's log-probs describe it"
    misplaced = [key for key in all_keys() if key.rpartition(".")[2] == path[-1]]
    if misplaced:
        return suggest(".".join(path), misplaced)
    # Compare without the shared parent, which would make any two keys look alike.
    below = all_keys(block) if len(path) > depth + 1 else hints_of(block)
    return suggest(".".join(path[depth:]), below).replace("did you mean ", f"did you mean {parent}")


def allows_null(hint: Any) -> bool:
    return hint is Any or (isinstance(hint, UnionType) and NoneType in get_args(hint))


def without_null(hint: Any) -> Any:
    return get_args(hint)[0] if isinstance(hint, UnionType) else hint


def named_block(hint: Any) -> Any:
    """For a setting that holds sets or a reward's parts, the class of each. Else None."""
    return item if get_origin(hint) is dict and is_dataclass(item := get_args(hint)[1]) else None
