"""A workflow: a function that talks to the model, with the tools and instructions that its prompts show."""

import copy
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from rlcore.core.errors import UserError

Function = Callable[..., Any]


@dataclass(frozen=True)
class Workflow:
    function: Function
    tools: list[dict[str, Any]] = field(default_factory=list)
    instructions: str = ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def __name__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @classmethod
    def of(cls, function: Function) -> "Workflow":
        """A `functools.partial` of a decorated workflow keeps its tools and instructions."""
        if isinstance(function, partial) and isinstance(inner := function.func, Workflow):
            return replace(inner, function=partial(inner.function, *function.args, **function.keywords))
        return function if isinstance(function, Workflow) else cls(function)

    @cached_property
    def is_async(self) -> bool:
        """Also for a decorated function, and for an object with an `async def __call__`."""
        function = self.function.func if isinstance(self.function, partial) else self.function
        forms = [function, inspect.unwrap(function), type(function).__call__]
        return any(map(inspect.iscoroutinefunction, forms))

    def check(self, label: str, args: dict[str, Any]) -> None:
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            raise UserError(f"{label} must return, not yield")
        try:
            inspect.signature(self.function).bind(None, **args)
        except TypeError as error:
            raise UserError(
                f"{label} cannot be called: {error}; it must take the episode as its first argument, and every "
                "argument in the workflow's args"
            ) from None


def workflow(
    *, tools: Sequence[dict[str, Any] | Callable[..., Any]] = (), instructions: str = ""
) -> Callable[[Function], Workflow]:
    """A decorator that gives a workflow tools, or instructions for the model.

    :param tools: each is a JSON schema, or a function with type hints and a Google-style docstring.
    :param instructions: text that is added to the system message.
    """
    schemas = [schema_of(tool) for tool in tools]
    return lambda function: Workflow(function, schemas, instructions)


def schema_of(tool: dict[str, Any] | Callable[..., Any]) -> dict[str, Any]:
    if callable(tool):
        from transformers.utils import get_json_schema

        return dict(get_json_schema(tool))
    schema: dict[str, Any] = tool if "function" in tool else {"type": "function", "function": tool}
    if not isinstance(schema["function"].get("name"), str):
        raise ValueError(f"a tool's schema needs a name, and this has none: {json.dumps(tool):.200}")
    return copy.deepcopy(schema)
