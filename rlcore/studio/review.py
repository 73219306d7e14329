"""What a draft comes to: the fields that apply, its minimal YAML, and what `rlcore train` would refuse in it."""

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlcore.algorithms.checks import checked_algorithm
from rlcore.algorithms.registry import algorithm_for
from rlcore.buffer.replay import PRIORITIES, Priority
from rlcore.config.compose import escape
from rlcore.config.idle import idle_keys
from rlcore.config.keys import entries_along, is_within, value_of
from rlcore.config.load import checked_value, load_recipe, recipe_to_plan, unchecked_recipe
from rlcore.config.schema import Recipe
from rlcore.config.structure import required
from rlcore.core.errors import UserError, first_line
from rlcore.studio.draft import LITERAL_DOLLAR, Draft
from rlcore.studio.lookups import look_up

NO_FIELD = ""  # the key of an error whose message names none


@dataclass(frozen=True)
class Review:
    minimal: Draft  # only the values that differ from their defaults and have an effect
    recipe: Recipe  # as far as it can be read, valid or not
    defaults: dict[str, Any]
    hidden: set[str]  # the keys that do not apply
    # Messages, each by the key of the field that shows it:
    errors: dict[str, str]
    doubts: dict[str, str]  # names that only the Hub, a database or the user's code could confirm
    left_out: dict[str, str]  # why a stated value would have no effect

    @classmethod
    def of(cls, draft: Draft) -> "Review":
        readable, unreadable = _readable(draft)
        defaults, idle = _defaults(readable), _idle(readable)
        is_in_doubt = any(not is_within(key, idle) for key in unreadable)  # once mended, it may give others an effect
        needed = _needed_anyway(draft, unreadable)
        changed = {key for key, value in draft.values.items() if not _same(value, defaults[key])} - needed
        left_out = {} if is_in_doubt else {key: idle[key] for key in sorted(changed) if key in idle}
        minimal = Draft(
            {key: value for key, value in draft.values.items() if key in needed | changed and key not in left_out},
            [key for key in draft.blocks if is_in_doubt or not is_within(key, idle)],
            unreadable=draft.unreadable,
        )
        readable, errors = _readable(minimal)
        recipe = _unchecked(readable)
        lacking = _lacking(minimal, recipe)
        errors = {key: _for_a_form(required(key), key) for key in lacking} | (errors or _refused(minimal, lacking))
        missing, doubts = look_up(recipe)
        hidden = {*idle, *idle_keys(recipe, "studio")}
        return cls(minimal, recipe, defaults, hidden, missing | errors, doubts, left_out)

    @property
    def yaml(self) -> str:
        return OmegaConf.to_yaml(self.minimal.nested())

    @property
    def named(self) -> set[str]:
        """The fields that have an error, or that a message tells the user to look at."""
        messages = " ".join([*self.errors.values(), *self.left_out.values()])
        return {*self.errors, *keys_named(messages, self.defaults)}

    def recipe_to_plan(self) -> Recipe:
        """The planner reads no rows, so it does not wait for their paths. Any other mistake is raised."""
        readable, errors = _readable(self.minimal)
        for key in errors:
            if entries_along(key)[-1].declared.names != "rows":
                raise UserError(self.errors[key])
        if "model.path" not in readable.values:
            raise UserError(self.errors["model.path"])
        return recipe_to_plan(_filled_in(readable, _lacking(readable, self.recipe)))


def keys_named(message: str, keys: Iterable[str]) -> list[str]:
    """In the message's order. `rollout.vllm.dtype` names the field `rollout.vllm`."""
    words, keys = re.findall(r"[\w-]+(?:\.[\w-]+)*", message), list(keys)
    return [key for word in dict.fromkeys(words) for key in keys if f"{word}.".startswith(f"{key}.")]


def launch_command(recipe: Recipe, file_name: str, runs: Path) -> str:
    split = recipe.parallel
    ranks = split.ranks_per_dp * (split.dp or split.dp_step) if recipe.launcher == "torchrun" else 1
    torchrun = ["python", "-m", "rlcore.cluster.torchrun", f"--nproc-per-node={ranks}", "-m"]
    program = [*torchrun, "rlcore"] if ranks > 1 else ["rlcore"]
    folder = [] if recipe.run.dir else [f"run.dir={runs / Path(file_name).stem}"]
    file = f"./{file_name}" if file_name.startswith(("-", "~")) else file_name
    return shlex.join([*program, "train", file, *folder])


def _same(value: Any, default: Any) -> bool:
    return bool(value == default) and isinstance(value, bool) == isinstance(default, bool)


def _unchecked(draft: Draft) -> Recipe:
    return unchecked_recipe(replace(draft, values={"model.path": ""} | draft.values).nested())


