"""DAPO's dynamic sampling: draw until the batch is full of groups whose samples differ."""

import math
from dataclasses import dataclass

from rlcore.config.schema.learning import DynamicSamplingConfig
from rlcore.core.errors import RunError, suggest
from rlcore.core.trajectory import Group
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Metrics, Stopwatch, rollout_metrics
from rlcore.rollout.source import Demand, Source, State, Taken

_KEY = "algorithm.dynamic_sampling"


@dataclass(frozen=True)
class GroupFilter:
    """It sees rewards as they were scored, since a length penalty would make nearly every group differ."""

    config: DynamicSamplingConfig

    def keeps(self, group: Group) -> bool:
        return len({parts[self.config.part] for parts in _parts(group) if self.config.part in parts}) > 1

    def most_draws(self, count: int) -> int:
        """Those of all rounds, if none had a useful group."""
        return math.ceil(count * self.config.oversample) * (self.config.retries + 1)

    def check_part(self, groups: list[Group]) -> None:
        name, known = self.config.part, {name for group in groups for parts in _parts(group) for name in parts}
        if known and name not in known:
            raise RunError(f"{_KEY}.part={name}, but the reward returned no such part; {suggest(name, sorted(known))}")

    def conclude(self, found: int, count: int, drawn: int) -> Metrics:
        """Of `drawn` groups, `found` are useful, and the step wants `count`."""
        if found < count:
            shortage = (
                f"after {_KEY}.retries={self.config.retries}, only {found} of {drawn} groups differ in their "
                f"{self.config.part}, and a step wants {count}"
            )
            if self.config.when_short == "stop":
                raise RunError(f"{shortage}. The tasks are too easy or too hard; or set {_KEY}.when_short=train")
            warn(f"{shortage}; " + ("this step trains on those" if found else "this step trains on nothing"))
        return {"rollout/filtered_ratio": 1 - found / drawn, "rollout/groups": min(found, count)}


@dataclass(frozen=True)
class DynamicSampling:
    """For a synchronous source. An asynchronous one replaces each filtered group at once."""

    source: Source
    filter: GroupFilter

    def take(self, demand: Demand, clock: Stopwatch) -> Taken:
        drawn: list[Group] = []
        useful: list[Group] = []
        count, config, rounds = demand.groups, self.filter.config, 0
        while len(useful) < count and rounds <= config.retries:
            missing = demand._replace(groups=math.ceil((count - len(useful)) * config.oversample))
            groups = self.source.take(missing, clock).groups
            drawn += groups
            useful += filter(self.filter.keeps, groups)
            self.filter.check_part(drawn)
            rounds += 1
        metrics = self.filter.conclude(len(useful), count, len(drawn)) | {"rollout/rounds": rounds}
        return Taken(useful[:count], drawn, rollout_metrics(drawn, useful[:count]) | metrics)

    def state(self) -> State:
        return self.source.state()

    def restore(self, state: State) -> None:
        self.source.restore(state)


def _parts(group: Group) -> list[dict[str, float]]:
    return [{"score": sample.score.reward} | sample.score.parts for sample in group.samples if sample.score]
