"""Where the loop gets its finished groups."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from rlcore.core.batch import TrainGroup
from rlcore.core.trajectory import Group
from rlcore.data.examples import Example
from rlcore.data.order import Mix
from rlcore.data.row_set import RowSet
from rlcore.monitor.metrics import Metrics, Stopwatch, rollout_metrics
from rlcore.rollout.draws import Draws
from rlcore.rollout.rollouts import Rollouts

State = dict[str, Any]  # what a checkpoint keeps of a part of the controller: JSON, in which a `Group` may stand


class Demand(NamedTuple):
    groups: int
    version: int = 0  # the steps that the run has finished
    steps_after: int = 0  # that this source will serve after this one


@dataclass(frozen=True)
class Taken:
    groups: list[Group]  # to train on
    drawn: list[Group]  # with those that a filter has dropped
    metrics: Metrics
    witnesses: Callable[[], list[TrainGroup]] = list  # further replies of the current weights, for the guard


class Source(Protocol):
    """One that wraps another adds keys to its state, so a run can resume with or without it."""

    def take(self, demand: Demand, clock: Stopwatch) -> Taken: ...

    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...


@dataclass
class RolloutSource:
    """Samples the next prompts with the current weights, and waits for them all."""

    draws: Draws
    rollouts: Rollouts

    def __post_init__(self) -> None:
        self._watch = self.rollouts.new_watch()

    def take(self, demand: Demand, clock: Stopwatch) -> Taken:
        groups = self.rollouts.run(self.draws.assign(demand.groups), self._watch, clock)
        self.draws.close(groups)
        return Taken(groups, groups, rollout_metrics(groups, groups))

    def state(self) -> State:
        return self.draws.state()

    def restore(self, state: State) -> None:
        self.draws.restore(state)


@dataclass
class DataSource:
    """The next rows of a data set, with their own replies."""

    mix: Mix
    sets: dict[str, RowSet[Example]]

    def take(self, demand: Demand, clock: Stopwatch) -> Taken:
        groups = [
            replace(group, draw=number, task_set=name)
            for number, name, row in self.mix.draw(demand.groups)
            for group in self.sets[name].items[row]
        ]
        return Taken(groups, groups, {})

    def state(self) -> State:
        return self.mix.state()

    def restore(self, state: State) -> None:
        self.mix.restore({"drawn": 0} | state)
