"""`rlcore check`: everything about a recipe's data, rewards and workflows that can be known without training.

It reads every row, tries whether each set's reward tells the reference answers from a wrong reply, and plays an episode
of each workflow of several turns.
"""

from typing import Any

import numpy as np

from rlcore.algorithms.checks import checked_algorithm
from rlcore.chat.format import ChatFormat
from rlcore.chat.marked_text import marked_tree
from rlcore.commands.episode_trial import Weights, play_episodes
from rlcore.commands.reward_trial import RewardTrial
from rlcore.config.schema import Recipe
from rlcore.config.sets import COMMAND
from rlcore.core.errors import UserError
from rlcore.data.row_set import RowSet, Tally
from rlcore.data.tasks import Task
from rlcore.engines.choice import check_engine_settings
from rlcore.formats.checkpoint import hash_here
from rlcore.monitor.console import printable, say
from rlcore.monitor.loggers import logger_makers
from rlcore.run.data import DataReader, reward_pool, warn_of_data
from rlcore.run.experience import check_store_has_rows, check_store_suffices, open_store, replay_queue
from rlcore.run.model_files import architectures_of, read_models, verify_starting_checkpoints
from rlcore.run.resolve import check_contexts, check_policy_layout, with_absolute_paths
from rlcore.run.summary import method, sizes, with_length

_GROUPS_PER_READ = 256


def check(recipe: Recipe, shown: int, tried: int, played: int, weights: Weights, form: str | None = None) -> None:
    """Of each set, `shown` rows are printed, the reward is tried on `tried`, and the workflow on `played`.

    `form` is the reply that the reward expects, with %s for the answer. Without it, the form is guessed.
    """
    recipe = with_absolute_paths(recipe)
    algorithm, errors = checked_algorithm(recipe), list[str]()
    in_doubt = []  # the sets whose reward may be broken
    models = read_models(recipe, algorithm.roles)
    verify_starting_checkpoints(models.values(), hash_here)
    policy = models["policy"]
    check_policy_layout(recipe, architectures_of(models))
    if recipe.generates:
        check_engine_settings(recipe.rollout, policy.architecture)
    replay_queue(recipe)
    logger_makers(recipe.log)
    store = open_store(recipe, models)
    with reward_pool(recipe) as pool:
        data = DataReader(recipe, policy, pool, keep_going=True).read()
        check_contexts(models, data.longest_trained)
        task_sets = {own.spec.key: own for own in data.task_sets}
        for rows in [*data.trained_on, *data.held_out.values()]:
            own = task_sets.get(rows.block.key)
            has_prompts = not own or bool(own.spec.data.prompt_key and own.spec.workflow.name != COMMAND)
            errors += _report(rows, has_prompts)
            for index in range(min(shown, len(rows))):
                _show(rows.items[index], policy.chat, has_prompts, has_answers=bool(own and own.spec.is_scored))
            if own and rows:
                trial = RewardTrial(own, recipe.reward.pass_score, form)
                errors += trial.run(tried)
                if trial.is_in_doubt:
                    in_doubt.append(own.spec.key)
        if not errors:  # sets that share a workflow would show the same
            by_workflow = {repr(own.spec.workflow): own for own in data.task_sets[::-1] if own.spec.is_multi_turn}
            errors = play_episodes(recipe, policy, list(by_workflow.values())[::-1], played, weights)
    warn_of_data(data)
    if errors:
        raise UserError("\n".join(errors))
    recipe = with_length(recipe, data, store)
    if store and recipe.reads_store:
        check_store_suffices(recipe, store)
        check_store_has_rows(recipe, algorithm, store)
        for position in range(0, store.count(), _GROUPS_PER_READ):
            store.read(position, _GROUPS_PER_READ)
    doubt = f", but the reward is UNCONFIRMED for {', '.join(in_doubt)}; see above" if in_doubt else ""
    lines = ["", method(recipe, algorithm), *sizes(recipe, data, store), f"The recipe and every row are valid{doubt}."]
    say("\n".join(lines))


def _report(rows: RowSet[Any], has_prompts: bool) -> list[str]:
    """Returns what would stop a run."""
    config, key = rows.block.config, rows.block.key
    say(f"\n{key}: {len(rows):,} usable row(s) in {config.path}")
    if rows.lengths and has_prompts:
        cuts = np.percentile(rows.lengths, [0, 50, 90, 99, 100], method="inverted_cdf")
        labels = ["shortest", "median", "90%", "99%", "longest"]
        say(f"  tokens  {', '.join(f'{label} {cut:,.0f}' for label, cut in zip(labels, cuts, strict=True))}")
    _list(rows.overlong, "too long")
    _list(rows.bad, "not valid")
    errors = []
    if rows.bad.count:
        errors.append(f"{key} has {rows.bad.count:,} row(s) that are not valid; first {rows.bad.first[0]}")
    if rows.overlong.count and not (config.drop_overlong and rows):
        remedy = (
            f"{key}.drop_overlong=true leaves them out" if rows else f"no row is left; first {rows.overlong.first[0]}"
        )
        errors.append(f"{key} has {rows.overlong.count:,} row(s) that are too long; {remedy}")
    return errors


def _list(faults: Tally, what: str) -> None:
    if faults.count:
        say(f"  {faults.count:,} row(s) are {what}:")
        say("\n".join(f"    {line}" for line in faults.first))
        if faults.count > len(faults.first):
            say("    ...")


def _show(item: Any, chat: ChatFormat, has_prompts: bool, has_answers: bool) -> None:
    """Decoded from the ids, so that it is what the model gets."""
    if not has_prompts:
        say(f"--- {item.where}: the workflow writes the prompts, and gets the row {item.row!r:.500}")
        return
    if isinstance(item, Task):
        say(
            f"--- {item.where}: {len(item.prompt_ids)} tokens" + f", with the answer {item.answer!r:.200}" * has_answers
        )
        say(printable(chat.decode(item.prompt_ids)) + "▌")
        return
    for sample in item.samples:
        say("--- an example, with what is trained on between ⟦ and ⟧")
        say(printable(marked_tree(chat.decode, item.prompt_ids, sample.trajectory)))
