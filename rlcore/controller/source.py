"""Where the loop gets its finished groups."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from rlcore.controller.episodes import Assignment
from rlcore.controller.rollouts import Rollouts
from rlcore.core.trajectory import Group
from rlcore.monitor.metrics import Metrics, Stopwatch, rollout_metrics
from rlcore.tasks.data.examples import Example
from rlcore.tasks.data.order import Mix
from rlcore.tasks.data.row_set import RowSet
from rlcore.tasks.task_set import TaskSet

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


@dataclass
class _Drawing:
    """The mix has all of the state: each sample's random stream follows from its draw's number."""

    mix: Mix

    def state(self) -> State:
        return self.mix.state()

    def restore(self, state: State) -> None:
        self.mix.restore(state)


@dataclass
class RolloutSource(_Drawing):
    """Samples the next prompts with the current weights."""

    sets: dict[str, TaskSet]
    rollouts: Rollouts

    def __post_init__(self) -> None:
        self._watch = self.rollouts.new_watch()

    def take(self, count: int, clock: Stopwatch) -> Taken:
        recipe, draws = self.rollouts.recipe, self.mix.draw(count)
        assignments = [
            Assignment(number, self.sets[name], self.sets[name].rows.items[row]) for number, name, row in draws
        ]
        groups = self.rollouts.run(assignments, self._watch, clock, recipe.train.prompts_per_step)
        for draw, group in zip(draws, groups, strict=True):
            if rates := self.mix.orders[draw.set].pass_rates:
                rates.note(
                    draw.row, [each.score.passes(recipe.reward.pass_score) for each in group.samples if each.score]
                )
        return Taken(groups, groups, rollout_metrics(groups, groups))


@dataclass
class DataSource(_Drawing):
    """The next rows of a data set, with their own replies."""

    sets: dict[str, RowSet[Example]]

    def take(self, count: int, clock: Stopwatch) -> Taken:
        groups = [
            replace(group, draw=number, task_set=name)
            for number, name, row in self.mix.draw(count)
            for group in self.sets[name].items[row]
        ]
        return Taken(groups, groups, {})
