"""What is suspicious about a recipe's rows, but may be meant. `check`, `train` and `eval` all say it."""

import re
from typing import Any

import numpy as np

from rlcore.api.run_data import RunData
from rlcore.monitor.console import warn
from rlcore.tasks.data.row_set import RowSet
from rlcore.tasks.data.tasks import Task
from rlcore.tasks.scoring.answers import is_text
from rlcore.tasks.task_set import TaskSet

_ANSWERS_LOOKED_AT = 256


def warn_of_data(data: RunData) -> None:
    for rows in [*data.trained_on, *data.held_out.values()]:
        _warn_of_repeats(rows)
    for held_out in data.held_out.values():
        for trained in data.trained_on:
            _warn_of_overlap(held_out, trained)
    for own in data.task_sets:
        _warn_of_text(own)


def _warn_of_repeats(rows: RowSet[Any]) -> None:
    key = rows.reading.key
    if repeats := len(rows) - len(np.unique(rows.identities)):
        is_held_out = key.startswith("eval.")
        block = "data" if key == "sft" else key
        advice = (
            "intervals and pass@k count them as one problem" if is_held_out else f"{block}.deduplicate=true drops them"
        )
        warn(f"{key}: {repeats:,} row(s) repeat an earlier row's prompt and answer; {advice}")


def _warn_of_overlap(held_out: RowSet[Any], trained: RowSet[Any]) -> None:
    (shared,) = np.nonzero(np.isin(np.array(held_out.questions), np.array(trained.questions)))
    if len(shared):
        first = held_out.items[int(shared[0])]
        where = first.where if isinstance(first, Task) else f"its usable row {shared[0] + 1}"
        warn(f"{held_out.reading.key}: {len(shared):,} prompt(s) are also in {trained.reading.key}, first {where}")


def _warn_of_text(own: TaskSet) -> None:
    """Such an answer passes when it is replayed word for word, but a reply with only its number does not."""
    if any(part.name in ("math", "accuracy") for part in own.spec.reward):
        tasks = (own.rows.items[row] for row in range(0, len(own.rows), len(own.rows) // _ANSWERS_LOOKED_AT + 1))
        texts = [task for task in tasks if re.search(r"[^\W\d] \d", task.reference) and is_text(task.reference)]
        if texts:
            first = f"{texts[0].where}: {texts[0].answer!r:.200}"
            warn(f"{own.spec.key}: {len(texts)} answer(s) with a number in them are compared as text, first {first}")
