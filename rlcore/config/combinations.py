"""Refusing settings that are each valid, but contradict one another."""

from rlcore.config.idle import refuse_idle_keys
from rlcore.config.keys import value_of
from rlcore.config.schema import Recipe
from rlcore.config.schema.experience import RolloutConfig
from rlcore.config.schema.models import SplitConfig
from rlcore.config.sets import SetSpec, evaluation_sets, generated_sets, training_sets
from rlcore.config.structure import required
from rlcore.core.errors import UserError
from rlcore.core.roles import ROLES
from rlcore.core.urls import Url


def check_combinations(recipe: Recipe) -> None:
    for key in (spec.optimizer for spec in ROLES.values() if spec.optimizer):
        if len(betas := value_of(recipe, key).betas) != 2:
            raise UserError(f"{key}.betas={betas} must hold two numbers")
    _check_split(recipe.parallel, "parallel")
    for key, side, *_ in recipe.side_models.values():
        if side.placement == "separate":
            _check_split(side.parallel, f"{key}.parallel")
    if not recipe.model.lora.targets:
        raise UserError("model.lora.targets=[] names no layer to adapt; list some, or use [all-linear]")
    train = recipe.train
    if train.minibatches > train.prompts_per_step:
        raise UserError(
            f"train.minibatches={train.minibatches} exceeds train.prompts_per_step={train.prompts_per_step}; it is "
            "the number of mini-batches, not their size, and each needs at least one prompt"
        )
    if train.steps and train.epochs:
        raise UserError(
            f"train.steps={train.steps} and train.epochs={train.epochs:g} are both set; set one of them to null"
        )
    _check_sets(recipe.with_both_sides)
    _check_buffer(recipe)
    refuse_idle_keys(recipe, "load")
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
            f"{key}.ep x expert_tp = {split.ep * split.expert_tp} must divide "
            f"{key}.tp x cp x dp = {split.tp * split.cp * split.dp}; "
            f"make {key}.dp a multiple of {split.dp_step}"
        )


def _check_reinforcement(recipe: Recipe) -> None:
    algorithm, longest = recipe.algorithm, recipe.rollout.max_new_tokens
    if recipe.eval.metric == "loss":
        raise UserError(f"eval.metric=loss is for sft and dpo; {algorithm.name} has no loss on held-out rows")
    _check_sampling(recipe.rollout)
    dynamic = algorithm.dynamic_sampling
    if dynamic.is_on and not dynamic.has_users_filter and algorithm.group_size == 1 and algorithm.learns_from_rewards:
        raise UserError("algorithm.group_size=1 must be at least 2: dynamic sampling keeps groups whose rewards differ")
    if (algorithm.overlong_tokens or 0) > longest:
        raise UserError(
            f"algorithm.overlong_tokens={algorithm.overlong_tokens} exceeds rollout.max_new_tokens={longest}; it is "
            "the number of last tokens before that limit over which the penalty grows, so lower it"
        )
    samples = recipe.train.prompts_per_step * algorithm.group_size
    if algorithm.kl_target and algorithm.kl_horizon < samples:
        raise UserError(
            f"algorithm.kl_horizon={algorithm.kl_horizon} must be at least the {samples} samples of one step, "
            "or the KL coefficient would overshoot"
        )


def _check_sampling(rollout: RolloutConfig) -> None:
    if rollout.top_p < 1 and not rollout.top_k:
        raise UserError(
            f"rollout.top_p={rollout.top_p:g} needs rollout.top_k, which bounds how many tokens are recorded for "
            "the trainer; set it, for example to 50"
        )
    if rollout.top_k == 1:
        raise UserError("rollout.top_k=1 leaves the model no choice, so there would be no gradient; use at least 2")


def _check_sets(recipe: Recipe) -> None:
    data = recipe.data
    if data.path and data.sets:
        raise UserError("data.path and data.sets are both set; make that file one of the sets, and set data.path=null")
    weighted = [name for name, own in data.sets.items() if own.weight]
    if weighted and (others := [name for name in data.sets if name not in weighted]):
        raise UserError(f"data.sets.{weighted[0]} has a weight, so data.sets.{others[0]}.weight is required too")
    if recipe.sft.steps and data.sets and not recipe.sft.path:
        raise UserError("sft.path is required: with data.sets, the warm-up cannot tell which set to read")
    if not recipe.algorithm.learns_from_rewards and data.curriculum.name == "pass_rate":
        raise UserError(f"data.curriculum.name=pass_rate needs rewards, and {recipe.algorithm.name} has none")
    for spec in [*training_sets(recipe), *evaluation_sets(recipe)]:
        if not spec.data.path:
            raise required(f"{spec.key}.path")
        if not spec.data.prompt_key and not (spec.has_own_workflow and spec in generated_sets(recipe)):
            raise UserError(
                f"{spec.key}.prompt_key=null is only for the workflow `command` or one of your own; set it to the "
                "column of prompts"
            )
    for spec in generated_sets(recipe):
        _check_generated(recipe, spec)


