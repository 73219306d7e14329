"""What a draft comes to: the fields that apply, its minimal YAML, and whether `rlcore train` would take that."""

import re
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlcore.algorithms.checks import checked_algorithm, idle_columns, idle_for_algorithm
from rlcore.algorithms.estimators import ESTIMATORS
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.algorithms.registry import algorithm_for
from rlcore.buffer.replay import PRIORITIES, Priority
from rlcore.config.idle import idle_settings
from rlcore.config.keys import is_within, keys_in, value_of
from rlcore.config.load import checked_value, load_recipe, unchecked_recipe
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError, suggest
from rlcore.rewards.builtin import BUILTIN_REWARDS
from rlcore.studio.draft import Draft, Reference
from rlcore.workflows.registry import WORKFLOWS

# A run refuses these only once it knows its model and devices, or lets them pass.
_NEEDS: dict[tuple[str, ...], Callable[[Recipe], object]] = {
    ("ray",): lambda recipe: recipe.launcher != "torchrun",
    ("parallel.vpp", "parallel.stage_layers"): lambda recipe: recipe.parallel.pp > 1,
    ("parallel.sequence_parallel",): lambda recipe: recipe.parallel.tp > 1,
    ("rollout.tp", "rollout.vllm"): lambda recipe: recipe.rollout.engine != "builtin",
    ("rollout.replicas", "rollout.max_staleness"): lambda recipe: recipe.rollout.placement == "separate",
    ("buffer.reuse_cooldown",): lambda recipe: recipe.buffer.priority,
    ("data.sets",): lambda recipe: recipe.data.sets or not recipe.data.path,
    tuple(keys_in("eval", "sets")): lambda recipe: recipe.eval.sets,
}


def registry_of(key: str) -> list[str]:
    """The built-in functions that a key can name. It can also name the user's."""
    parent = key.rpartition(".")[0]
    if key.endswith(".name") and (parent.rpartition(".")[2] == "reward" or "reward.parts." in key):
        return list(BUILTIN_REWARDS)
    if key.endswith("workflow.name"):
        return list(WORKFLOWS)
    known = {"buffer.priority": PRIORITIES, "algorithm.advantage": ESTIMATORS, "algorithm.loss": POLICY_LOSSES}
    return list(known.get(key, ()))


@dataclass(frozen=True)
class Review:
    defaults: dict[str, Any]
    hidden: set[str]  # keys and blocks that do not apply
    left_out: dict[str, str]  # stated values that would have no effect, and why
    yaml: str
    recipe: Recipe  # as far as it can be read, valid or not
    error: str | None

    @classmethod
    def of(cls, draft: Draft) -> "Review":
        readable = _readable(draft)
        defaults, idle = _defaults(readable), _idle(readable)
        changed = {key: value for key, value in draft.values.items() if not _same(value, defaults[key])}
        changed |= _needed_by_references(draft)
        left_out = {key: reason for key in changed for block, reason in idle.items() if is_within(key, [block])}
        left_out = {key: reason for key, reason in left_out.items() if not _same(draft.values[key], defaults[key])}
        minimal = Draft(
            {key: value for key, value in changed.items() if key not in left_out},
            [key for key in draft.blocks if not is_within(key, idle)],
        )
        recipe, error = _unchecked(_readable(minimal)), None
        try:
            recipe = _checked(minimal)
        except UserError as fault:
            error = str(fault)
        unmet = [key for keys, holds in _NEEDS.items() if not holds(recipe) for key in keys if key not in changed]
        return cls(defaults, {*idle, *unmet}, left_out, OmegaConf.to_yaml(minimal.nested()), recipe, error)


def launch_command(recipe: Recipe, file_name: str, runs: Path) -> str:
    split = recipe.parallel
    ranks = split.tp * split.pp * (split.dp or split.dp_step) if recipe.launcher == "torchrun" else 1
    torchrun = ["python", "-m", "rlcore.cluster.torchrun", f"--nproc-per-node={ranks}", "-m"]
    program = [*torchrun, "rlcore"] if ranks > 1 else ["rlcore"]
    folder = [] if recipe.run.dir else [f"run.dir={runs / Path(file_name).stem}"]
    return shlex.join([*program, "train", "./" * file_name.startswith(("-", "~")) + file_name, *folder])


