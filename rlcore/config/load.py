"""Turning a recipe into a checked `Recipe`, and back into YAML."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, is_dataclass
from typing import Any, get_args, get_origin

from omegaconf import OmegaConf

from rlcore.config.combinations import check_combinations
from rlcore.config.compose import Override, Source, compose_values, key_of
from rlcore.config.defaults import filled_in
from rlcore.config.keys import allows_null, named_block, type_of, without_null
from rlcore.config.rules import Rule
from rlcore.config.schema import Recipe
from rlcore.config.schema.models import ModelConfig
from rlcore.config.schema.tasks import DataConfig, Filters, Location
from rlcore.config.text import escape, unescape
from rlcore.core.errors import UserError
from rlcore.core.urls import Url, is_url

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text; put it in quotes",
    list: "a list, such as [a, b]",
    dict: "a block of keys",
}


def load_recipe(recipe: Source, overrides: Sequence[Override] = ()) -> Recipe:
    values = _typed(compose_values(recipe, overrides), [], Recipe)
    data = values.get("data", {})
    if not (data.get("path") or data.get("sets") or values.get("run", {}).get("mode") == "train"):
        raise _required("data.path" if values.get("model", {}).get("path") else "model.path")
    return _checked(values)


def recipe_to_plan(recipe: Source, overrides: Sequence[Override] = ()) -> Recipe:
    """For `rlcore plan`, which reads no data."""
    return _checked(_typed(compose_values(recipe, overrides), [], Recipe))


def recipe_to_evaluate(recipe: Source, overrides: Sequence[Override]) -> Recipe:
    """For `rlcore eval`. Its training data is left out; only where it has no `eval.sets`, that is what is evaluated."""
    values = _typed(compose_values(recipe, overrides), [], Recipe)
    data, evaluation = values.setdefault("data", {}), values.setdefault("eval", {})
    location = {field.name: data.pop(field.name) for field in fields(Location) if field.name in data}
    training = {"data": location} if location.get("path") else data.get("sets", {})
    stated = evaluation.get("sets", {})
    if not any(own.get("path") for own in stated.values()):  # they can only be settings for the training sets
        if not training:
            raise UserError("there is nothing to evaluate on; add eval.sets.NAME.path=FILE")
        filters = {field.name: data[field.name] for field in fields(Filters) if field.name in data}
        evaluation["sets"] = stated | {
            name: filters | _without(own, "weight") | stated.get(name, {}) for name, own in training.items()
        }
    elif changed := [key for key in map(key_of, overrides) if key[5:] in location]:
        raise UserError(f"{changed[0]} has no effect: eval reads eval.sets; add eval.sets.NAME.path=FILE")
    values["data"], values["checkpoint"] = _without(data, "sets"), {}
    values["buffer"], values["run"] = {}, _without(values.get("run", {}), "mode")
    values["rollout"] = _without(values.get("rollout", {}), "max_staleness")
    return _checked(values)


def unchecked_recipe(values: dict[str, Any]) -> Recipe:
    """For a form that is half filled in: only the types must be right."""
    return _with_defaults(_typed(unescape(values), [], Recipe))


def checked_value(key: str, value: Any, rules: Sequence[Rule]) -> Any:
    value = _typed(value, key.split("."), type_of(key.split(".")))
    _check_value(key, value, rules)
    return value


def _checked(values: dict[str, Any]) -> Recipe:
    recipe = _with_defaults(values)
    _check_rules(recipe, "")
    check_combinations(recipe)
    return recipe


def _with_defaults(values: dict[str, Any]) -> Recipe:
    for sets, inherited in _inheritance(values):
        sets |= {name: inherited | own for name, own in sets.items()}
    if "path" not in values.get("model", {}):
        raise _required("model.path")
    reward = values.get("reward", {})
    if reward.get("parts") or reward.get("model", {}).get("path"):
        reward.setdefault("name", None)  # it is added to these only when it is named
    loaded = filled_in(values)
    _hide_passwords(loaded)
    return loaded


def _hide_passwords(recipe: Recipe) -> None:
    blocks = [recipe.data, *recipe.data.sets.values(), *recipe.eval.sets.values(), recipe.sft]
    for block, name in [*((block, "path") for block in blocks), (recipe.buffer, "store")]:
        if is_url(text := (getattr(block, name) or "").strip()):
            setattr(block, name, Url.of(text))


def recipe_for_model(model: str, overrides: Sequence[str]) -> Recipe:
    """For `rlcore verify`, which reads no data. fp32 shows the smallest faults."""
    base = ["eval.sets={}", f"model.path={model}", "model.dtype=float32", "rollout.max_new_tokens=32"]
    return load_recipe("quickstart", [*base, *overrides])


def model_to_convert(model: str, overrides: Sequence[str]) -> ModelConfig:
    """For `rlcore convert`, which takes only the keys that say how to read a model."""
    known = ("config_overrides", "ignore_config_fields", "chat_template", "families", "trust_remote_code", "revision")
    for key in map(key_of, overrides):
        if not any(f"{key}.".startswith(f"model.{name}.") for name in known):
            raise UserError(f"convert does not take {key}; it takes --dtype, and model.{', model.'.join(known)}")
    return recipe_for_model(model, overrides).model


def to_yaml(recipe: Recipe) -> str:
    """Every setting but `run.dir`: running the result repeats the run in a new folder."""
    values = asdict(recipe)
    del values["run"]["dir"]
    for sets, inherited in _inheritance(values):  # spelled out, these would hide a later override of `data`
        for name, own in sets.items():
            sets[name] = {key: value for key, value in own.items() if (key, value) not in inherited.items()}
    return OmegaConf.to_yaml(escape({key: value for key, value in values.items() if value != {}}))


def _required(key: str) -> UserError:
    return UserError(f"{key} is required; set it in the recipe, or add {key}=...")


def _typed(value: Any, path: list[str], hint: Any) -> Any:
    """Refuse what OmegaConf would convert silently, such as `no` into the text "False"."""
    if value == "???":
        if path == ["data", "path"]:  # `data.sets` and `rlcore eval` do without it
            return None
        raise _required(".".join(path))
    if hint is Any or (value is None and allows_null(hint)):
        return value
    hint = without_null(hint)
    kind = dict if is_dataclass(hint) else get_origin(hint) or hint
    if kind is dict and isinstance(value, dict | None):  # an empty section reads as null
        keys = {str(name): item for name, item in (value or {}).items()}
        if named_block(hint):
            keys = {name: item for name, item in keys.items() if item is not None}  # null removes an inherited one
            for name in (name for name in keys if not re.fullmatch(r"[\w-]+", name)):
                raise UserError(f"{'.'.join(path)}: the name {name!r} may hold only letters, digits, _ and -")
        return {name: _typed(item, [*path, name], type_of([*path, name])) for name, item in keys.items()}
    if kind is list and isinstance(value, list):
        return [_typed(item, path, get_args(hint)[0]) for item in value]
    if kind in (int, float) and isinstance(value, str):
        value = _number(value)  # ${oc.env:...} always gives text
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if kind is not float and type(value) is kind:
        return value
    key = ".".join(path)
    example = f", such as {key}.{fields(hint)[0].name}" if is_dataclass(hint) else ""
    raise UserError(f"{key}={'null' if value is None else repr(value)} must be {_KINDS[kind]}{example}")


def _number(text: str) -> float | str:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def _inheritance(values: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each block of sets, with what they take from `data` unless they say otherwise: how rows are read and rendered."""
    for block, not_inherited in [("data", fields(Location)), ("eval", fields(Location) + fields(Filters))]:
        names = {field.name for field in fields(DataConfig)} - {field.name for field in not_inherited}
        inherited = {name: value for name, value in values.get("data", {}).items() if name in names}
        yield values.get(block, {}).get("sets", {}), inherited


def _without(block: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in block.items() if key != name}


def _check_rules(block: Any, prefix: str) -> None:
    for field in fields(block):
        key, value = prefix + field.name, getattr(block, field.name)
        if is_dataclass(value):
            _check_rules(value, f"{key}.")
        elif isinstance(value, dict):
            for name, item in value.items():
                if is_dataclass(item):
                    _check_rules(item, f"{key}.{name}.")
        else:
            _check_value(key, value, field.metadata.get("rules", ()))


def _check_value(key: str, value: Any, rules: Sequence[Rule]) -> None:
    for rule in rules if value is not None else ():
        if not all(map(rule.holds, value if isinstance(value, list) else [value])):
            raise UserError(f"{key}={value!r} {rule.demand}")
