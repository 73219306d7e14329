"""Settings of staleness, the buffer and the run's mode that contradict one another."""

from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.core.urls import Url


def check_buffer(recipe: Recipe) -> None:
    if recipe.is_supervised:
        if (mode := recipe.run.mode) != "both":
            reason = f"{recipe.algorithm.name} trains on the data's own replies"
            raise UserError(f"run.mode={mode} is for reinforcement learning; {reason}")
        return
    rollout = recipe.rollout
    if rollout.max_staleness and rollout.placement != "separate" and recipe.run.mode == "both":
        raise UserError(
            f"rollout.max_staleness={rollout.max_staleness} needs rollout.placement=separate: engines that share "
            "the trainer's devices cannot generate while it updates"
        )
    _check_sizes(recipe)
    _check_store(recipe)


def _check_sizes(recipe: Recipe) -> None:
    buffer, batch = recipe.buffer, recipe.train.prompts_per_step
    for key, least in {"train.prompts_per_step": batch, "buffer.new_per_step": recipe.new_per_step}.items():
        if buffer.capacity and buffer.capacity < least:
            raise UserError(f"buffer.capacity={buffer.capacity} cannot hold one batch: {key} is {least} groups")
    if buffer.reuse_cooldown is None:
        if buffer.priority and recipe.new_per_step < batch:
            raise UserError(
                f"buffer.new_per_step={buffer.new_per_step} is below train.prompts_per_step={batch}, and no group "
                "is used twice; set buffer.reuse_cooldown"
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
    store, mode = recipe.buffer.store, recipe.run.mode
    if store and not isinstance(store, Url) and not store.lower().endswith(".jsonl"):
        raise UserError("buffer.store must be a .jsonl file or a database URL, such as sqlite:///groups.db")
    if mode == "both":
        return
    if not store:
        raise UserError(f"run.mode={mode} needs buffer.store: a .jsonl file or a database URL")
    if mode == "train" and recipe.sft.steps and not (recipe.sft.path or recipe.data.path):
        raise UserError("sft.path is required: the warm-up does not read the store")
    if mode == "explore" and (recipe.sft.steps or recipe.checkpoint.start_from):
        key = "sft.steps" if recipe.sft.steps else "checkpoint.start_from"
        raise UserError(
            f"{key} does not go with run.mode=explore, which trains nothing; "
            "to explore with a trained model or a checkpoint, name it in model.path"
        )
