"""Refusing recipes that cannot learn, and settings that would silently do nothing."""

from dataclasses import replace

from rlcore.algorithms.registry import Algorithm, algorithm_for
from rlcore.config.idle import refuse_idle_keys
from rlcore.config.schema import Recipe
from rlcore.config.schema.tasks import NO_REWARDS
from rlcore.core.errors import UserError
from rlcore.core.roles import Role, spec_of

# What a function may name of the rewards. A critic's values are trained on them.
_OF_REWARDS = ("rewards", "token_rewards", "turn_rewards", "parts", "values")


def checked_algorithm(recipe: Recipe) -> Algorithm:
    """The recipe's algorithm, with only the roles that this run needs. It loads the user's estimator and loss."""
    algorithm = algorithm_for(recipe)
    if not recipe.is_supervised:
        _check_that_it_can_learn(recipe, algorithm)
    refuse_idle_keys(recipe, "training", algorithm)
    _check_that_teachers_are_named(recipe, algorithm)
    return replace(algorithm, roles=tuple(role for role in algorithm.roles if _is_needed(recipe, role)))


def _is_needed(recipe: Recipe, role: Role) -> bool:
    """A run that only explores makes no batches, and a store's groups are scored already."""
    if role == "policy":
        return True
    return recipe.trains if spec_of(role).reads_batches else recipe.scores_replies


def _check_that_teachers_are_named(recipe: Recipe, algorithm: Algorithm) -> None:
    if "teacher" not in algorithm.roles or recipe.teacher.path:
        return
    if len(untaught := recipe.side_models["teacher"].sets) < len(recipe.data.sets):
        raise UserError(
            f"data.sets.{untaught[0]} has no teacher; set data.sets.{untaught[0]}.teacher.path, "
            "or teacher.path for all sets without their own"
        )
    raise UserError("teacher.path is required: it names the model that the policy learns from")


def _check_that_it_can_learn(recipe: Recipe, algorithm: Algorithm) -> None:
    config, estimator = recipe.algorithm, algorithm.estimator
    if not config.learns_from_rewards:
        _check_needs_no_rewards(algorithm)
    if estimator.name == "none" and not algorithm.has("teacher"):
        key = "algorithm.advantage=none" if config.advantage else "algorithm.teacher_coef=0"
        raise UserError(f"{key} leaves nothing to learn from; set algorithm.teacher_coef above 0")
    if config.has_sampled_kl and not algorithm.policy_loss.takes("advantages"):
        raise UserError(
            f"{algorithm.policy_loss.label} has no argument `advantages`, and algorithm.teacher_coef acts through the "
            "advantages; add that argument, or set algorithm.teacher_coef=0 if your loss has its own term for the "
            "teacher"
        )
    if config.name == "ppo" and "critic" not in algorithm.roles:
        raise UserError(
            f"{estimator.label} has no argument `values`, so ppo would have no critic; add that argument, or set "
            "algorithm.name=reinforce_pp, which has ppo's defaults and no critic"
        )
    if config.group_size == 1 and "groups" in estimator.names:
        raise UserError(
            f"algorithm.group_size=1 must be at least 2: {config.advantage or config.name} compares a prompt's "
            "samples, so every advantage would be 0; raise it, or use ppo or reinforce_pp, which learn from one "
            "sample per prompt"
        )
    if config.whiten and config.group_size * recipe.train.prompts_per_step == 1:
        raise UserError(
            "algorithm.whiten=true would cancel the reward of a step's only sample, so its advantage would be 0; "
            "raise train.prompts_per_step"
        )


def _check_needs_no_rewards(algorithm: Algorithm) -> None:
    """A function of the user's may still work on other things, such as the teacher's log-probs or the lengths."""
    for formula in filter(None, [*algorithm.batch_formulas, algorithm.group_filter]):
        is_default = formula.name in ("none", "differs")  # the second is refused by its keys
        if not is_default and (named := [name for name in _OF_REWARDS if name in formula.names]):
            raise UserError(f"{formula.label} needs {named[0]}, and {NO_REWARDS}")