def _needed_anyway(draft: Draft, unreadable: dict[str, str]) -> set[str]:
    """The values that stay in the file even at their defaults, because a `${...}` reference names them.

    While the algorithm is not known for certain, neither are the defaults, so every value stays.
    """
    if "algorithm.name" in unreadable or "${" in str(draft.values.get("algorithm.name")):
        return set(draft.values)
    references = " ".join(re.findall(r"\$\{.*?\}", repr(draft.values)))
    named = set(re.findall(r"[\w-]+", references))
    return {key for key in draft.values if key.rpartition(".")[2] in named}


def _readable(draft: Draft) -> tuple[Draft, dict[str, str]]:
    """The valid values with their references resolved, and what is wrong with each of the others."""
    values, errors, tree = {}, {}, OmegaConf.create(draft.nested())
    for key, entry in draft.settings():
        if key in draft.values:
            try:
                if key in draft.unreadable:
                    raise UserError(draft.unreadable[key])
                values[key] = escape(checked_value(key, _resolved(key, draft.values[key], tree), entry))
            except UserError as error:
                errors[key] = _for_a_form(error, key)
    return Draft(values, draft.blocks), errors


def _resolved(key: str, value: Any, tree: DictConfig) -> Any:
    if "${" not in str(value):
        return value
    try:
        value = OmegaConf.select(tree, key)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except (OmegaConfBaseException, RecursionError) as error:
        cause = first_line(error).rpartition("while resolving interpolation: ")[2].strip('"')
        raise UserError(f"{key} has a reference that cannot be followed: {cause}; {LITERAL_DOLLAR}") from None


def _defaults(draft: Draft) -> dict[str, Any]:
    """Each key's default. It depends on the algorithm and the kind of reward, and in a set on `data`."""
    shaping = {key: value for key, value in draft.values.items() if key in ("algorithm.name", "reward.model.path")}
    outer = {key: value for key, value in draft.values.items() if not is_within(key, draft.blocks)}
    plain, inherited = (_unchecked(replace(draft, values=values)) for values in (shaping, outer))
    defaults = {key: value_of(inherited if is_within(key, draft.blocks) else plain, key) for key, _ in draft.settings()}
    return escape(defaults) | {"model.path": None, "reward.model.path": None, "algorithm.name": Recipe().algorithm.name}


def _idle(draft: Draft) -> dict[str, str]:
    """The keys without an effect. Leaving their values out can change which keys those are, so it repeats."""
    idle = _idle_in(_unchecked(draft))
    for _ in range(3):
        values = {key: value for key, value in draft.values.items() if not is_within(key, idle)}
        before, idle = idle, _idle_in(_unchecked(replace(draft, values=values)))
        if idle == before:
            break
    inner = {key: idle[block] for block in idle for key in draft.values if key.startswith(f"{block}.")}
    return inner | idle


def _idle_in(recipe: Recipe) -> dict[str, str]:
    algorithm = None
    if not recipe.algorithm.has_users_function:  # the studio never loads one
        with suppress(UserError):  # a misspelt name, which `look_up` reports
            algorithm = algorithm_for(recipe.with_values({"algorithm.args": {}}))
    return idle_keys(recipe, "load") | idle_keys(recipe, "training", algorithm)


def _lacking(draft: Draft, recipe: Recipe) -> list[str]:
    """All the paths that are required and not stated. Loading the recipe would stop at the first."""
    sets = [f"{key}.path" for parent in ("data.sets", "eval.sets") for key in draft.blocks_in(parent)]
    if recipe.data.sets:
        rows = ["sft.path"] if recipe.sft.steps else []
    else:
        rows = [] if recipe.reads_store else ["data.path"]
    return [key for key in ["model.path", *rows, *sets] if key not in draft.values]


def _filled_in(draft: Draft, lacking: list[str]) -> dict[str, Any]:
    """Its nested values, with a stand-in for each path that it lacks, so that the rest can be judged."""
    return replace(draft, values=dict.fromkeys(lacking, "not-stated-yet") | draft.values).nested()


def _refused(draft: Draft, lacking: list[str]) -> dict[str, str]:
    """The first contradiction between values that are each valid. It shows at the first field that it names."""
    try:
        recipe = load_recipe(_filled_in(draft, lacking))
        if not recipe.algorithm.has_users_function:
            checked_algorithm(recipe)
        if recipe.buffer.priority in PRIORITIES:
            Priority(recipe.buffer)
    except UserError as error:
        key = next(iter(keys_named(str(error), dict(draft.settings()))), NO_FIELD)
        return {key: _for_a_form(error, key)}
    return {}


def _for_a_form(error: UserError, key: str) -> str:
    """Without the advice on overrides."""
    return f"{key} is required" if str(error) == str(required(key)) else str(error)
