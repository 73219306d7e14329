"""A recipe in the making: the values that the user has stated, by their dotted keys."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from omegaconf import OmegaConf

from rlcore.config.compose import compose_values, escape, has_reference, parse_value, unescape, with_texts
from rlcore.config.keys import Entry, entries_of, is_within, type_of, unknown_key
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError


class Reference(str):
    """Text of a file that holds a `${...}`. It goes back as it came, so no secret of the environment is written out."""


@dataclass
class Draft:
    values: dict[str, Any] = field(default_factory=dict)
    blocks: list[str] = field(default_factory=list)  # the sets and reward parts, which may have no value yet

    @classmethod
    def of(cls, recipe: str) -> "Draft":
        """From a file or a shipped name, with its `defaults` merged in."""
        draft = cls()
        draft._take(compose_values(recipe, [], resolve=False), Recipe, "")
        return draft

    def _take(self, values: Any, block: Any, prefix: str) -> None:
        entries = entries_of(block)
        for name, value in _as_block(values, prefix[:-1]).items():
            if name not in entries:
                raise unknown_key(prefix.split(".")[:-1], [str(name)], block)
            entry, key = entries[name], prefix + name
            if entry.is_block:
                self._take(value, entry.hint, f"{key}.")
            elif entry.named_block:
                for label, own in _as_block(value, key).items():
                    if own is not None:
                        self._take(own, entry.named_block, f"{self.add(key, str(label))}.")
            elif value != "???":
                self.values[key] = _from_file(value)

    def add(self, parent: str, name: str) -> str:
        if not re.fullmatch(r"[\w-]+", name):
            raise UserError(f"{parent}: the name {name!r} must be letters, digits, _ and -")
        if (key := f"{parent}.{name}") in self.blocks:
            raise UserError(f"{parent} already has {name}")
        self.blocks.append(key)
        return key

    def remove(self, block: str) -> None:
        self.blocks = [key for key in self.blocks if not is_within(key, [block])]
        self.values = {key: value for key, value in self.values.items() if not is_within(key, [block])}

    def blocks_in(self, parent: str) -> list[str]:
        return [key for key in self.blocks if key.rpartition(".")[0] == parent]

    def type_in(self, key: str, text: str) -> None:
        """Reads `text` as an override would. An empty one restores the default; a bad one stays, for the review."""
        self.values[key] = text
        with suppress(UserError):
            parsed = parse_value(key, text, type_of(key))
            self.values[key] = unescape(OmegaConf.to_container(parsed) if OmegaConf.is_config(parsed) else parsed)
        if not text:
            del self.values[key]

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
        stated = [(key, _for_file(self.values[key])) for key, _ in self.settings() if key in self.values]
        stated += [(block, {}) for block in self.blocks]
        for key, value in stated:
            *parents, name = key.split(".")
            at = tree
            for parent in parents:
                at = at.setdefault(parent, {})
            at.setdefault(name, value)
        return {name: tree[name] for name in entries_of() if name in tree}


def _as_block(value: Any, key: str) -> dict[Any, Any]:
    if not isinstance(value, dict | None):
        raise UserError(f"{key}={value!r:.80} must be a block of keys")
    return value or {}


def _from_file(value: Any) -> Any:
    return with_texts(value, lambda text: Reference(text) if has_reference(text) else unescape(text))


def _for_file(value: Any) -> Any:
    return with_texts(value, lambda text: str(text) if isinstance(text, Reference) else escape(text))
