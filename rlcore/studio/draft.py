"""A recipe in the making: the values that the user has stated, by their dotted keys."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from rlcore.config.compose import SHIPPED, Upload, compose_values, escape, find_recipe, parse_value, shipped_recipes
from rlcore.config.keys import Entry, as_typed, entries_of, is_within, type_of, unknown_key
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError, first_line

LITERAL_DOLLAR = "if you mean the characters ${ and no reference, write \\${"
_PLAN_COMMENT = re.compile(r"^#.*\brlcore plan .*--devices[ =]([1-9]\d{0,3}) +--memory[ =]([1-9]\d{0,2})\b", re.M)


@dataclass
class Draft:
    # As a file holds them: `${...}` is a reference. It stays one, so no secret of the environment is saved.
    values: dict[str, Any] = field(default_factory=dict)
    blocks: list[str] = field(default_factory=list)  # the sets and reward parts, which may have no value yet
    typed: dict[str, str] = field(default_factory=dict)  # the text of each field that the user has edited
    unreadable: dict[str, str] = field(default_factory=dict)  # why such a text is no value
    # What the Memory tab plans for. They are no keys of a recipe, so a file has them in a comment.
    gpus: int | None = None
    gpu_gib: int = 80

    @classmethod
    def of(cls, recipe: str | Upload) -> "Draft":
        """From a file, a shipped name or an upload, with its `defaults` merged in."""
        draft, values = cls(), compose_values(recipe, [], resolve=False)
        draft._take(values, Recipe, "", OmegaConf.create(values))
        content = recipe.content if isinstance(recipe, Upload) else find_recipe(recipe).read_bytes()
        if planned := _planned_for(content.decode()):
            draft.gpus, draft.gpu_gib = int(planned[1]), int(planned[2])
        return draft

    def _take(self, values: Any, block: Any, prefix: str, tree: DictConfig) -> None:
        entries = entries_of(block)
        for name, value in _as_block(values, prefix[:-1], tree).items():
            if name not in entries:
                raise unknown_key(prefix.split(".")[:-1], [str(name)], block)
            entry, key = entries[name], prefix + name
            if entry.is_block:
                self._take(value, entry.hint, f"{key}.", tree)
            elif entry.named_block:
                for label, own in _as_block(value, key, tree).items():
                    if own is not None:
                        self._take(own, entry.named_block, f"{self.add(key, str(label))}.", tree)
            elif (key, value) != ("data.path", MISSING):  # `data.sets` can take its place
                self.values[key] = value

    def add(self, parent: str, name: str) -> str:
        if not re.fullmatch(r"[\w-]+", name):
            raise UserError(f"{parent}: the name {name!r} must be letters, digits, _ and -")
        if (key := f"{parent}.{name}") in self.blocks:
            raise UserError(f"{parent} already has {name}")
        self.blocks.append(key)
        return key

    def remove(self, block: str) -> None:
        self.blocks = [key for key in self.blocks if not is_within(key, [block])]
        for by_key in (self.values, self.typed, self.unreadable):
            for key in [key for key in by_key if is_within(key, [block])]:
                del by_key[key]

    def blocks_in(self, parent: str) -> list[str]:
        return [key for key in self.blocks if key.rpartition(".")[0] == parent]

    def text(self, key: str) -> str:
        """What the key's field holds."""
        if key in self.typed:
            return self.typed[key]
        return "" if self.values.get(key, MISSING) == MISSING else as_text(self.values[key])

    def type_in(self, key: str, text: str) -> None:
        """An empty text restores the default. One that is no value is kept as text, so that nothing typed is lost."""
        self.typed[key] = text
        self.values.pop(key, None)
        self.unreadable.pop(key, None)
        if text:
            try:
                self.values[key] = _value_in(key, text)
            except UserError as error:
                self.values[key], self.unreadable[key] = escape(text), str(error)

    def settings(self, block: Any = Recipe, prefix: str = "") -> Iterator[tuple[str, Entry]]:
        """Every setting that this draft could state, in the schema's order."""
        for entry in entries_of(block).values():
            key = prefix + entry.name
            if entry.is_block:
                yield from self.settings(entry.hint, f"{key}.")
            elif entry.named_block:
                for own in self.blocks_in(key):
                    yield from self.settings(entry.named_block, f"{own}.")
            else:
                yield key, entry

    def nested(self) -> dict[str, Any]:
        """What its file would hold."""
        tree: dict[str, Any] = {}
        stated = [(key, self.values[key]) for key, _ in self.settings() if key in self.values]
        stated += [(block, {}) for block in self.blocks]
        for key, value in stated:
            *parents, name = key.split(".")
            at = tree
            for parent in parents:
                at = at.setdefault(parent, {})
            at.setdefault(name, value)
        return {name: tree[name] for name in entries_of() if name in tree}

    def plan_comment(self, file_name: str) -> str:
        """The line from which `Draft.of` learns the GPUs again."""
        return f"# rlcore plan {file_name} --devices {self.gpus} --memory {self.gpu_gib}\n" if self.gpus else ""


def as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value if isinstance(value, str) else as_typed(value)


def _value_in(key: str, text: str) -> Any:
    try:
        value = parse_value(key, text, type_of(key), references=True)
        OmegaConf.create({"value": value})  # it refuses a reference that is not well formed
    except GrammarParseError:
        raise UserError(f"{key} has a ${{...}} that is unfinished or not valid; {LITERAL_DOLLAR}") from None
    except Exception as error:  # YAML's constructors can raise nearly anything
        raise error if isinstance(error, UserError) else UserError(f"{key} is not valid: {first_line(error)}") from None
    if value == MISSING:
        raise UserError(f"{key}: {MISSING} stands for a value that is missing; type the value, or clear the field")
    return value


def _as_block(value: Any, key: str, tree: DictConfig) -> dict[Any, Any]:
    """A reference to a whole block, such as `optim: ${critic.optim}`, becomes a reference for each key in it."""
    if isinstance(value, str) and (reference := re.fullmatch(r"\$\{(\.*)([\w.-]+)\}", value)):
        try:
            target = OmegaConf.select(tree, key)
        except OmegaConfBaseException as error:
            raise UserError(f"{key}={value}: {first_line(error)}") from None
        if isinstance(target, DictConfig):
            path = (f"{reference[1]}." if reference[1] else "") + reference[2]  # a relative one starts a level deeper
            return {name: f"${{{path}.{name!s}}}" for name in target}
    if not isinstance(value, dict | None):
        raise UserError(f"{key}={value!r:.80} must be a block of keys")
    return value or {}


def _planned_for(text: str) -> re.Match[str] | None:
    """The `rlcore plan` command in a recipe's comments, or else in those of a shipped recipe that it builds on."""
    own: Any = OmegaConf.to_container(OmegaConf.create(text))
    bases = [name for name in own.get("defaults") or [] if name in shipped_recipes()]
    texts = [text, *((SHIPPED / f"{name}.yaml").read_text(encoding="utf-8") for name in reversed(bases))]
    return next(filter(None, map(_PLAN_COMMENT.search, texts)), None)
