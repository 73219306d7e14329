"""Reading config.json so that every field is mapped, declared irrelevant, or refused."""

from collections.abc import Iterable
from typing import Any, TypeVar

from rlcore.core.errors import UserError

Value = TypeVar("Value", int, float, bool, str, list[Any], dict[str, Any])


class ConfigFields:
    """It remembers which fields no one has read. A field that is null needs no reading."""

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self._values, self.where = dict(values), where
        self._read: set[str] = set()
        self._blocks: list[ConfigFields] = []

    def assume(self, **defaults: Any) -> None:
        """The values that the family's format gives to absent fields. A null in the file stays."""
        self._values = defaults | self._values

    def take(self, name: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default, the field is required. Numbers must be positive."""
        value = self.optional(name, kind)
        if value is not None:
            return value
        if default is None:
            raise UserError(f"{self.where} lacks the field {name}")
        return default

    def optional(self, name: str, kind: type[Value]) -> Value | None:
        value = self._get(name)
        if value is None:
            return None
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (kind is not bool and isinstance(value, int | float) and not value > 0):
            wanted = f"a positive {kind.__name__}" if kind in (int, float) else f"a {kind.__name__}"
            raise UserError(f"{self.where}: {name}={value!r} must be {wanted}")
        return value

    def count(self, name: str) -> int:
        """A required number that may be 0."""
        return 0 if self._get(name) == 0 else self.take(name, int)

    def token_id(self, name: str, vocab: int) -> int | None:
        """Older configs count from the end, with -1."""
        value = self._get(name)
        if value is not None and not (type(value) is int and -vocab <= value < vocab):
            raise UserError(f"{self.where}: {name}={value!r} is not one of the model's {vocab} token ids")
        return None if value is None else value % vocab

    def block(self, name: str) -> "ConfigFields":
        """The fields of a nested config, which must all be read too."""
        self._blocks.append(ConfigFields(self.take(name, dict), f"{self.where}, {name}"))
        return self._blocks[-1]

    def require(self, name: str, supported: object) -> None:
        """For a field that may be absent or have one value."""
        value = self._get(name)
        if value not in (None, supported):
            raise UserError(f"{self.where}: {name}={value!r} is not supported; only {supported!r} is")

    def ignore(self, names: Iterable[str]) -> None:
        """Here, and in the blocks taken so far."""
        names = list(names)
        self._read.update(names)
        for block in self._blocks:
            block.ignore(names)

    def left(self) -> list[str]:
        own = [name for name, value in self._values.items() if value is not None and name not in self._read]
        return own + [name for block in self._blocks for name in block.left()]

    def _get(self, name: str) -> Any:
        self._read.add(name)
        return self._values.get(name)
