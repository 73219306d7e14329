"""Refusing a recipe that is small on disk but would be huge once its aliases or references are followed."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from rlcore.core.errors import UserError

MAX_DEPTH = 32
MAX_REPEATED_VALUES = 10_000
_CHARACTERS_PER_VALUE = 100
_REFERENCE = re.compile(r"\$\{(?:oc\.[\w.]+:)?\s*(\.*)([\w.\[\]-]+)")
KeyPath = tuple[str, ...]


def check_yaml(text: str, name: str) -> None:
    """It reads the parser's events, so nothing is built. Other faults are left to whoever loads the text."""
    sizes: dict[str | None, tuple[int, int]] = {}  # by anchor: its values, and its depth
    opened: list[list[Any]] = []  # each with its anchor, the values before it, and the deepest level in it
    values = repeated = 0
    for event in _events(text):
        where, depth = f"{name}, line {event.start_mark.line + 1}", len(opened)
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in opened):
                raise UserError(f"{where}: the alias *{event.anchor} stands inside what it repeats")
            size, levels = sizes.get(event.anchor, (1, 0))
            values, repeated, depth = values + size, repeated + size, depth + levels
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, values, depth := depth + 1])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = opened.pop()
            sizes[anchor] = values - before, depth - len(opened)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _size_of(event.value), 0
            values += _size_of(event.value)
        if opened:
            opened[-1][2] = max(opened[-1][2], depth)
        if depth > MAX_DEPTH:
            raise UserError(f"{where}: the values are nested more than {MAX_DEPTH} deep")
        if repeated > MAX_REPEATED_VALUES:
            raise UserError(f"{where}: the aliases repeat more than {MAX_REPEATED_VALUES:,} values")


def check_references(recipe: Any, name: str) -> None:
    """`recipe` is plain values whose ${...} references are not resolved yet."""
    nodes: dict[KeyPath, Any] = dict(_nodes(recipe, ()))
    sizes: dict[KeyPath, int] = {}

    def repeated_by(path: KeyPath) -> int:
        value = nodes[path]
        references = _REFERENCE.findall(value) if isinstance(value, str) else []
        targets = [(*path[: -len(dots)], *re.findall(r"[\w-]+", key)) for dots, key in references]
        return sum(size(target) for target in targets if target in nodes)

    def size(path: KeyPath) -> int:
        if path not in sizes:
            sizes[path] = 1  # OmegaConf reports a circle
            children = sum(size((*path, key)) for key, _ in _children(nodes[path]))
            sizes[path] = _size_of(nodes[path]) + children + repeated_by(path)
        return sizes[path]

    if sum(map(repeated_by, nodes)) > MAX_REPEATED_VALUES:
        raise UserError(f"{name}: the ${{...}} references repeat more than {MAX_REPEATED_VALUES:,} values")


def _events(text: str) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, yaml.SafeLoader)
    except yaml.YAMLError:
        return


def _size_of(value: Any) -> int:
    return 1 + len(value) // _CHARACTERS_PER_VALUE if isinstance(value, str) else 1


def _children(value: Any) -> list[tuple[str, Any]]:
    pairs = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [(str(key), item) for key, item in pairs]


def _nodes(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    yield path, value
    for key, item in _children(value):
        yield from _nodes(item, (*path, key))
