"""A recipe's experience store and replay queue, checked against its models before any weights load."""

import hashlib
import json
import math
from collections.abc import Mapping

from rlcore.algorithms.registry import Algorithm
from rlcore.algorithms.sample_inputs import require_rows
from rlcore.buffer.replay import Priority, ReplayQueue
from rlcore.buffer.store import ModelInfo, Store
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.core.roles import Role, spec_of
from rlcore.core.stop import StopRequest
from rlcore.monitor.console import advise
from rlcore.run.model_files import ModelFiles


def open_store(recipe: Recipe, models: Mapping[Role, ModelFiles], stop: StopRequest | None = None) -> Store | None:
    """The recipe's store, if it has one. Opening it writes nothing."""
    if not recipe.buffer.store:
        return None
    policy = models["policy"]
    tokenizer = hashlib.sha256(json.dumps(sorted(policy.chat.vocabulary.items())).encode()).hexdigest()[:16]
    context = min(model.architecture.context for role, model in models.items() if spec_of(role).reads_batches)
    needs_rewards = recipe.algorithm.learns_from_rewards
    info = ModelInfo(policy.path, tokenizer, recipe.rollout.temperature, policy.usable_vocab, context, needs_rewards)
    store = Store(recipe.buffer, info, stop)
    if recipe.reads_store:
        _check_has_groups(recipe, store)
    elif recipe.rollout.top_k and not store.holds_supports:
        raise UserError(
            f"buffer.store={store.name} is in the format of an earlier release, which cannot record the candidate "
            f"tokens of rollout.top_k={recipe.rollout.top_k}; use a new store"
        )
    return store


def check_store_has_rows(recipe: Recipe, algorithm: Algorithm, store: Store) -> None:
    """It looks at both ends. A group between them that lacks its row is refused when a step takes it."""
    if algorithm.reader_of_rows and (count := store.count()):
        is_new = not recipe.checkpoint.start_from  # else the first groups may have been used
        groups = [*store.read(count - 1, 1), *(store.read(0, 1) if is_new else ())]
        remedy = "explore into a new store, with a recipe whose function takes `row`"
        require_rows(groups, algorithm.reader_of_rows, f"buffer.store={store.name}", remedy)


def stored_steps(recipe: Recipe, store: Store) -> int:
    """How many steps it takes to read every group of the store.

    The first steps read a whole batch each, because no used group is back from its cooldown yet.
    """
    groups, first = store.count(), max(recipe.train.prompts_per_step, recipe.new_per_step)
    at_first = min(math.ceil(groups / first), 1 + (recipe.buffer.reuse_cooldown or 0))
    return at_first + math.ceil(max(0, groups - at_first * first) / recipe.new_per_step)


def check_store_suffices(recipe: Recipe, store: Store) -> None:
    """Refuses a new run that would use up the store, or outlive its groups, before the last step."""
    if recipe.checkpoint.start_from:
        return
    buffer, steps, count = recipe.buffer, stored_steps(recipe, store), store.count()
    newest = store.read(count - 1, 1)[0].version if count else 0
    age = recipe.sft.steps + (recipe.train.steps or 0) - 1 - newest
    if buffer.max_age and age > buffer.max_age and not (newest and buffer.wait_seconds):
        raise UserError(
            f"buffer.max_age={buffer.max_age} would leave the last steps nothing to train on. Explorers do not get "
            f"the trainer's new weights, so by then the store's newest group is {age} steps old; raise "
            "buffer.max_age, or lower train.steps"
        )
    if not buffer.wait_seconds and not buffer.priority and steps < (recipe.train.steps or 0):
        raise UserError(
            f"buffer.store={store.name} holds {count:,} group(s), enough for {steps} of "
            f"train.steps={recipe.train.steps}; lower train.steps, explore more, or set buffer.wait_seconds to wait "
            "for explorers"
        )


def replay_queue(recipe: Recipe) -> ReplayQueue | None:
    buffer = recipe.buffer
    if not buffer.priority or not recipe.trains:
        return None
    first_use = buffer.max_age if recipe.reads_store else recipe.rollout.max_staleness
    # By default, all that the age limits let it hold; a store's groups may have none.
    steps = 1 + max(buffer.max_age or 0, recipe.rollout.max_staleness)
    capacity = buffer.capacity or steps * max(recipe.train.prompts_per_step, recipe.new_per_step)
    priority = Priority(buffer, has_rewards=recipe.algorithm.learns_from_rewards)
    return ReplayQueue(priority, capacity, buffer.reuse_cooldown, first_use, buffer.max_age)


def _check_has_groups(recipe: Recipe, store: Store) -> None:
    if store.count():
        size, wanted = len(store.read(0, 1)[0].samples), recipe.algorithm.group_size
        if size == 1 < wanted and recipe.algorithm.learns_from_rewards:
            raise UserError(
                f"buffer.store={store.name} has one sample of each prompt, and algorithm.group_size={wanted} "
                "compares several; train with the algorithm that it was explored for"
            )
        if size != wanted:
            advise(f"the store's groups have {size} samples, so algorithm.group_size={wanted} has no effect")
    elif not recipe.buffer.wait_seconds:
        raise UserError(
            f"buffer.store={store.name} {'holds no groups' if store.id else 'does not exist, or is empty'}; "
            "fill it with run.mode=explore, or set buffer.wait_seconds to wait for explorers"
        )
    elif not recipe.train.steps:
        raise UserError(
            f"train.steps is required: buffer.store={store.name} has no groups yet, so the run's length cannot be "
            "derived from it"
        )
