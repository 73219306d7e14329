"""Refusing recipes that cannot learn, and settings that would silently do nothing."""

from dataclasses import replace

from rlcore.algorithms import estimators, policy_losses
from rlcore.algorithms.registry import Algorithm, algorithm_for
from rlcore.config.defaults import defaults_of
from rlcore.config.idle import Idle
from rlcore.config.keys import all_keys, as_typed, is_within, keys_in, value_of
from rlcore.config.schema import Recipe
from rlcore.config.sets import training_sets
from rlcore.core.errors import UserError

_COLUMNS = ("answer_key", "response_key", "chosen_key", "rejected_key")


def checked_algorithm(recipe: Recipe) -> Algorithm:
    """With the roles that the run's mode needs."""
    absent = {"explore": ("reference", "critic"), "train": ("reward",)}.get(recipe.run.mode, ())
    recipe = recipe.with_both_sides
    algorithm = algorithm_for(recipe)
    if not recipe.is_supervised:
        _check_that_it_can_learn(recipe, algorithm)
    defaults = defaults_of(recipe.algorithm.name)
    for idle, reason in idle_for_algorithm(recipe, algorithm):
        for key in (key for key in all_keys() if is_within(key, idle)):
            value = value_of(recipe, key)
            if value != value_of(defaults, key) and (key, value) != ("reward.name", None):
                raise UserError(f"{key}={as_typed(value)} has no effect: {reason}")
    for keys, reason in idle_columns(recipe):
        for key in keys:  # a set inherits the columns of `data`, so only its own changes count
            inherited = recipe.data if ".sets." in key else defaults.data
            if (value := value_of(recipe, key)) != getattr(inherited, key.rpartition(".")[2]):
                raise UserError(f"{key}={value} has no effect: {reason}")
    return replace(algorithm, roles=tuple(role for role in algorithm.roles if role not in absent))


def idle_for_algorithm(recipe: Recipe, algorithm: Algorithm) -> Idle:
    name = recipe.algorithm.name
    yield from _idle_when_supervised(recipe) if recipe.is_supervised else _idle_in_reinforcement(recipe, algorithm)
    if name != "dpo":
        yield ["algorithm.dpo_beta"], f"it belongs to dpo, and algorithm.name is {name}"
    if "critic" not in algorithm.roles:
        yield ["critic"], "this algorithm has no critic; ppo has one"
    if "reward" not in algorithm.roles:
        yield keys_in("reward.model", "path"), "reward.model.path is not set"
    if not recipe.model.lora.rank:
        yield keys_in("model.lora", "rank"), "model.lora.rank is 0"
    if not recipe.sft.steps:
        yield keys_in("sft", "steps"), "it is for the SFT warm-up, and sft.steps is 0"
    if not recipe.checkpoint.enabled:
        keys = ["keep", "best", "overlap", *["every"] * bool(recipe.checkpoint.every)]
        yield [f"checkpoint.{key}" for key in keys], "checkpoint.enabled is false"
    if not recipe.checkpoint.best:
        yield ["checkpoint.best_mode"], "checkpoint.best is not set"
    sides = recipe.side_models.values()
    for key, side, _ in sides:
        if side.placement == "colocated":
            yield [f"{key}.parallel"], f"a colocated model has the policy's layout; set {key}.placement=separate"
    models_beside = len(algorithm.roles) - 1 - sum(side.config.placement == "separate" for side in sides)
    models_beside -= bool(recipe.model.lora.rank) and "reference" in algorithm.roles  # it shares the policy's base
    if not models_beside and not (recipe.generates and recipe.rollout.placement == "colocated"):
        yield ["train.offload"], "it makes room for a colocated engine or model, and the policy's devices have none"


def _idle_when_supervised(recipe: Recipe) -> Idle:
    name = recipe.algorithm.name
    yield keys_in("algorithm", "name", "dpo_beta"), f"{name} does not use it"
    yield ["rollout.temperature", "rollout.max_logprob_gap"], f"{name} trains on no samples; see eval.preset"
    if name == "sft":
        yield ["sft"], "it is for a warm-up before another algorithm; algorithm.name=sft takes data, train and optim"
    if not recipe.eval.sets:
        yield ["eval.metric"], "eval.sets is empty"
    if not recipe.generates:
        reason = f"{name} generates replies only for eval.sets, and with eval.metric=reward"
        yield ["rollout", "reward", "workflow"], reason


