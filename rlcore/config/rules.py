"""Conditions on recipe values, attached to the schema's fields."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Rule:
    holds: Callable[[Any], bool]
    demand: str  # completes "<key>=<value> ..."
    choices: tuple[str, ...] = ()


def setting(default: Any, *rules: Rule, basic: bool = False) -> Any:
    """A schema field. The rules apply to its value, or to each item of a list; never to null.

    `basic` puts it in the studio's beginner view.
    """
    metadata = {"rules": rules, "basic": basic}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def at_least(low: float) -> Rule:
    return Rule(lambda value: value >= low, f"must be at least {low}")


def at_most(high: float) -> Rule:
    return Rule(lambda value: value <= high, f"must be at most {high}")


def above(low: float) -> Rule:
    return Rule(lambda value: value > low, f"must be above {low}")


def below(high: float) -> Rule:
    return Rule(lambda value: value < high, f"must be below {high}")


def one_of(*choices: str) -> Rule:
    return Rule(lambda value: value in choices, f"must be one of: {', '.join(choices)}", choices)


NO_CONTROL_CHARACTERS = Rule(
    lambda text: not set(text) & set("\0\a\b\f\v\x1b"),
    r"holds a control character; in YAML, put text such as \boxed or \frac in single quotes, not double ones",
)
NOT_EMPTY = Rule(lambda value: value != "", "must not be empty")
