"""Where the loop gets its finished groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from rlcore.controller.rollouts import Rollouts
from rlcore.core.engine import Sampling
from rlcore.core.trajectory import Group
from rlcore.monitor.metrics import Metrics, Stopwatch, rollout_metrics
from rlcore.tasks.examples import Example
from rlcore.tasks.order import task_index
from rlcore.tasks.task_set import Task

Item = TypeVar("Item")


@dataclass(frozen=True)
class Taken:
    groups: list[Group]  # to train on
    drawn: list[Group]  # with those that a filter has dropped
    metrics: Metrics


class Source(Protocol):
    def take(self, count: int, clock: Stopwatch) -> Taken: ...


@dataclass
class RolloutSource:
    """Samples the next prompts with the current weights."""

    rollouts: Rollouts
    tasks: list[Task]
    prompts_per_step: int
    group_size: int
    sampling: Sampling
    drawn: int = 0

    def take(self, count: int, clock: Stopwatch) -> Taken:
        tasks = _draws(self.tasks, self.drawn, count, self.rollouts.seed)
        self.drawn += count
        groups = self.rollouts.run(tasks, self.group_size, self.sampling, clock, self.prompts_per_step)
        return Taken(groups, groups, rollout_metrics(groups, groups))


@dataclass
class DataSource:
    """The next rows of a data set, with their own replies."""

    examples: list[Example]
    seed: int
    drawn: int = 0

    def take(self, count: int, clock: Stopwatch) -> Taken:
        examples = _draws(self.examples, self.drawn, count, self.seed)
        self.drawn += count
        groups = [replace(group, draw=draw) for draw, example in examples.items() for group in example]
        return Taken(groups, groups, {})


def _draws(items: Sequence[Item], start: int, count: int, seed: int) -> dict[int, Item]:
    return {draw: items[task_index(draw, len(items), seed)] for draw in range(start, start + count)}
