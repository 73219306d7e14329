"""Trying a set's reward on replies that hold its reference answers, and on replies that hold wrong ones.

A reward may want the answer in a form that rlcore cannot know, so a low score alone proves no fault. A warning needs
more: that the form is known, that some answers pass in it and others do not, or that wrong answers do as well.
"""

import asyncio
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from rlcore.commands.reply_forms import COMMON_FORMS, forms_asked_for
from rlcore.core.trajectory import Score
from rlcore.data.prompts import question_of
from rlcore.data.tasks import Task
from rlcore.monitor.console import printable, say, warn
from rlcore.rewards.builtin import FORMS
from rlcore.rewards.function import RewardInputs
from rlcore.rewards.results import Failure
from rlcore.rollout.task_set import TaskSet

_NO_ANSWER = "I do not know."
_ROWS_TO_FIND_THE_FORM = 4
_INDENT = " " * len("  reward  ")
_STATE_THE_FORM = "If it expects another form, tell `rlcore check`, as in --reply 'Result = ANSWER'."
Outcomes = Sequence[Score | Failure]


@dataclass
class RewardTrial:
    own: TaskSet
    pass_score: float
    stated_form: str | None = None  # with %s for the answer
    strict: bool = False  # a single failure is an error
    is_in_doubt: bool = field(default=False, init=False)  # `run` has found no sign that it tells good replies from bad

    def run(self, count: int) -> list[str]:
        """Tries `count` rows from all over the set. Returns the errors that would stop a run."""
        size = len(self.own.rows)
        if not self.own.spec.reward or not count:
            return []
        tasks = [self.own.rows.items[int(row)] for row in np.linspace(0, size - 1, min(count, size)).round()]
        if answered := [task for task in tasks if task.reference]:
            return self._compare(answered)
        outcomes = self._score(few := tasks[:_ROWS_TO_FIND_THE_FORM], [_NO_ANSWER] * len(few))
        say(f"  reward  no row has an answer to try; the reply {_NO_ANSWER!r} {_gets(outcomes)}")
        if self._has_users_code and {each.reward for each in _scores(outcomes)} == {0}:
            self._unconfirmed(
                "without an answer, there is no right reply to try.",
                "After a short run, see whether any reply in its folder samples/ has earned more than 0.",
            )
        return self._report_failures(few, outcomes)

    def _compare(self, tasks: list[Task]) -> list[str]:
        few, key = tasks[:_ROWS_TO_FIND_THE_FORM], self.own.spec.key
        trials = self._try_forms(few)
        form = max(trials, key=lambda form: np.nan_to_num(_mean(trials[form]), nan=-np.inf))
        if math.isnan(_mean(trials[form])):
            return self._report_failures(few, trials[form])
        right = self._score(tasks, [_written(form, task) for task in tasks])
        wrong = self._score(few, [_written_wrongly(form, task, tasks) for task in few])
        written = "" if form == "%s" else f", written as {form.replace('%s', 'ANSWER')!r},"
        answers = f"{len(right)} reference answer(s) from {self.own.parser.answer_key}{written}"
        say(printable(f"  reward  {answers} get {_mean(right):.3g} on average; a wrong reply {_gets(wrong)}"))
        if {"answer", "row"} & set(self.own.scorer.needs.fields):  # otherwise it cannot tell right from wrong
            self._judge(tasks, right, wrong, list(trials))
        elif self._has_users_code:
            self._judge_without_answers(few, [*right, *wrong, *(each for own in trials.values() for each in own)])
        if any(isinstance(each, Failure) for each in right):
            return self._report_failures(tasks, right)
        if not self._passes(right):  # the form that it wants may be one in which it has failed
            return self._report_failures(few * len(trials), [each for own in trials.values() for each in own])
        if isinstance(unanswered := self._score(few[:1], [_NO_ANSWER])[0], Failure):
            warn(
                f"{key}: the reward fails on a reply without an answer, such as {_NO_ANSWER!r}. Return a low score "
                f"for those, since too many failures end a run. The error of {unanswered.described(few[0].where)}"
            )
        return []

    def _try_forms(self, tasks: list[Task]) -> dict[str, Outcomes]:
        """First the forms that rlcore's own rewards read. Then further guesses, until the answers pass in one."""
        guesses: list[str]
        if self.stated_form:
            usual, guesses = [self.stated_form], []
        elif self.own.reply_format:
            usual, guesses = ["%s", FORMS[self.own.reply_format].example], []
        else:
            usual = ["%s", *(form.example for form in FORMS.values())]
            texts = [text for message in tasks[0].messages if isinstance(text := message.get("content"), str)]
            guesses = [*forms_asked_for("\n".join(texts)), *COMMON_FORMS] if self._has_users_code else []
        trials: dict[str, Outcomes] = {}
        for form in dict.fromkeys([*usual, *guesses]):
            if form not in usual and any(map(self._passes, trials.values())):
                break
            trials[form] = self._score(tasks, [_written(form, task) for task in tasks])
        return trials

    def _judge(self, tasks: list[Task], right: Outcomes, wrong: Outcomes, forms: list[str]) -> None:
        key, is_preferred = self.own.spec.key, not _mean(right) <= _mean(wrong)
        pairs = zip(tasks, right, strict=True)
        low = [task for task, each in pairs if isinstance(each, Score) and not each.passes(self.pass_score)]
        is_form_known = bool(self.stated_form or self.own.reply_format or not self._has_users_code)
        if not self._passes(right) and self._warn_of_types(tasks[:_ROWS_TO_FIND_THE_FORM], forms):
            self.is_in_doubt = True
        elif not is_preferred and (is_form_known or self._passes(right) or _mean(right) < _mean(wrong)):
            self.is_in_doubt = True
            warn(
                f"{key}: the reward does not prefer the reference answers to a wrong reply, so it cannot teach right "
                f"answers. Check how it compares a reply with the column {self.own.parser.answer_key}"
            )
        elif low and (is_form_known or self._passes(right)):
            warn(
                f"{key}: {len(low)} reference answer(s) do not pass, first {low[0].where}: {low[0].answer!r:.200}. "
                f"To pass, a reply needs an accuracy of 1, or else a reward of reward.pass_score={self.pass_score:g}"
            )
        elif low and is_preferred:
            say(
                f"{_INDENT}Right answers earn more, but less than reward.pass_score={self.pass_score:g}, so pass@k "
                f"counts them as wrong.\n{_INDENT}If {_mean(right):.3g} is the full score, lower that key. "
                f"{_STATE_THE_FORM}"
            )
        elif low:
            self._unconfirmed(f"right answers earn no more than wrong ones, in {len(forms)} forms of reply.")

    def _judge_without_answers(self, tasks: list[Task], outcomes: Outcomes) -> None:
        """A reward that does not read the answer, such as one for the form, must still tell some replies apart."""
        if len(rewards := {each.reward for each in _scores(outcomes)}) > 1:
            return
        if {each.reward for each in _scores(self._score(tasks[:1], [_NO_ANSWER]))} == rewards:
            self._unconfirmed("it has given every reply the same score.")

    def _unconfirmed(self, reason: str, advice: str = f"It may have a bug. {_STATE_THE_FORM}") -> None:
        self.is_in_doubt = True
        say(f"{_INDENT}The reward is UNCONFIRMED: {reason}\n{_INDENT}{advice}")

    def _warn_of_types(self, tasks: list[Task], forms: list[str]) -> bool:
        """A common bug: the reward compares "7" with 7. It shows when the answers pass with the other type."""
        column = self.own.parser.answer_key or "answer"
        retyped = [other for task in tasks if (other := _retyped(task, column))]
        if not (retyped and self._has_users_code):
            return False
        if not any(self._passes(self._score(retyped, [_written(form, each) for each in retyped])) for form in forms):
            return False
        held, wanted = ("numbers", "text") if isinstance(retyped[0].answer, str) else ("text", "numbers")
        warn(
            f"{self.own.spec.key}: the reward rejects the reference answers, because the column {column} holds {held} "
            f"and the reward compares {wanted}. Convert the answer in the reward"
        )
        return True

    @property
    def _has_users_code(self) -> bool:
        return any(":" in part.name for part in self.own.spec.reward)

    def _passes(self, outcomes: Outcomes) -> bool:
        return any(each.passes(self.pass_score) for each in _scores(outcomes))

    def _report_failures(self, tasks: list[Task], outcomes: Outcomes) -> list[str]:
        key, pairs = self.own.spec.key, zip(tasks, outcomes, strict=True)
        failures = [each.described(task.where) for task, each in pairs if isinstance(each, Failure)]
        if len(failures) == len(outcomes):
            return [f"{key}: every trial of the reward has failed; first {failures[0]}"]
        if failures:
            message = f"{key}: {len(failures)} trial(s) of the reward have failed; first {failures[0]}"
            if self.strict:
                return [message]
            warn(message)
        return []

    def _score(self, tasks: list[Task], replies: list[str]) -> Outcomes:
        batch = []
        for task, reply in zip(tasks, replies, strict=True):
            messages = [*task.messages, {"role": "assistant", "content": reply}]
            ids = self.own.chat.encode_part(reply).tolist()
            known = question_of(task.messages), reply, task.answer, task.row, messages, "stop", ids, reply, task.source
            batch.append(RewardInputs(*known, len(task.messages) if task.is_chat else None, (0, 1), [reply]))

        async def one_by_one() -> list[list[Score | Failure]]:
            return await asyncio.gather(*(self.own.scorer.score([inputs]) for inputs in batch))

        return [outcome for (outcome,) in asyncio.run(one_by_one())]