def _check_generated(recipe: Recipe, spec: SetSpec) -> None:
    if spec.is_scored and not (spec.reward or recipe.reward.model.path or spec.has_own_workflow):
        raise UserError("reward.name=null leaves no reward; name a reward function, or set reward.model.path")
    if spec.reward and not any(part.weight for part in spec.reward) and not recipe.reward.model.path:
        raise UserError(f"{spec.reward[0].key}.weight=0 leaves no reward; give one part a weight")
    sampling = spec.sampling
    if not sampling.temperature and (sampling.samples > 1 or sampling.top_k or sampling.top_p < 1):
        raise UserError(f"{spec.key} is greedy, so passes, top_k and top_p have no effect; set eval.preset=standard")


def _check_buffer(recipe: Recipe) -> None:
    if recipe.is_supervised:
        if not recipe.has_both_sides:
            reason = f"{recipe.algorithm.name} trains on the data's own replies"
            raise UserError(f"run.mode={recipe.run.mode} is for reinforcement learning; {reason}")
        return
    rollout = recipe.rollout
    if rollout.max_staleness and rollout.placement != "separate" and recipe.has_both_sides:
        raise UserError(
            f"rollout.max_staleness={rollout.max_staleness} needs rollout.placement=separate: engines that share "
            "the trainer's devices cannot generate while it updates"
        )
    _check_replay(recipe)
    _check_store(recipe)


def _check_replay(recipe: Recipe) -> None:
    buffer, batch = recipe.buffer, recipe.train.prompts_per_step
    for key, least in {"train.prompts_per_step": batch, "buffer.new_per_step": recipe.new_per_step}.items():
        if buffer.capacity and buffer.capacity < least:
            raise UserError(f"buffer.capacity={buffer.capacity} cannot hold one batch: {key} is {least} groups")
    if buffer.reuse_cooldown is None:
        if buffer.priority and recipe.new_per_step < batch:
            raise UserError(
                f"buffer.new_per_step={buffer.new_per_step} is below train.prompts_per_step={batch}, and no group is "
                "used twice, so a batch would never fill; set buffer.reuse_cooldown to allow reuse"
            )
    elif not buffer.priority:
        raise UserError("buffer.reuse_cooldown needs a buffer.priority, such as linear_decay")
    elif not buffer.max_age:
        raise UserError("buffer.reuse_cooldown needs buffer.max_age: how many steps old a replayed group may be")
    elif buffer.max_age <= buffer.reuse_cooldown:
        raise UserError(
            f"buffer.max_age={buffer.max_age} must be above buffer.reuse_cooldown={buffer.reuse_cooldown}, "
            "or every group would be too old when it returns"
        )
    elif buffer.priority == "linear_decay" and recipe.new_per_step >= batch and not recipe.rollout.max_staleness:
        raise UserError(
            f"buffer.new_per_step={recipe.new_per_step} fills every batch with new groups, which linear_decay "
            f"prefers, so none would be replayed; set it below train.prompts_per_step={batch}"
        )


def _check_store(recipe: Recipe) -> None:
    store = recipe.buffer.store
    if store and not isinstance(store, Url) and not store.lower().endswith(".jsonl"):
        raise UserError("buffer.store must be a .jsonl file or a database URL, such as sqlite:///groups.db")
    if recipe.has_both_sides:
        return
    if recipe.rollout.replay_routing:
        raise UserError(
            f"rollout.replay_routing=true cannot be used with run.mode={recipe.run.mode}: the experts' routes go "
            "straight from the engines to the trainer, and a store does not keep them; set it to false"
        )
    if not store:
        raise UserError(f"run.mode={recipe.run.mode} needs buffer.store: a .jsonl file or a database URL")
    if recipe.reads_store and recipe.sft.steps and not (recipe.sft.path or recipe.data.path):
        raise UserError("sft.path is required: the warm-up does not read the store")
    if not recipe.trains and (recipe.sft.steps or recipe.checkpoint.start_from):
        key = "sft.steps" if recipe.sft.steps else "checkpoint.start_from"
        raise UserError(
            f"{key} cannot be used with run.mode=explore, which trains nothing; to explore with a trained model or a "
            "checkpoint, name it in model.path"
        )
