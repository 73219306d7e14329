"""Settings of sets, the buffer and the loggers that would silently do nothing. The studio hides them."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from rlcore.config.keys import as_typed, keys_in, value_of
from rlcore.config.schema import Recipe
from rlcore.config.schema.tasks import EvalSampling, EvalSetConfig, Location
from rlcore.config.sets import SINGLE_TURN, evaluation_sets, generated_sets, training_sets
from rlcore.core.errors import UserError
from rlcore.core.urls import Url

Idle = Iterator[tuple[list[str], str]]  # keys or blocks that have no effect, and why
_SAMPLING = [field.name for field in fields(EvalSampling)]


def idle_settings(recipe: Recipe) -> Idle:
    """Not those of another mode: one recipe serves all three."""
    yield from _in_sets(recipe.with_both_sides)
    yield from _in_buffer(recipe)
    if not recipe.checkpoint.enabled and recipe.checkpoint.every_minutes:
        yield ["checkpoint.every_minutes"], "checkpoint.enabled is false"
    for key, path in {"critic": recipe.critic.path, "sft": recipe.sft.path}.items():
        if not path:
            yield [f"{key}.revision"], f"{key}.path is not set"
    if not recipe.log.wandb.project:
        yield keys_in("log.wandb", "project"), "log.wandb.project is not set"
    if not recipe.log.custom:
        yield ["log.args"], "log.custom is empty"


def refuse_idle_settings(recipe: Recipe) -> None:
    for keys, reason in idle_settings(recipe):
        for key in keys:
            parent, _, name = key.rpartition(".")
            block = value_of(recipe, parent)
            if (value := getattr(block, name)) != getattr(type(block)(), name):
                shown = "" if is_dataclass(value) else f"={as_typed(value)}"
                raise UserError(f"{key}{shown} has no effect: {reason}")


def _of(block: str, *names: str) -> list[str]:
    return [f"{block}.{name}" for name in names]


def _in_sets(recipe: Recipe) -> Idle:
    data, generated = recipe.data, generated_sets(recipe)
    if data.sets:
        yield _of("data", *(field.name for field in fields(Location))), "each of data.sets has its own"
    if data.curriculum.name != "difficulty":
        yield _of("data.curriculum", "key", "levels"), "data.curriculum.name is not difficulty"
    if data.curriculum.name != "pass_rate":
        yield _of("data.curriculum", "window", "revisit"), "data.curriculum.name is not pass_rate"
    if recipe.eval.metric == "loss":
        yield _of("eval", *_SAMPLING), "with eval.metric=loss, the model writes no replies"
    if generated and not any(spec.is_multi_turn for spec in generated):
        yield keys_in("workflow", "name"), "no set has a workflow of several turns"
    no_function = "it is for the reward function, and reward.name is not set"
    if not recipe.reward.name:
        yield ["reward.args"], no_function
    if generated and not any(spec.reward for spec in generated):
        yield _of("reward", "timeout", "concurrency", "retries", "retry_seconds"), no_function
    for spec in [*training_sets(recipe), *evaluation_sets(recipe)]:
        if spec.key == "data":  # it has only the recipe's reward and workflow
            continue
        if spec not in generated:
            names = ["reward", "workflow", *_SAMPLING * isinstance(spec.data, EvalSetConfig)]
            yield _of(spec.key, *names), "the model writes no replies to this set"
        elif spec.workflow.name in SINGLE_TURN:
            limits = _of(f"{spec.key}.workflow", "args", "max_turns", "max_tokens")
            yield limits, f"the workflow {spec.workflow.name} has one turn"
        if all(part.label for part in spec.reward):
            yield [f"{spec.key}.reward.args"], "each of the reward's parts has its own"


def _in_buffer(recipe: Recipe) -> Idle:
    buffer = recipe.buffer
    if recipe.is_supervised:
        reason = f"{recipe.algorithm.name} trains on the data's own replies"
        yield ["buffer.store"], f"{reason}; for rows in a database, set data.path and data.table"
        yield ["rollout.max_staleness", *keys_in("buffer")], reason
    if not buffer.priority:
        yield _of("buffer", "args", "new_per_step"), "buffer.priority is not set"
    if not buffer.store:
        yield ["buffer.wait_seconds"], "buffer.store is not set"
        if buffer.reuse_cooldown is None:
            yield ["buffer.max_age"], "no group is replayed; rollout.max_staleness limits the age of the others"
    if not isinstance(buffer.store, Url):
        yield _of("buffer", "retries", "retry_seconds"), "buffer.store is no database"