def _result(task: Task) -> str:
    """GSM8K's answers are whole solutions, which end with `#### 12`."""
    return task.reference.rpartition("####")[2].strip()


def _written(form: str, task: Task) -> str:
    return task.reference if form == "%s" else form.replace("%s", _result(task))


def _written_wrongly(form: str, task: Task, others: list[Task]) -> str:
    """Another row's answer in the same form, so that a reward for the form alone does not look like a judge."""
    for other in reversed(others):
        if _result(other) not in str(task.answer) and _result(task) not in _result(other):
            return _written(form, other)
    return form.replace("%s", _NO_ANSWER)


def _retyped(task: Task, column: str) -> Task | None:
    """The task with its number as text, or its text as a number."""
    answer: str | float
    if isinstance(task.answer, int | float):
        answer = str(task.answer)
    elif isinstance(task.answer, str) and re.fullmatch(r"-?\d{1,15}(\.\d+)?", task.answer):
        answer = float(task.answer) if "." in task.answer else int(task.answer)
    else:
        return None
    return replace(task, answer=answer, row=task.row | {column: answer} if column in task.row else task.row)


def _scores(outcomes: Outcomes) -> list[Score]:
    return [each for each in outcomes if isinstance(each, Score)]


def _mean(outcomes: Outcomes) -> float:
    return fmean([each.reward for each in _scores(outcomes)] or [math.nan])


def _gets(outcomes: Outcomes) -> str:
    return f"gets {_mean(outcomes):.3g}" if _scores(outcomes) else "makes it fail"
