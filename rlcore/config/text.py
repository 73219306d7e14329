"""Keeping users' text literal inside OmegaConf, which reads `${...}` as a reference."""

import re
from collections.abc import Callable
from typing import Any


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested values, with each string changed."""
    if isinstance(value, dict):
        return {key: with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def escape(value: Any) -> Any:
    """OmegaConf will resolve the strings to themselves."""
    return with_texts(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", str(text)))  # it takes no subclass


def unescape(value: Any) -> Any:
    return with_texts(value, lambda text: re.sub(r"(\\*)\1\\\$\{", r"\1${", text))


def has_reference(text: str) -> bool:
    return bool(re.search(r"(?<!\\)(\\\\)*\$\{", text))
