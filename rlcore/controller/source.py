"""Where the loop gets its finished groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from rlcore.controller.rollouts import Rollouts
from rlcore.core.engine import Sampling
from rlcore.core.trajectory import Group
from rlcore.monitor.metrics import Metrics, Stopwatch, rollout_metrics
from rlcore.tasks.examples import Example
from rlcore.tasks.order import task_index
from rlcore.tasks.task_set import Task

Item = TypeVar("Item")
State = dict[str, Any]  # what a checkpoint keeps of a part of the controller, as JSON


@dataclass(frozen=True)
class Taken:
    groups: list[Group]  # to train on
    drawn: list[Group]  # with those that a filter has dropped
    metrics: Metrics


class Source(Protocol):
    def take(self, count: int, clock: Stopwatch) -> Taken: ...

    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...


class _Draws:
    """The count of draws is all of the state: the order of the rows and each sample's random stream follow from it."""

    drawn = 0

    def state(self) -> State:
        return {"drawn": self.drawn}

    def restore(self, state: State) -> None:
        self.drawn = state["drawn"]

    def _draw(self, items: Sequence[Item], count: int, seed: int) -> dict[int, Item]:
        self.drawn += count
        return {draw: items[task_index(draw, len(items), seed)] for draw in range(self.drawn - count, self.drawn)}


@dataclass
class RolloutSource(_Draws):
    """Samples the next prompts with the current weights."""

    rollouts: Rollouts
    tasks: list[Task]
    prompts_per_step: int
    group_size: int
    sampling: Sampling

    def take(self, count: int, clock: Stopwatch) -> Taken:
        tasks = self._draw(self.tasks, count, self.rollouts.seed)
        groups = self.rollouts.run(tasks, self.group_size, self.sampling, clock, self.prompts_per_step)
        return Taken(groups, groups, rollout_metrics(groups, groups))


@dataclass
class DataSource(_Draws):
    """The next rows of a data set, with their own replies."""

    examples: list[Example]
    seed: int

    def take(self, count: int, clock: Stopwatch) -> Taken:
        examples = self._draw(self.examples, count, self.seed)
        groups = [replace(group, draw=draw) for draw, example in examples.items() for group in example]
        return Taken(groups, groups, {})
