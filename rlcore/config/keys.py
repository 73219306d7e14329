"""The schema as data: looking a key up, walking over a recipe's keys, and comparing two recipes."""

import ast
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from difflib import get_close_matches
from functools import cache, reduce
from itertools import pairwise
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin

from rlcore.config.schema import Recipe
from rlcore.config.setting import Declaration, Resume
from rlcore.core.errors import UserError

_MOST_LISTED = 20  # names in a message
# What other trainers call the commonest settings. Their spelling is too far from rlcore's for a close match.
_OTHER_NAMES = {
    "learning_rate": "optim.lr",
    "batch_size": "train.prompts_per_step",
    "max_steps": "train.steps",
    "num_generations": "algorithm.group_size",
    "max_completion_length": "rollout.max_new_tokens",
    "output_dir": "run.dir",
}


@dataclass(frozen=True)
class Entry:
    """A field of the schema: a setting, a block of settings, or blocks that the user names, such as `eval.sets`."""

    owner: type
    name: str
    hint: Any
    default: Any
    declared: Declaration

    @property
    def is_block(self) -> bool:
        return _is_block(self.hint)

    @property
    def named_block(self) -> Any:
        return named_block(self.hint)

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(choice for rule in self.declared.rules for choice in rule.choices)

    @property
    def meaning(self) -> str:
        """Its docstring, in Markdown."""
        return _docstrings(self.owner).get(self.name, "")


@cache
def entries_of(block: Any = Recipe) -> dict[str, Entry]:
    entries = {}
    for field in fields(block):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        declared = field.metadata.get("declaration", Declaration())
        entries[field.name] = Entry(block, field.name, field.type, default, declared)
    return entries


@cache
def _docstrings(block: Any) -> dict[str, str]:
    """Python keeps no docstring of an attribute, so they are read from the source."""
    texts = {}
    for each in reversed(block.__mro__[:-1]):
        for field, below in pairwise(_class_bodies(inspect.getmodule(each))[each.__name__]):
            match field, below:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    texts[name] = " ".join(text.split())
    return texts


@cache
def _class_bodies(module: Any) -> dict[str, list[ast.stmt]]:
    nodes = ast.parse(inspect.getsource(module)).body
    return {node.name: node.body for node in nodes if isinstance(node, ast.ClassDef)}


@cache
def all_keys(block: Any = Recipe, prefix: str = "") -> tuple[str, ...]:
    """The dotted name of every setting."""
    keys: list[str] = []
    for name, entry in entries_of(block).items():
        keys += all_keys(entry.hint, f"{prefix}{name}.") if entry.is_block else [prefix + name]
    return tuple(keys)


def type_of(key: str) -> Any:
    """The declared type of a key. An unknown key is the user's mistake."""
    return _look_up(key)[0]


def entries_along(key: str) -> list[Entry]:
    """Those of the blocks that hold a key, from the outermost, and then its own."""
    return _look_up(key)[1]


def _look_up(key: str) -> tuple[Any, list[Entry]]:
    hint: Any = Recipe
    path, entries = key.split("."), []
    for depth, name in enumerate(path):
        if get_origin(hint) is dict:
            hint = get_args(hint)[1]
        elif _is_block(hint):
            if name not in entries_of(hint):
                raise unknown_key(path[:depth], path[depth:], hint)
            entries.append(entries_of(hint)[name])
            hint = entries[-1].hint
        elif hint is not Any:
            raise UserError(f"unknown key {key}; {'.'.join(path[:depth])} is a single setting")
    return hint, entries


def is_key(key: str) -> bool:
    try:
        _look_up(key)
    except UserError:
        return False
    return True


