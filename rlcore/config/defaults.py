"""The defaults that depend on `algorithm.name`."""

from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rlcore.config.schema import ALGORITHM_DEFAULTS, Recipe


def defaults_of(algorithm: str | None) -> Any:
    """The schema with an algorithm's own defaults, as an OmegaConf tree."""
    return OmegaConf.merge(OmegaConf.structured(Recipe), ALGORITHM_DEFAULTS.get(algorithm or "", {}))


def drop_spelled_out_defaults(values: DictConfig) -> None:
    """A saved recipe states its algorithm's defaults. Left in, they would turn `algorithm.name=dapo` into GRPO."""
    keys = {key for own in ALGORITHM_DEFAULTS.values() for key, _ in _leaves(own)}
    stated = dict(_leaves(OmegaConf.to_container(values)))
    if keys <= set(stated):
        defaults = defaults_of(stated.get("algorithm.name"))
        for key in keys:
            if stated[key] == OmegaConf.select(defaults, key):
                block, _, name = key.rpartition(".")
                del OmegaConf.select(values, block)[name]


def _leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