def _idle_in_reinforcement(recipe: Recipe, algorithm: Algorithm) -> Idle:
    config, estimator, loss = recipe.algorithm, algorithm.estimator, algorithm.policy_loss
    has_critic, kl_in_reward = "critic" in algorithm.roles, config.kl_coef and config.kl_in == "reward"
    if not has_critic:  # else they make its targets
        unused = [f"algorithm.{name}" for name in estimators.SETTINGS if not estimator.takes(name)]
        yield unused, f"the advantage estimator {estimator.name} does not use it"
    unused = [f"algorithm.{name}" for name in policy_losses.SETTINGS if not loss.takes(name)]
    yield unused, f"the loss {loss.name} does not use it"
    if unnamed := [name for name in config.args if not estimator.takes(name) and not loss.takes(name)]:
        yield ["algorithm.args"], f"neither algorithm.advantage nor algorithm.loss has an argument {unnamed[0]}"
    if not config.kl_coef:
        yield ["algorithm.kl_in", "algorithm.kl_estimator", "algorithm.kl_target"], "algorithm.kl_coef is 0"
    if config.kl_in == "loss":
        yield ["algorithm.kl_target"], "only a KL in the reward adapts; set algorithm.kl_in=reward"
    if not config.kl_target:
        yield ["algorithm.kl_horizon"], "algorithm.kl_target is not set"
    if not config.behave_imp_weight_cap and not recipe.may_be_stale:
        reason = "algorithm.behave_imp_weight_cap is not set; for fresh tokens, see algorithm.fresh_imp_weight_clamp"
        yield ["algorithm.behave_imp_weight_mode"], reason
    if config.behave_imp_weight_mode == "none":
        limits = ["algorithm.behave_imp_weight_cap", "algorithm.fresh_imp_weight_clamp"]
        yield limits, "algorithm.behave_imp_weight_mode is none"
    # The clamp is accepted in fp32, because a recipe with model.dtype=auto is saved with the dtype that it got.
    if config.behave_imp_weight_cap:
        yield ["algorithm.fresh_imp_weight_clamp"], "algorithm.behave_imp_weight_cap applies to fresh tokens too"
    if "engine_logprobs" in loss.names:
        yield ["algorithm.fresh_imp_weight_clamp"], f"the loss {loss.name} names engine_logprobs, so it weights tokens"
    if not config.overlong_penalty:
        yield ["algorithm.overlong_tokens"], "algorithm.overlong_penalty is 0"
    elif not config.overlong_tokens and recipe.rollout.max_new_tokens < 5:
        yield ["algorithm.overlong_penalty"], "replies this short need algorithm.overlong_tokens to be set"
    if not config.dynamic_sampling.enabled:
        yield keys_in("algorithm.dynamic_sampling", "enabled"), "algorithm.dynamic_sampling.enabled is false"
    normalises = estimator.is_builtin and not has_critic and (estimator.name == "grpo" or config.whiten)
    if normalises and not config.reward_clip and not kl_in_reward:
        reason = "dividing the advantages by their standard deviation cancels it"
        yield ["algorithm.reward_scale"], reason
        has_rule = any(spec.reward or spec.is_multi_turn for spec in training_sets(recipe))
        if not has_rule and recipe.reward.model.weight > 0 and not config.overlong_penalty:
            yield ["reward.model.weight"], reason


def idle_columns(recipe: Recipe) -> Idle:
    name = recipe.algorithm.name
    trained_on = {"sft": {"response_key"}, "dpo": {"chosen_key", "rejected_key"}}.get(name, {"answer_key"})
    evaluated = {"answer_key"} if recipe.eval.metric == "reward" else trained_on
    warm_up = {"response_key"} if recipe.sft.steps and not recipe.sft.response_key else set()
    blocks = {"data": trained_on | warm_up | (evaluated if recipe.eval.sets else set())}
    blocks |= {f"data.sets.{label}": trained_on for label in recipe.data.sets}
    blocks |= {f"eval.sets.{label}": evaluated for label in recipe.eval.sets}
    for key, read in blocks.items():
        keys = " and ".join(f"{key}.{own}" for own in sorted(read))
        yield [f"{key}.{column}" for column in _COLUMNS if column not in read], f"here {name} reads {keys}"


def _check_that_it_can_learn(recipe: Recipe, algorithm: Algorithm) -> None:
    config, estimator = recipe.algorithm, algorithm.estimator
    if config.name == "ppo" and "critic" not in algorithm.roles:
        raise UserError(
            f"{estimator.label} has no argument `values`, so ppo would have no critic; "
            "algorithm.name=reinforce_pp has ppo's defaults without one"
        )
    if config.group_size == 1 and "groups" in estimator.names:
        raise UserError(
            f"algorithm.group_size=1 must be at least 2: {config.advantage or config.name} compares a prompt's "
            "samples, so every advantage would be 0; ppo and reinforce_pp learn from single samples"
        )
    if config.whiten and config.group_size * recipe.train.prompts_per_step == 1:
        raise UserError("algorithm.whiten=true would cancel the reward of a step's only sample; use more prompts")