def unknown_key(parents: Sequence[str], rest: Sequence[str], block: Any) -> UserError:
    """`parents` lead to `block`, which lacks the first name of `rest`."""
    key, parent = ".".join([*parents, *rest]), "".join(f"{name}." for name in parents)
    # Compared without the shared parent, which would make any two keys look alike.
    nearest = get_close_matches(".".join(rest).lower(), all_keys(block) if len(rest) > 1 else entries_of(block), n=1)
    if "." in rest[0]:
        advice = f"in a file, nest it: {rest[0].replace('.', ': {')}: ...{'}' * rest[0].count('.')}"
    elif rest[-1] == "min_p":
        advice = "rlcore narrows its samples only by top_k and top_p"
    elif rest[-1] in _OTHER_NAMES and parent in ("", "train.", "optim.", "algorithm.", "rollout.", "run."):
        advice = f"did you mean {_OTHER_NAMES[rest[-1]]}?"
    elif (sets := entries_of(block).get("sets")) and rest[-1] in entries_of(sets.named_block).keys() - entries_of(
        block
    ):
        advice = f"did you mean {parent}sets.NAME.{rest[-1]}, with a NAME of your choice?"
    elif elsewhere := [other for other in all_keys() if other.rpartition(".")[2] == rest[-1]]:
        if key == rest[-1]:  # a bare name, such as lr, most likely means the key that beginners see
            elsewhere = [other for other in elsewhere if entries_along(other)[-1].declared.basic] or elsewhere
        advice = f"did you mean {get_close_matches(key, elsewhere, n=1, cutoff=0)[0]}?"
    elif nearest:
        advice = f"did you mean {parent}{nearest[0]}?"
    elif len(names := entries_of(block)) <= _MOST_LISTED:
        advice = f"{parent[:-1] or 'the top level of a recipe'} has {', '.join(names)}"
    else:
        advice = f"docs/keys.md lists the keys of {parent[:-1]}, and `rlcore train RECIPE --print-config` prints them"
    return UserError(f"unknown key {key}; {advice}")


class Setting(NamedTuple):
    """A key of one recipe, with its value."""

    key: str
    value: Any
    entry: Entry
    block: Any  # that holds it


def walk(block: Any, prefix: str = "") -> Iterator[Setting]:
    """Every key, also those of named sets and reward parts. A block comes before the keys in it."""
    for name, entry in entries_of(block.__class__).items():
        key, value = prefix + name, getattr(block, name)
        yield Setting(key, value, entry, block)
        if entry.is_block:
            yield from walk(value, f"{key}.")
        elif entry.named_block:
            for label, own in value.items():
                yield from walk(own, f"{key}.{label}.")


def settings_of(recipe: Recipe) -> dict[str, Any]:
    """Every single value by its key. An empty `args` counts as not set."""
    return {
        key: value
        for key, value, entry, _ in walk(recipe)
        if not entry.is_block and not entry.named_block and value != {}
    }


def value_of(recipe: Recipe, key: str) -> Any:
    return reduce(lambda at, name: at[name] if isinstance(at, dict) else getattr(at, name), key.split("."), recipe)


def on_resume(key: str) -> Resume:
    return next((entry.declared.resume for entry in entries_along(key) if entry.declared.resume), "guarded")


def guarded_changes(before: Recipe, now: Recipe) -> list[str]:
    """A line for each change to the model, the algorithm or the data."""
    return _changes(before, now, ("guarded", "fixed"))


def fixed_changes(before: Recipe, now: Recipe) -> list[str]:
    """A line for each change after which a checkpoint no longer fits."""
    return _changes(before, now, ("fixed",))


def _changes(before: Recipe, now: Recipe, kinds: tuple[Resume, ...]) -> list[str]:
    old, new = settings_of(before), settings_of(now)
    changed = [key for key in old | new if old.get(key) != new.get(key) and on_resume(key) in kinds]
    return [f"{key}: {as_typed(old.get(key))} -> {as_typed(new.get(key))}" for key in changed]


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested dicts, by their dotted keys. An empty dict is a value."""
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def is_within(key: str, blocks: Iterable[str]) -> bool:
    """`blocks` holds keys, or whole blocks of them."""
    return any(f"{key}.".startswith(f"{block}.") for block in blocks)


def as_typed(value: Any) -> str:
    """As one writes it in an override."""
    return {"None": "null", "True": "true", "False": "false"}.get(str(value), str(value))


def allows_null(hint: Any) -> bool:
    return hint is Any or (isinstance(hint, UnionType) and NoneType in get_args(hint))


def without_null(hint: Any) -> Any:
    return get_args(hint)[0] if isinstance(hint, UnionType) else hint


def _is_block(hint: Any) -> bool:
    return is_dataclass(hint)


def named_block(hint: Any) -> Any:
    """For a setting that holds sets or a reward's parts, the class of each. Else None."""
    return item if get_origin(hint) is dict and _is_block(item := get_args(hint)[1]) else None
