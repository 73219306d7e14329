"""`rlcore check`: everything about a recipe's data, rewards and workflows that can be known without training.

It reads every row, tries whether each set's reward tells the reference answers from a wrong reply, and plays an episode
of each workflow of several turns.
"""

import asyncio
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rlcore.algorithms.checks import checked_algorithm
from rlcore.chat.format import ChatFormat
from rlcore.chat.marked_text import marked_tree
from rlcore.commands.episode_trial import Weights, play_episodes
from rlcore.config.schema import Recipe
from rlcore.config.sets import COMMAND
from rlcore.core.errors import UserError
from rlcore.core.trajectory import Score
from rlcore.data.prompts import question_of
from rlcore.data.row_set import RowSet, Tally
from rlcore.data.tasks import Task
from rlcore.engines.choice import check_engine_settings
from rlcore.formats.checkpoint import hash_here
from rlcore.monitor.console import printable, say, warn
from rlcore.monitor.loggers import logger_makers
from rlcore.rewards.builtin import FORMS
from rlcore.rewards.function import RewardInputs
from rlcore.rewards.results import Failure
from rlcore.rollout.task_set import TaskSet
from rlcore.run.data import DataReader, reward_pool, warn_of_data
from rlcore.run.experience import check_store_has_rows, check_store_suffices, open_store, replay_queue
from rlcore.run.model_files import architectures_of, read_models, verify_starting_checkpoints
from rlcore.run.resolve import check_contexts, check_policy_layout, with_absolute_paths
from rlcore.run.summary import method, sizes, with_length

_GROUPS_PER_READ = 256
_WRONG = "I do not know."
_ROWS_TO_FIND_THE_FORM = 4
Outcomes = Sequence[Score | Failure]


def check(recipe: Recipe, shown: int, tried: int, played: int, weights: Weights) -> None:
    """Of each set, `shown` rows are printed, the reward is tried on `tried`, and the workflow on `played`."""
    recipe = with_absolute_paths(recipe)
    algorithm, errors = checked_algorithm(recipe), list[str]()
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
                errors += try_reward(own, tried, recipe.reward.pass_score)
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
    lines = ["", method(recipe, algorithm), *sizes(recipe, data, store), "The recipe and every row are valid."]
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
        remedy = "none is left" if config.drop_overlong else f"{key}.drop_overlong=true leaves them out"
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


def try_reward(own: TaskSet, count: int, pass_score: float, *, strict: bool = False) -> list[str]:
    """Tries `count` rows from all over the set. Returns the errors that would stop a run; if `strict`, any failure."""
    key, size = own.spec.key, len(own.rows)
    if not own.spec.reward or not count:
        return []
    tasks = [own.rows.items[int(row)] for row in np.linspace(0, size - 1, min(count, size)).round()]
    answered = [task for task in tasks if task.reference]
    wrong = _score(own, (answered or tasks)[:_ROWS_TO_FIND_THE_FORM], _WRONG)
    if not answered:
        say(f"  reward  no row has an answer to try; the reply {_WRONG!r} gets {_mean(wrong):.3g}")
        return _report_failures(key, tasks, wrong, strict)
    # A reward may want the result in a form that a bare answer does not have.
    forms = [FORMS[own.reply_format].example] if own.reply_format else [form.example for form in FORMS.values()]
    trials = {form: _score(own, answered[:_ROWS_TO_FIND_THE_FORM], form) for form in ["%s", *forms]}
    form = max(trials, key=lambda form: np.nan_to_num(_mean(trials[form]), nan=-np.inf))
    has_worked = any(isinstance(each, Score) for each in trials[form])
    right = _score(own, answered, form) if has_worked else trials[form]
    means = f"get {_mean(right):.3g} on average; a wrong reply gets {_mean(wrong):.3g}"
    written = "" if form == "%s" else f", written as {form % 'ANSWER'!r},"
    say(f"  reward  {len(right)} reference answer(s) from {own.parser.answer_key}{written} {means}")
    low = [
        task
        for task, each in zip(answered, right, strict=False)
        if isinstance(each, Score) and not each.passes(pass_score)
    ]
    if _mean(right) <= _mean(wrong):
        warn(f"{key}: the reward does not prefer the reference answers to a wrong reply")
    elif low:
        warn(f"{key}: {len(low)} reference answer(s) do not pass, first {low[0].where}: {low[0].answer!r:.200}")
    return _report_failures(key, answered, right, strict)


def _report_failures(key: str, tasks: list[Task], outcomes: Outcomes, strict: bool) -> list[str]:
    failures = [
        each.described(task.where) for task, each in zip(tasks, outcomes, strict=False) if isinstance(each, Failure)
    ]
    if len(failures) == len(outcomes):
        return [f"{key}: every trial of the reward has failed; first {failures[0]}"]
    if failures:
        message = f"{key}: {len(failures)} trial(s) of the reward have failed; first {failures[0]}"
        if strict:
            return [message]
        warn(message)
    return []


def _score(own: TaskSet, tasks: list[Task], form: str) -> Outcomes:
    batch = []
    for task in tasks:
        reference = task.reference
        reply = form.replace("%s", reference if form == "%s" else reference.rpartition("####")[2].strip())
        messages = [*task.messages, {"role": "assistant", "content": reply}]
        ids, prompt_messages = own.chat.encode_part(reply).tolist(), len(task.messages) if task.is_chat else None
        known = question_of(task.messages), reply, task.answer, task.row, messages, "stop", ids, reply, task.source
        batch.append(RewardInputs(*known, prompt_messages, (0, 1), [reply]))

    async def one_by_one() -> list[list[Score | Failure]]:
        return await asyncio.gather(*(own.scorer.score([inputs]) for inputs in batch))

    return [outcome for (outcome,) in asyncio.run(one_by_one())]


def _mean(outcomes: Outcomes) -> float:
    return fmean([each.reward for each in outcomes if isinstance(each, Score)] or [np.nan])
