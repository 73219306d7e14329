"""From plain nested values to a `Recipe`.

cattrs builds the blocks, and finds unknown keys and wrong types. Its own hooks would convert anything, such as `no`
into the text "False", so those here are strict, and its errors are reworded to name the key and the remedy.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, get_origin

from cattrs import ClassValidationError, Converter, ForbiddenExtraKeysError, IterableValidationError
from cattrs.cols import list_structure_factory, mapping_structure_factory
from cattrs.gen import make_dict_structure_fn
from omegaconf import MISSING

from rlcore.config.keys import leaves, named_block, type_of, unknown_key
from rlcore.config.schema import Recipe
from rlcore.config.schema.learning import ALGORITHM_DEFAULTS
from rlcore.config.schema.tasks import DataConfig, Filters, Location
from rlcore.core.errors import UserError

Hook = Callable[[Any, Any], Any]
_converter = Converter()


def structured(value: Any, key: str = "") -> Any:
    """`value` as the type of `key`; without a key, as a whole recipe. What is not stated has the field's default."""
    for name, own in leaves({key: value} if key else value):
        if own == MISSING:
            raise required(name)
    try:
        return _converter.structure(value, type_of(key) if key else Recipe)
    except (ClassValidationError, IterableValidationError, _Refused) as error:
        raise _reworded(error, key.split(".") if key else []) from None


def required(key: str) -> UserError:
    return UserError(f"{key} is required; set it in the recipe, or add {key}=...")


def with_algorithm_defaults(values: dict[str, Any]) -> dict[str, Any]:
    return _merged(ALGORITHM_DEFAULTS.get(values.get("algorithm", {}).get("name"), {}), values)


@cache
def defaults_of(algorithm: str) -> Recipe:
    return structured(with_algorithm_defaults({"algorithm": {"name": algorithm}}))


def inherited_by_sets(block: str) -> set[str]:
    """What each of `data.sets` or `eval.sets` takes from `data`, unless it has its own: how rows are rendered."""
    own = fields(Location) + fields(Filters) if block == "eval" else fields(Location)
    return {field.name for field in fields(DataConfig)} - {field.name for field in own}


def _merged(defaults: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    blocks = {name: _merged(own, stated.get(name) or {}) for name, own in defaults.items() if isinstance(own, dict)}
    return defaults | stated | blocks


class _Refused(Exception):
    """Its message follows the key, which only cattrs knows at this point."""

    @classmethod
    def value(cls, value: Any, demand: str) -> "_Refused":
        return cls(f"={'null' if value is None else repr(value)} must be {demand}")


def _reworded(error: BaseException, path: list[str]) -> UserError:
    """cattrs reports a tree of errors, and the user gets the first."""
    if isinstance(error, ForbiddenExtraKeysError):
        return unknown_key(path, [min(error.extra_fields)], error.cl)
    if isinstance(error, ClassValidationError | IterableValidationError):
        of_items, of_the_whole = error.group_exceptions()
        if of_the_whole:
            return _reworded(of_the_whole[0], path)
        cause, note = of_items[0]
        name = getattr(note, "name", None) or note.index
        return _reworded(cause, [*path, name] if isinstance(name, str) else path)  # a list's item has no key
    key = ".".join(path)
    example = f", such as {key}.{fields(hint)[0].name}" if is_dataclass(hint := type_of(key)) else ""
    return UserError(f"{key}{error}{example}")


@_converter.register_structure_hook
def _flag(value: Any, _: Any) -> bool:
    if not isinstance(value, bool):
        raise _Refused.value(value, "true or false")
    return value


@_converter.register_structure_hook
def _text(value: Any, _: Any) -> str:
    if not isinstance(value, str):
        raise _Refused.value(value, "text; put it in quotes")
    return value


_converter.register_structure_hook(bool | str, lambda value, _: _flag(value, _) if type(value) is int else value)


@_converter.register_structure_hook
def _whole_number(value: Any, _: Any) -> int:
    value = _number_in(value)
    if not (type(value) is int or (type(value) is float and value.is_integer())):
        raise _Refused.value(value, "a whole number")
    return int(value)


@_converter.register_structure_hook
def _finite_number(value: Any, _: Any) -> float:
    value = _number_in(value)
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:  # NaN fails this too
        raise _Refused.value(value, "a finite number")
    return float(value)


def _number_in(value: Any) -> Any:
    """A reference to the environment always gives text."""
    if not isinstance(value, str):
        return value
    try:
        return int(value) if value.isdecimal() else float(value)
    except ValueError:
        return value


@_converter.register_structure_hook_factory(lambda hint: get_origin(hint) is list)
def _list_hook(hint: Any) -> Hook:
    structure = list_structure_factory(hint, _converter)

    def hook(value: Any, _: Any) -> Any:
        if not isinstance(value, list):
            raise _Refused.value(value, "a list, such as [a, b]")
        return structure(value, hint)

    return hook


@_converter.register_structure_hook_factory(lambda hint: is_dataclass(hint) or get_origin(hint) is dict)
def _block_hook(hint: Any) -> Hook:
    structure: Hook
    if get_origin(hint) is dict:
        structure = mapping_structure_factory(hint, _converter)
    else:
        structure = make_dict_structure_fn(hint, _converter, _cattrs_forbid_extra_keys=True)

    def hook(value: Any, _: Any) -> Any:
        if not isinstance(value, dict | None):  # an empty section reads as null
            raise _Refused.value(value, "a block of keys")
        items = {str(name): item for name, item in (value or {}).items()}
        if named_block(hint):
            items = {name: item for name, item in items.items() if item is not None}  # null removes an inherited one
            if bad := [name for name in items if not re.fullmatch(r"[\w-]+", name)]:
                raise _Refused(f": the name {bad[0]!r} may hold only letters, digits, _ and -")
        return structure(items, hint)

    return hook
