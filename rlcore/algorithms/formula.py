"""An estimator, a policy loss or a priority: a plain function, built in or the user's, that is called by keyword."""

import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from rlcore.core.errors import RunError, UserError, suggest
from rlcore.core.user_code import load_function, users_traceback


class Formula:
    """The function gets only the inputs and settings that it names, so its signature says what a run must provide."""

    def __init__(
        self,
        key: str,
        name: str,
        builtins: Mapping[str, Callable[..., Any]],
        inputs: Collection[str],
        settings: Mapping[str, Any],
        folder: Path | None = None,
    ) -> None:
        self.name, self.label, self.is_builtin = name, f"{key}={name}", ":" not in name
        if self.is_builtin and name not in builtins:
            raise UserError(f"{self.label} is neither built in nor file.py:function; {suggest(name, builtins)}")
        self._function = builtins[name] if self.is_builtin else load_function(name, key, folder)
        signature = inspect.signature(self._function)
        self.names = frozenset(signature.parameters)
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self._settings = {name: value for name, value in settings.items() if self.takes(name)}
        try:
            signature.bind(**dict.fromkeys(filter(self.takes, inputs)), **self._settings)
        except TypeError as error:
            offer, block = ", ".join([*inputs, *settings]), key.partition(".")[0]
            raise UserError(f"{self.label} cannot be called: {error}; it may name {offer}, or {block}.args") from None

    def takes(self, name: str) -> bool:
        return self._takes_all or name in self.names

    def __call__(self, inputs: Mapping[str, Any]) -> Any:
        try:
            return self._function(**{name: inputs[name] for name in filter(self.takes, inputs)}, **self._settings)
        except Exception as error:
            if self.is_builtin:
                raise
            raise RunError(f"{self.label} failed:\n{users_traceback(error)}") from None
