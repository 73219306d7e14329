"""The schema as data, from which the manual's reference and the studio's form are made."""

import ast
import inspect
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from itertools import pairwise
from typing import Any

from rlcore.config.keys import hints_of, named_block
from rlcore.config.rules import Rule
from rlcore.config.schema import Recipe


@dataclass(frozen=True)
class Entry:
    """A setting, a block of settings, or blocks that the user names."""

    name: str
    hint: Any
    default: Any
    meaning: str  # Markdown
    rules: tuple[Rule, ...]
    is_basic: bool

    @property
    def is_block(self) -> bool:
        return is_dataclass(self.hint)

    @property
    def named_block(self) -> Any:
        return named_block(self.hint)

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(choice for rule in self.rules for choice in rule.choices)


@cache
def entries_of(block: Any = Recipe) -> tuple[Entry, ...]:
    hints, meanings = hints_of(block), _meanings(block)
    return tuple(
        Entry(
            field.name,
            hints[field.name],
            field.default if field.default_factory is MISSING else field.default_factory(),
            meanings.get(field.name, ""),
            field.metadata.get("rules", ()),
            field.metadata.get("basic", False),
        )
        for field in fields(block)
    )


def _meanings(block: Any) -> dict[str, str]:
    """Python keeps no docstring of an attribute, so they are read from the source."""
    meanings = {}
    for each in reversed(block.__mro__[:-1]):
        for field, below in pairwise(_statements(inspect.getmodule(each))[each.__name__]):
            match field, below:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    meanings[name] = " ".join(text.split())
    return meanings


@cache
def _statements(module: Any) -> dict[str, list[ast.stmt]]:
    nodes = ast.parse(inspect.getsource(module)).body
    return {node.name: node.body for node in nodes if isinstance(node, ast.ClassDef)}