def _same(value: Any, default: Any) -> bool:
    return bool(value == default) and isinstance(value, bool) == isinstance(default, bool)


def _unchecked(draft: Draft) -> Recipe:
    return unchecked_recipe(replace(draft, values={"model.path": ""} | draft.values).nested())


def _needed_by_references(draft: Draft) -> dict[str, Any]:
    """Even at their defaults: those that one names, and all if one chooses the algorithm and the defaults."""
    if isinstance(draft.values.get("algorithm.name"), Reference):
        return draft.values
    references = " ".join(re.findall(r"\$\{.*?\}", repr(draft.values)))
    named = set(re.findall(r"[\w-]+", references))
    return {key: value for key, value in draft.values.items() if key.rpartition(".")[2] in named}


def _readable(draft: Draft) -> Draft:
    """With references resolved, and without the values that are not valid, so that one slip does not empty the form."""
    values, tree = {}, OmegaConf.create(draft.nested())
    for key, entry in draft.settings():
        with suppress(KeyError, UserError, OmegaConfBaseException):
            value = draft.values[key]
            resolved = OmegaConf.select(tree, key) if isinstance(value, Reference) else value
            values[key] = checked_value(key, resolved, entry.rules)
    return replace(draft, values=values)


def _defaults(draft: Draft) -> dict[str, Any]:
    """They depend on the algorithm and the kinds of reward; a set's, on `data`."""
    shaping = {key: value for key, value in draft.values.items() if key in ("algorithm.name", "reward.model.path")}
    outer = {key: value for key, value in draft.values.items() if not is_within(key, draft.blocks)}
    plain, inherited = (_unchecked(replace(draft, values=values)) for values in (shaping, outer))
    defaults = {key: value_of(inherited if is_within(key, draft.blocks) else plain, key) for key, _ in draft.settings()}
    return defaults | {"model.path": None, "reward.model.path": None, "algorithm.name": Recipe().algorithm.name}


def _idle(draft: Draft) -> dict[str, str]:
    """Leaving one value out can make another idle, or one that is idle only by its own value apply again."""
    idle = _idle_in(_unchecked(draft))
    for _ in range(3):
        values = {key: value for key, value in draft.values.items() if not is_within(key, idle)}
        before, idle = idle, _idle_in(_unchecked(replace(draft, values=values)))
        if idle == before:
            break
    return idle


def _idle_in(recipe: Recipe) -> dict[str, str]:
    found: list[tuple[Iterable[str], str]] = [*idle_settings(recipe), *idle_columns(recipe)]
    config = recipe.algorithm
    builtin = replace(recipe.with_both_sides, algorithm=replace(config, args={}))
    if _has_users_formula(recipe):  # only its signature would say what it uses
        builtin.algorithm.advantage = builtin.algorithm.loss = None
    else:
        found.append((["algorithm.args"], "it is for an estimator or a loss of your own"))
    with suppress(UserError):  # a misspelt name, which the check will show
        unsure = ("algorithm", "critic", "train.offload", "reward.model.weight") * _has_users_formula(recipe)
        for keys, reason in idle_for_algorithm(builtin, algorithm_for(builtin)):
            found.append(([key for key in keys if not is_within(key, unsure)], reason))
    return {key: reason for keys, reason in found for key in keys}


def _has_users_formula(recipe: Recipe) -> bool:
    return not recipe.is_supervised and ":" in f"{recipe.algorithm.advantage}{recipe.algorithm.loss}"


def _checked(draft: Draft) -> Recipe:
    recipe = load_recipe(draft.nested())
    if not _has_users_formula(recipe):
        checked_algorithm(recipe)
    unnamed = {
        f"{key}.name": key.rpartition(".")[2] for key in draft.blocks if key.rpartition(".")[0].endswith("parts")
    }
    for key, _ in draft.settings():
        name = (value_of(recipe, key) or unnamed.get(key)) if (known := registry_of(key)) else None
        if name and ":" not in name and name not in known:
            raise UserError(f"{key}={name} is neither built in nor file.py:function; {suggest(name, known)}")
    if recipe.buffer.priority in PRIORITIES:
        Priority(recipe.buffer)
    return recipe
