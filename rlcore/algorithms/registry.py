"""An algorithm is an advantage estimator, a loss and a list of roles."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlcore.algorithms import estimators, filters, policy_losses
from rlcore.algorithms.formula import Formula
from rlcore.config.schema import Recipe
from rlcore.config.schema.learning import AlgorithmConfig, DynamicSamplingConfig
from rlcore.core.errors import UserError
from rlcore.core.roles import ROLES, Kind, Role, kind_of

# The rest of what sets the algorithms apart is their defaults, in the schema.
_ESTIMATOR_OF = {"ppo": "gae", "dr_grpo": "dr_grpo", "rloo": "rloo", "reinforce_pp": "reinforce", "distill": "none"}
_LOSS_OF = {"gspo": "gspo"}


@dataclass(frozen=True)
class Algorithm:
    estimator: Formula  # sft and dpo use neither of these two
    policy_loss: Formula
    roles: tuple[Role, ...]
    statistics: Formula | None = None
    group_filter: Formula | None = None  # None without dynamic sampling

    @property
    def batch_formulas(self) -> list[Formula]:
        """Those that see the whole batch."""
        return [each for each in (self.estimator, self.statistics) if each]

    @property
    def reader_of_rows(self) -> Formula | None:
        """One of those that names `row`."""
        return next((each for each in self.batch_formulas if "row" in each.inputs), None)

    @property
    def formulas(self) -> list[Formula]:
        return [each for each in (self.estimator, self.statistics, self.policy_loss, self.group_filter) if each]

    def has(self, kind: Kind) -> bool:
        return any(kind_of(role) == kind for role in self.roles)


def algorithm_for(recipe: Recipe) -> Algorithm:
    config = recipe.algorithm
    reserved = {*estimators.INPUTS, *estimators.SETTINGS, *policy_losses.INPUTS, *policy_losses.SETTINGS}
    if clashes := sorted(reserved & set(config.args)):
        raise UserError(
            f"algorithm.args.{clashes[0]} would hide the built-in {clashes[0]}, an argument that rlcore passes "
            "itself; rename yours"
        )
    name, settings = config.advantage or _ESTIMATOR_OF.get(config.name, "grpo"), _settings(config, estimators.SETTINGS)
    inputs, more = estimators.INPUTS, estimators.ON_REQUEST
    estimator = Formula("algorithm.advantage", name, estimators.ESTIMATORS, inputs, settings, on_request=more)
    policy_loss, statistics = policy_loss_for(config), None
    if config.statistics:
        inputs_too = (*inputs, "advantages")
        statistics = Formula("algorithm.statistics", config.statistics, {}, inputs_too, settings, on_request=more)
    of_batch = estimator.names | (statistics.names if statistics else set())
    needed: dict[Kind, object] = {
        "policy": True,
        "reference": config.name == "dpo" or config.kl_coef or "reference_logprobs" in of_batch | policy_loss.names,
        "critic": "values" in of_batch,
        "teacher": config.teacher_coef or "teacher_logprobs" in of_batch | policy_loss.names,
    }
    for role, side in recipe.side_models.items():  # any other model takes part if the recipe names its weights
        needed.setdefault(kind_of(role), side.config.path)
    roles = (role for kind in ROLES if needed.get(kind) for role in recipe.roles_of(kind))
    group_filter = filter_for(config.dynamic_sampling, config.args) if config.dynamic_sampling.is_on else None
    return Algorithm(estimator, policy_loss, tuple(roles), statistics, group_filter)


def policy_loss_for(config: AlgorithmConfig, folder: Path | None = None) -> Formula:
    name, settings = config.loss or _LOSS_OF.get(config.name, "clipped"), _settings(config, policy_losses.SETTINGS)
    builtins, inputs, more = policy_losses.POLICY_LOSSES, policy_losses.INPUTS, policy_losses.ON_REQUEST
    is_open = bool(config.statistics)  # it may name each statistic, or the dict of them all
    asked = [*more, "statistics"] if is_open else more
    return Formula("algorithm.loss", name, builtins, inputs, settings, folder, on_request=asked, is_open=is_open)


def filter_for(config: DynamicSamplingConfig, args: Mapping[str, Any]) -> Formula:
    key, name = "algorithm.dynamic_sampling.filter", config.filter or "differs"
    settings = {"part": config.part, **(args if config.has_users_filter else {})}
    return Formula(key, name, filters.FILTERS, filters.INPUTS, settings, on_request=filters.ON_REQUEST)


def _settings(config: AlgorithmConfig, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names} | config.args
