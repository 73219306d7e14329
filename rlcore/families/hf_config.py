"""Reading config.json so that every field is mapped, declared irrelevant, or refused."""

from collections.abc import Iterable
from typing import Any, TypeVar

from rlcore.core.errors import UserError

Value = TypeVar("Value", int, float, bool, str, dict[str, Any])


class ConfigFields:
    """The fields that no one has taken yet."""

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self._left = {name: value for name, value in values.items() if value is not None}
        self.where = where

    def take(self, name: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default, the field is required. Numbers must be positive."""
        value = self._left.pop(name, default)
        if value is None:
            raise UserError(f"{self.where} lacks the field {name}")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (kind is not bool and isinstance(value, int | float) and not value > 0):
            wanted = f"a positive {kind.__name__}" if kind in (int, float) else f"a {kind.__name__}"
            raise UserError(f"{self.where}: {name}={value!r} must be {wanted}")
        return value

    def take_token_id(self, name: str, vocab: int) -> int | None:
        """Older configs count from the end, with -1."""
        value = self._left.pop(name, None)
        if value is not None and not (type(value) is int and -vocab <= value < vocab):
            raise UserError(f"{self.where}: {name}={value!r} is not one of the model's {vocab} token ids")
        return None if value is None else value % vocab

    def require(self, name: str, supported: object) -> None:
        """For a field that may be absent or have one value."""
        value = self._left.pop(name, supported)
        if value != supported:
            raise UserError(f"{self.where}: {name}={value!r} is not supported; only {supported!r} is")

    def ignore(self, names: Iterable[str]) -> None:
        for name in names:
            self._left.pop(name, None)

    def left(self) -> list[str]:
        return list(self._left)
