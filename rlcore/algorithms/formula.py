"""An estimator, a loss, a filter and the like: a plain function, built in or the user's, that is called by keyword."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rlcore.core.errors import RunError, UserError, suggest
from rlcore.core.user_code import load_function, signature_of, users_traceback


class Formula:
    """The function gets only the inputs and settings that it names, so its signature says what a run must provide.

    A function with `**kwargs` gets all of `inputs` and `settings`, but of `on_request` only what it names. Such a name
    is the function's own, and no input, if it is among the settings or has a default other than None. So rlcore can
    offer more inputs without changing what an existing function gets.

    With `is_open`, the function may have further arguments, whose values are known only when it is called.
    """

    def __init__(
        self,
        key: str,
        name: str,
        builtins: Mapping[str, Callable[..., Any]],
        inputs: Collection[str],
        settings: Mapping[str, Any],
        folder: Path | None = None,
        *,
        on_request: Collection[str] = (),
        is_open: bool = False,
    ) -> None:
        self.name, self.label, self.is_builtin = name, f"{key}={name}", ":" not in name
        if self.is_builtin and name not in builtins:
            if not builtins:
                raise UserError(f"{self.label} must be file.py:function or package.module:function")
            raise UserError(f"{self.label} is neither built in nor file.py:function; {suggest(name, builtins)}")
        self._function = builtins[name] if self.is_builtin else load_function(name, key, folder)
        signature = signature_of(self._function)
        self._bound = self._function.keywords if isinstance(self._function, partial) else {}
        parameters = {name: each for name, each in signature.parameters.items() if name not in self._bound}
        self._parameters = parameters
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._settings = {name: value for name, value in settings.items() if self.takes(name)}
        own = {name for name in on_request if name in settings or not _may_be_input(parameters.get(name))}
        self.names = frozenset(parameters) - own
        self.inputs = (*filter(self.takes, inputs), *(name for name in on_request if name in self.names))
        self.offered = (*inputs, *(name for name in on_request if name not in settings), *settings)
        self.missing = tuple(name for name, each in parameters.items() if _is_needed(each) and name not in self.offered)
        try:
            signature.bind(**dict.fromkeys([*self.inputs, *(self.missing if is_open else ())]), **self._settings)
        except TypeError as error:
            offer, block = ", ".join(self.offered), key.partition(".")[0]
            raise UserError(
                f"{self.label} cannot be called: {error}; it can take the arguments {offer}, and any that you set in "
                f"{block}.args"
            ) from None

    def takes(self, name: str) -> bool:
        """What a `functools.partial` has bound stays as it is, so a setting of that name does not replace it."""
        return name not in self._bound and (self._takes_all or name in self._parameters)

    def __call__(self, inputs: Mapping[str, Any]) -> Any:
        try:
            return self._function(**{name: inputs[name] for name in filter(self.takes, inputs)}, **self._settings)
        except Exception as error:
            if self.is_builtin:
                raise
            raise RunError(f"{self.label} failed:\n{users_traceback(error)}") from None


def _is_needed(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


def _may_be_input(parameter: inspect.Parameter | None) -> bool:
    return parameter is not None and (_is_needed(parameter) or parameter.default is None)
