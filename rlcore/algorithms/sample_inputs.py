"""What an estimator, a statistic or a filter may ask for about the samples: a list with an entry for each of them."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from rlcore.algorithms.formula import Formula
from rlcore.core.errors import UserError
from rlcore.core.trajectory import Group, Sample

Pair = tuple[Group, Sample]

# Each makes a copy, so that a function which changes its inputs spoils nothing.
_OF_SAMPLE: dict[str, Callable[[Sample], Any]] = {
    "parts": lambda sample: dict(sample.score.parts if sample.score else {}),
    "finish_reason": lambda sample: sample.trajectory.finish_reason,
    "response_ids": lambda sample: sample.trajectory.ids[sample.trajectory.mask],
    "engine_logprobs": lambda sample: sample.trajectory.logprobs[sample.trajectory.mask],
    "turn_lengths": lambda sample: np.array(sample.trajectory.turn_lengths),
}
_COUNTS: dict[str, Callable[[Sample], int]] = {
    "lengths": lambda sample: sample.trajectory.scored,
    "turns": lambda sample: len(sample.trajectory.turn_lengths),
}
_OF_GROUP: dict[str, Callable[[Group], Any]] = {
    "prompt_ids": lambda group: group.prompt_ids.copy(),
    "row": lambda group: deepcopy(group.row),
    "set_name": lambda group: group.task_set,
}
GROUP_INPUTS = tuple(_OF_GROUP)
SAMPLE_INPUTS = (*_COUNTS, *_OF_SAMPLE, *_OF_GROUP)


def sample_input(name: str, pairs: Sequence[Pair]) -> Any:
    """One of `SAMPLE_INPUTS`. The samples of a group share one copy of what belongs to the group."""
    if name in _COUNTS:
        return np.array([_COUNTS[name](sample) for _, sample in pairs], np.int64)
    if name in _OF_SAMPLE:
        return [_OF_SAMPLE[name](sample) for _, sample in pairs]
    groups = {id(group): group for group, _ in pairs}
    copies = {key: _OF_GROUP[name](group) for key, group in groups.items()}
    return [copies[id(group)] for group, _ in pairs]


def require_rows(groups: Collection[Group], reader: Formula | None, where: str, remedy: str) -> None:
    """`reader` is the function that names `row`, if any. Only a run that has one keeps the rows with its groups."""
    if reader and any(group.row is None for group in groups):
        raise UserError(f"{reader.label} takes the argument `row`, but {where} has groups without their rows; {remedy}")
