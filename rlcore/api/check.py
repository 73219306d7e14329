"""`rlcore check`: everything about a recipe's data and rewards that can be known without weights."""

from typing import Any

import numpy as np

from rlcore.algorithms.checks import checked_algorithm
from rlcore.api.data_warnings import warn_of_data
from rlcore.api.experience import check_store_suffices, open_store, replay_queue
from rlcore.api.model_files import read_models
from rlcore.api.preflight import check_policy_layout, with_absolute_paths
from rlcore.api.reward_trial import try_reward
from rlcore.api.run_data import DataReader, reward_pool
from rlcore.api.summary import method, settle_length, sizes
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.monitor.console import printable, say
from rlcore.monitor.loggers.fan_out import logger_makers
from rlcore.rollout.choice import check_engine_settings
from rlcore.tasks.chat import ChatFormat
from rlcore.tasks.data.row_set import Faults, RowSet
from rlcore.tasks.data.tasks import Task

_GROUPS_PER_READ = 256


def check(recipe: Recipe, shown: int, tried: int) -> None:
    """Of each set, `shown` rows are printed, and the reward is tried on `tried`."""
    recipe = with_absolute_paths(recipe)
    algorithm, errors = checked_algorithm(recipe), list[str]()
    models = read_models(recipe, algorithm.roles)
    policy = models["policy"]
    check_policy_layout(recipe, policy.architecture)
    if recipe.generates:
        check_engine_settings(recipe.rollout, policy.architecture)
    replay_queue(recipe)
    logger_makers(recipe.log)
    store = open_store(recipe, models)
    with reward_pool(recipe) as pool:
        data = DataReader(recipe, policy, pool, goes_on=True).read()
        task_sets = {own.spec.key: own for own in data.task_sets}
        for rows in [*data.trained_on, *data.held_out.values()]:
            errors += _report(rows)
            for index in range(min(shown, len(rows))):
                _show(rows.items[index], policy.chat)
            if (own := task_sets.get(rows.reading.key)) and rows:
                errors += try_reward(own, tried, recipe.reward.pass_score)
    warn_of_data(data)
    if errors:
        raise UserError("\n".join(errors))
    settle_length(recipe, data, store)
    if store and recipe.run.mode == "train":
        check_store_suffices(recipe, store)
        for position in range(0, store.count(), _GROUPS_PER_READ):
            store.read(position, _GROUPS_PER_READ)
    lines = ["", method(recipe, algorithm), *sizes(recipe, data, store), "The recipe and every row are valid."]
    say("\n".join(lines))


def _report(rows: RowSet[Any]) -> list[str]:
    """Returns what would stop a run."""
    config, key = rows.reading.config, rows.reading.key
    say(f"\n{key}: {len(rows):,} usable row(s) in {config.path}")
    if rows.lengths:
        cuts = np.percentile(rows.lengths, [0, 50, 90, 99, 100], method="inverted_cdf")
        labels = ["shortest", "median", "90%", "99%", "longest"]
        say(f"  tokens  {', '.join(f'{label} {cut:,.0f}' for label, cut in zip(labels, cuts, strict=True))}")
    _list(rows.overlong, "too long")
    _list(rows.bad, "not valid")
    errors = (
        [f"{key} has {rows.bad.count:,} row(s) that are not valid; first {rows.bad.first[0]}"] if rows.bad.count else []
    )
    if rows.overlong.count and not (config.drop_overlong and rows):
        remedy = "none is left" if config.drop_overlong else f"{key}.drop_overlong=true leaves them out"
        errors.append(f"{key} has {rows.overlong.count:,} row(s) that are too long; {remedy}")
    return errors


def _list(faults: Faults, what: str) -> None:
    if faults.count:
        say(f"  {faults.count:,} row(s) are {what}:")
        say("\n".join(f"    {line}" for line in [*faults.first, *["..."] * (faults.count > len(faults.first))]))


def _show(item: Any, chat: ChatFormat) -> None:
    """Decoded from the ids, so that it is what the model gets."""
    if isinstance(item, Task):
        say(f"--- {item.where}: {len(item.prompt_ids)} tokens, with the answer {item.answer!r:.200}")
        say(printable(chat.decode(item.prompt_ids)) + "▌")
        return
    for group in item:
        for trajectory in (sample.trajectory for sample in group.samples):
            say("--- an example, with what is trained on between ⟦ and ⟧")
            cuts = np.flatnonzero(np.diff(trajectory.mask)) + 1
            parts = zip(np.split(trajectory.ids, cuts), np.split(trajectory.mask, cuts), strict=True)
            reply = "".join(f"⟦{chat.decode(ids)}⟧" if mask[0] else chat.decode(ids) for ids, mask in parts)
            say(printable(chat.decode(group.prompt_ids) + reply))
