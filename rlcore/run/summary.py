"""The sizes that a recipe and its data imply, and the lines that tell the user."""

import math
import shlex
from collections.abc import Iterator

from rlcore.algorithms.registry import Algorithm
from rlcore.buffer.store import Store
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.core.files import read_json
from rlcore.formats.checkpoint import by_step
from rlcore.run.data import RunData
from rlcore.run.experience import stored_steps
from rlcore.run.folder import RunFolder


def with_length(recipe: Recipe, data: RunData, store: Store | None) -> Recipe:
    """A copy in which `train.steps` alone says how long the run is."""
    train = recipe.train
    if train.steps:
        steps = train.steps
    elif store and recipe.reads_store:  # train.epochs was for the runs that filled it
        steps = stored_steps(recipe, store)
    else:
        steps = max(1, math.ceil(round((train.epochs or 1) * data.rows / _new_prompts(recipe), 9)))
    check_length(recipe, steps)
    return recipe.with_values({"train.steps": steps, "train.epochs": None})


def check_length(recipe: Recipe, steps: int) -> None:
    if late := [step for step in recipe.run.profile_steps if step > recipe.sft.steps + steps]:
        raise UserError(f"run.profile_steps has {late[0]}, but the run ends at step {recipe.sft.steps + steps}")
    if recipe.critic.warmup_steps >= steps and recipe.trains:
        raise UserError(
            f"critic.warmup_steps={recipe.critic.warmup_steps} would freeze the policy for all of "
            f"train.steps={steps}; lower it, or train for more steps"
        )


def method(recipe: Recipe, algorithm: Algorithm) -> str:
    """The line on the algorithm."""
    config, loss = recipe.algorithm, algorithm.policy_loss
    if recipe.is_supervised:
        return f"method  {config.name}"
    if not recipe.trains:
        work = "generate, score and store" if config.learns_from_rewards else "generate and store"
        return f"method  explore: {work}, with weights that do not change"
    clips = f" at -{config.clip_low:g}/+{config.clip_high:g}" if loss.takes("clip_high") else ""
    details = [
        "no reward"
        if algorithm.estimator.name == "none"
        else f"advantage {algorithm.estimator.name}{', whitened' if config.whiten else ''}",
        f"loss {loss.name}{clips}, by {config.aggregation}",
    ]
    if config.teacher_coef:
        details.append(f"{config.teacher_kl} KL {config.teacher_coef:g} from the teacher")
    if config.kl_coef:
        details.append(f"KL {config.kl_coef:g} in the {config.kl_in}")
    if config.overlong_penalty:
        details.append(f"overlong penalty {config.overlong_penalty:g}")
    if config.statistics:
        details.append(f"statistics {config.statistics}")
    if (dynamic := config.dynamic_sampling).is_on:
        details.append("dynamic sampling" + (f" by {dynamic.filter}" if dynamic.filter else ""))
    return f"method  {config.name}: {'; '.join(details)}"


def sizes(recipe: Recipe, data: RunData, store: Store | None) -> list[str]:
    """The lines on the mix of sets, the batch, the buffer and the run's length."""
    return [*_mix(recipe, data), _batch(recipe), *_buffer(recipe, store), _length(recipe, data.rows)]


def _mix(recipe: Recipe, data: RunData) -> Iterator[str]:
    weights = data.weights(recipe)
    if len(weights) > 1:
        total = sum(weights.values())
        shares = [f"{own / total:.0%} {name} ({len(data.training[name]):,} rows)" for name, own in weights.items()]
        yield f"mix     {', '.join(shares)}"


def _batch(recipe: Recipe) -> str:
    train, prompts, size = recipe.train, recipe.train.prompts_per_step, recipe.algorithm.group_size
    batch = f"{prompts} rows" if recipe.is_supervised else f"{prompts} prompts x {size} samples = {prompts * size}"
    epochs = f" x {train.update_epochs} epochs" if train.update_epochs > 1 else ""
    return f"batch   {batch} per step, in {train.minibatches} mini-batch(es){epochs}"


def _length(recipe: Recipe, rows: int) -> str:
    steps = recipe.train.steps or 0
    warm_up = f"{recipe.sft.steps} steps of SFT, then " if recipe.sft.steps else ""
    skips_tasks = recipe.algorithm.dynamic_sampling.is_on or recipe.data.curriculum.name == "pass_rate"
    at_least = "at least " if skips_tasks else ""
    epochs = f" = {at_least}{steps * _new_prompts(recipe) / rows:.3g} epochs of {rows} tasks" if rows else ""
    return f"length  {warm_up}{steps} step{'s' * (steps != 1)}{epochs}"


def _new_prompts(recipe: Recipe) -> int:
    return recipe.new_per_step if recipe.trains else recipe.train.prompts_per_step


def _buffer(recipe: Recipe, store: Store | None) -> Iterator[str]:
    buffer, staleness = recipe.buffer, recipe.rollout.max_staleness
    if staleness and recipe.has_both_sides:
        yield f"overlap generation runs up to {staleness} step(s) ahead of training"
    if buffer.priority and recipe.trains:
        reuse = f"a used one sits out {buffer.reuse_cooldown} step(s), up to the age of {buffer.max_age}"
        details = (
            f"{recipe.new_per_step} new group(s) per step; {'no reuse' if buffer.reuse_cooldown is None else reuse}"
        )
        yield f"replay  by {buffer.priority}: {details}"
    if store:
        yield f"store   {store.name}, which holds {store.count():,} group(s)"
    if recipe.eval.sets and not recipe.has_both_sides:
        yield f"eval    none with run.mode={recipe.run.mode}; `rlcore eval` does it"


def outcome(recipe: Recipe, folder: RunFolder) -> str:
    """A finished run's last lines."""
    if not recipe.trains:
        return f"The groups are in {recipe.buffer.store}"
    lines, last = [], by_step(folder.path).get(folder.finished_at or 0)
    if "bfloat16" in map(read_json(folder.final / "config.json").get, ("dtype", "torch_dtype")):
        if last:
            export = ["rlcore", "convert", "megatron-to-hf", str(last), f"{folder.final}-fp32", "--dtype", "float32"]
            export += ["model.implementation=transformers"] * (recipe.model.implementation == "transformers")
            lines += [f"The fp32 master weights, which keep updates too small for bf16, are in {last}"]
            lines += [f"To export them: {shlex.join(export)}"]
        else:
            lines += ["Without a checkpoint, the fp32 master weights are gone; only their bf16 rounding is kept."]
    return "\n".join([*lines, f"The trained model is in {folder.final}"])
