"""For `rlcore check`: does a set's reward tell its reference answers from a wrong reply?"""

import asyncio
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from rlcore.core.trajectory import Score
from rlcore.monitor.console import say, warn
from rlcore.tasks.data.prompts import question_of
from rlcore.tasks.data.tasks import Task
from rlcore.tasks.scoring.conventions import RewardInputs
from rlcore.tasks.scoring.failures import Failure
from rlcore.tasks.scoring.forms import FORMS
from rlcore.tasks.task_set import TaskSet

_WRONG = "I do not know."
_ROWS_TO_FIND_THE_FORM = 4
Outcomes = Sequence[Score | Failure]


def try_reward(own: TaskSet, count: int, pass_score: float, *, strict: bool = False) -> list[str]:
    """On rows from all over the set. Returns what would stop a run, or if `strict`, any failure."""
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
    some = [f"{key}: {len(failures)} trial(s) of the reward have failed; first {first}" for first in failures[:1]]
    if some and not strict:
        warn(some.pop())
    return some


def _score(own: TaskSet, tasks: list[Task], form: str) -> Outcomes:
    batch = []
    for task in tasks:
        reference = task.reference
        reply = form.replace("%s", reference if form == "%s" else reference.rpartition("####")[2].strip())
        messages = [*task.messages, {"role": "assistant", "content": reply}]
        ids, prompt_messages = own.chat.encode_part(reply).tolist(), len(task.messages) if task.is_chat else None
        known = question_of(task.messages), reply, task.answer, task.row, messages, "stop", ids, reply, task.source
        batch.append(RewardInputs(*known, prompt_messages, (0, 1)))

    async def one_by_one() -> list[list[Score | Failure]]:
        return await asyncio.gather(*(own.rule.score([inputs]) for inputs in batch))

    return [outcome for (outcome,) in asyncio.run(one_by_one())]


def _mean(outcomes: Outcomes) -> float:
    return fmean([each.reward for each in outcomes if isinstance(each, Score)] or [np.nan])
