"""From what a program passes as a recipe and its overrides to what the loader takes, and back for its functions."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rlcore.config.compose import Override, Source, escape, key_of
from rlcore.config.keys import Entry, entries_along, walk
from rlcore.config.schema import Recipe
from rlcore.core.code_snapshot import stop_using_snapshots
from rlcore.core.errors import UserError
from rlcore.core.function_objects import KEYWORDS, OBJECT, Function, Passed, Pickled, reference_to

_NUMBERED = re.compile(rf"({OBJECT}:\w*)#\d+")
_FOR_ARGS = "; give it to your function with functools.partial"


class Arguments:
    """The loader takes only what YAML can hold. So each function goes through it as a text such as `object:loss#2`.

    The number tells functions of one name apart, and from the `object:loss` of a saved recipe.
    """

    def __init__(self, source: Any, overrides: Any, functions: Mapping[str, Function | None]) -> None:
        """`functions` are the keyword arguments, which come after the overrides."""
        self._functions: dict[str, Function] = {}
        self.source = self._source(source)
        self.overrides = self._overrides(overrides)
        for keyword, function in functions.items():
            if function is not None and not callable(function):
                advice = f"to give a name instead, use the override {KEYWORDS[keyword]}"
                raise UserError(f"{keyword}={function!r:.80} must be a function; {advice}")
            self.overrides += self._overrides({KEYWORDS[keyword]: function} if function is not None else {})

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around the loader, whose messages would show the numbers."""
        try:
            yield
        except UserError as error:
            raise UserError(_NUMBERED.sub(r"\1", str(error))) from None

    @contextmanager
    def with_functions(self, recipe: Recipe) -> Iterator[Recipe]:
        """The loaded recipe with the functions in it, for a run inside the block."""
        references: dict[str, str] = {}

        def resolved(text: str, key: str, entry: Entry) -> str:
            if text in self._functions and text not in references:
                function, name = self._functions[text], _NUMBERED.sub(r"\1", text)
                references[text] = (
                    Passed.of(function, name) if entry.declared.passed == "itself" else Pickled.of(function, name, key)
                )
            return references.get(text, text)

        values: dict[str, Any] = {}
        for key, value, entry, _ in walk(recipe):
            if entry.declared.names == "code" and isinstance(value, str):
                values[key] = resolved(value, key, entry)
            elif entry.declared.names == "code" and isinstance(value, list):
                values[key] = [resolved(text, key, entry) for text in value]
        try:
            yield recipe.with_values(values)
        finally:
            stop_using_snapshots()  # or the program's own `importlib.reload` would get the run's copy of a file

    def _source(self, recipe: Any) -> Source:
        if isinstance(recipe, Mapping):
            return dict(escape(self._plain(recipe, "")))
        if not isinstance(recipe, str | os.PathLike):
            raise UserError(f"{recipe!r:.80} is not a recipe; give a file, a shipped name or a dict")
        return str(os.fspath(recipe))

    def _overrides(self, given: Any) -> list[Override]:
        if isinstance(given, Mapping):
            return [(str(key), self._plain(value, key_of((str(key), value)))) for key, value in given.items()]
        texts = several(given)
        for each in (each for each in texts if not isinstance(each, str)):
            raise UserError(f"the override {each!r:.80} must be text of the form key=value; or pass them all as a dict")
        return texts

    def _plain(self, value: Any, key: str) -> Any:
        """As YAML would give it."""
        if callable(value):
            return self._text_for(value, key)
        if isinstance(value, Mapping):
            return {str(name): self._plain(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(item, key) for item in value]
        if hasattr(value, "tolist"):  # NumPy's numbers and arrays
            return value.tolist()
        if not isinstance(value, str | int | float | os.PathLike | None):
            raise UserError(f"{key}: a recipe cannot hold {value!r:.80}{_FOR_ARGS * ('.args.' in key)}")
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def _text_for(self, function: Function, key: str) -> str:
        entry = entries_along(key)[-1]
        if entry.declared.names != "code":
            has_name = (entry.is_block or entry.named_block) and {"reward", "workflow"} & set(key.split("."))
            advice = f"; a function goes into {key}.name" if has_name else _FOR_ARGS * (entry.name == "args")
            raise UserError(f"{key} cannot hold the function {reference_to(function).partition(':')[2]}{advice}")
        if entry.declared.passed == "never":
            raise UserError(f"{key} must be file.py:function, since every command that reads the model needs it")
        known = (text for text, each in self._functions.items() if each is function)
        text = next(known, f"{reference_to(function)}#{len(self._functions)}")
        self._functions[text] = function
        return text


def several(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | int | os.PathLike) else list(items)
