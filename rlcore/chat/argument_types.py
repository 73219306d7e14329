"""The values of arguments that a model writes as plain text, where only the tool's schema tells "7" from 7."""

import ast
import json
from contextlib import suppress
from typing import Any

_TYPE_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_PYTHON_CHARACTERS = 20_000  # Python's parser does not take linear time on every text
_MAX_SCHEMA_DEPTH = 8  # a schema may refer to itself


def typed_arguments(name: str, written: dict[str, str], tools: list[dict[str, Any]]) -> dict[str, Any]:
    """A value that does not fit its schema stays text, so that the tool can tell the model what is wrong."""
    functions = (_part(tool, "function") or tool for tool in tools)
    parameters = next((_part(function, "parameters") for function in functions if function.get("name") == name), {})
    properties = _part(parameters, "properties")
    return {key: _value(text, _allowed_types(properties.get(key), parameters)) for key, text in written.items()}


def _value(text: str, allowed: set[str]) -> Any:
    """Where the schema names no type, any value but a string is taken as it reads."""
    value = text if allowed == {"string"} else _decoded(text.strip())
    if isinstance(value, float) and value.is_integer() and "integer" in allowed and "number" not in allowed:
        return int(value)
    kind = _TYPE_NAMES[type(value)]
    fits = not allowed or kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits and kind != "string" else text


def _decoded(text: str) -> Any:
    """JSON, or else Python's spelling, in which Jinja writes `True`, `None` and `['a']`; or else the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text.startswith(("[", "{", "True", "False", "None")) and len(text) <= _MAX_PYTHON_CHARACTERS:
        with suppress(ValueError, TypeError, SyntaxError, ArithmeticError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text)))
    return text


def _allowed_types(schema: Any, root: dict[str, Any], depth: int = 0) -> set[str]:
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
        return set()
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    # Public data sets of tools often give Python's name for text.
    allowed = {known for known in _TYPE_NAMES.values() if known in names} | ({"string"} if "str" in names else set())
    allowed |= {_TYPE_NAMES.get(type(option), "string") for option in _list(schema, "enum")}
    choices = [choice for key in ("anyOf", "oneOf", "allOf") for choice in _list(schema, key)]
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for step in reference.split("/")[1:]:
            target = _part(target, step)
        choices.append(target)
    allowed = allowed.union(*(_allowed_types(choice, root, depth + 1) for choice in choices))
    return allowed | {"null"} if allowed and schema.get("nullable") else allowed


def _part(schema: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(key), dict) else {}


def _list(schema: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []
