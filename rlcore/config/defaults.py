"""Filling in the defaults, some of which depend on `algorithm.name`."""

import copy
from dataclasses import is_dataclass
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from rlcore.config.keys import hints_of, leaves, named_block, value_of
from rlcore.config.schema import Recipe
from rlcore.config.schema.learning import ALGORITHM_DEFAULTS


def filled_in(values: dict[str, Any]) -> Recipe:
    """`values` have the schema's keys and types."""
    own = ALGORITHM_DEFAULTS.get(values.get("algorithm", {}).get("name"), {})
    return cast(Recipe, _block(Recipe, own, values))


def defaults_of(algorithm: str) -> Recipe:
    return filled_in({"algorithm": {"name": algorithm}})


def _block(kind: Any, defaults: dict[str, Any], stated: dict[str, Any]) -> Any:
    values = {}
    for name, value in (defaults | stated).items():
        if is_dataclass(hint := hints_of(kind)[name]):
            values[name] = _block(hint, defaults.get(name, {}), stated.get(name, {}))
        elif item := named_block(hint):
            values[name] = {label: _block(item, {}, own) for label, own in value.items()}
        else:
            values[name] = copy.deepcopy(value)
    return kind(**values)


def drop_spelled_out_defaults(values: DictConfig) -> None:
    """A saved recipe states its algorithm's defaults. Left in, they would turn `algorithm.name=dapo` into GRPO."""
    keys = {key for own in ALGORITHM_DEFAULTS.values() for key, _ in leaves(own)}
    stated = dict(leaves(OmegaConf.to_container(values)))
    if keys <= set(stated):
        defaults = defaults_of(str(stated.get("algorithm.name")))
        for key in keys:
            if stated[key] == value_of(defaults, key):
                block, _, name = key.rpartition(".")
                del OmegaConf.select(values, block)[name]
