"""Settings that are each valid, but contradict one another."""

from rlcore.config.buffer_checks import check_buffer
from rlcore.config.idle import refuse_idle_settings
from rlcore.config.schema import Recipe
from rlcore.config.schema.models import SplitConfig
from rlcore.config.set_checks import check_sets
from rlcore.core.errors import UserError


def check_combinations(recipe: Recipe) -> None:
    for key, optim in {"optim": recipe.optim, "critic.optim": recipe.critic.optim}.items():
        if len(optim.betas) != 2:
            raise UserError(f"{key}.betas={optim.betas} must hold two numbers")
    _check_split(recipe.parallel, "parallel")
    for key, side, _ in recipe.side_models.values():
        if side.placement == "separate":
            _check_split(side.parallel, f"{key}.parallel")
    if not recipe.model.lora.targets:
        raise UserError("model.lora.targets=[] names no layer to adapt")
    train = recipe.train
    if train.minibatches > train.prompts_per_step:
        raise UserError(
            f"train.minibatches={train.minibatches} exceeds train.prompts_per_step={train.prompts_per_step}; "
            "it is a count, and each mini-batch needs at least one prompt"
        )
    if train.steps and train.epochs:
        raise UserError(f"train.steps={train.steps} and train.epochs={train.epochs:g} are both set; make one null")
    check_sets(recipe.with_both_sides)
    check_buffer(recipe)
    refuse_idle_settings(recipe)
    if recipe.checkpoint.best:
        _check_best(recipe.checkpoint.best, list(recipe.eval.sets))
    if not recipe.is_supervised:
        _check_reinforcement(recipe)


def _check_best(metric: str, sets: list[str]) -> None:
    if not sets:
        raise UserError(f"checkpoint.best={metric} needs an evaluation, and eval.sets is empty")
    if not metric.startswith(tuple(f"eval/{name}/" for name in sets)):
        raise UserError(
            f"checkpoint.best={metric} must be eval/SET/METRIC, such as eval/{sets[0]}/reward; "
            f"the sets are {', '.join(sets)}"
        )


def _check_split(split: SplitConfig, key: str) -> None:
    if split.sequence_parallel and split.tp == 1:
        raise UserError(f"{key}.sequence_parallel=true needs {key}.tp above 1")
    if split.vpp > 1 and split.pp == 1:
        raise UserError(f"{key}.vpp={split.vpp} needs {key}.pp above 1")
    if split.stage_layers is not None and len(split.stage_layers) != split.pp * split.vpp:
        raise UserError(
            f"{key}.stage_layers={split.stage_layers} must hold one number per stage, "
            f"and {key}.pp x vpp is {split.pp * split.vpp}"
        )
    if split.dp and split.dp % split.dp_step:
        raise UserError(
            f"{key}.ep x expert_tp = {split.ep * split.expert_tp} must divide {key}.tp x dp = {split.tp * split.dp}; "
            f"make {key}.dp a multiple of {split.dp_step}"
        )


def _check_reinforcement(recipe: Recipe) -> None:
    algorithm, longest = recipe.algorithm, recipe.rollout.max_new_tokens
    if recipe.eval.metric == "loss":
        raise UserError(f"eval.metric=loss is for sft and dpo; {algorithm.name} has no loss on held-out rows")
    if algorithm.dynamic_sampling.enabled and algorithm.group_size == 1:
        raise UserError("algorithm.group_size=1 must be at least 2: dynamic sampling keeps groups whose rewards differ")
    if (algorithm.overlong_tokens or 0) > longest:
        raise UserError(
            f"algorithm.overlong_tokens={algorithm.overlong_tokens} exceeds rollout.max_new_tokens={longest}; "
            "it counts the tokens before that limit"
        )
    samples = recipe.train.prompts_per_step * algorithm.group_size
    if algorithm.kl_target and algorithm.kl_horizon < samples:
        raise UserError(
            f"algorithm.kl_horizon={algorithm.kl_horizon} must be at least the {samples} samples of one step, "
            "or the KL coefficient would overshoot"
        )
