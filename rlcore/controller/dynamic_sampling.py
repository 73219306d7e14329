"""DAPO's dynamic sampling: draw until the batch is full of groups whose samples differ."""

import math
from dataclasses import dataclass

from rlcore.config.schema import DynamicSamplingConfig
from rlcore.controller.source import Source, State, Taken
from rlcore.core.errors import RunError, suggest
from rlcore.core.trajectory import Group
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Stopwatch, rollout_metrics

_KEY = "algorithm.dynamic_sampling"


@dataclass(frozen=True)
class DynamicSampling:
    """It sees rewards as they were scored, since a length penalty would make nearly every group differ."""

    source: Source
    config: DynamicSamplingConfig

    def take(self, count: int, clock: Stopwatch) -> Taken:
        drawn: list[Group] = []
        useful: list[Group] = []
        rounds = 0
        while len(useful) < count and rounds <= self.config.retries:
            groups = self.source.take(math.ceil((count - len(useful)) * self.config.oversample), clock).groups
            drawn += groups
            useful += filter(self._differs, groups)
            self._check_part(drawn)
            rounds += 1
        if len(useful) < count:
            self._report_shortage(len(useful), count, len(drawn))
        counts = {"rounds": rounds, "filtered_ratio": 1 - len(useful) / len(drawn), "groups": len(useful[:count])}
        metrics = rollout_metrics(drawn, useful[:count]) | {f"rollout/{name}": value for name, value in counts.items()}
        return Taken(useful[:count], drawn, metrics)

    def state(self) -> State:
        return self.source.state()

    def restore(self, state: State) -> None:
        self.source.restore(state)

    def _differs(self, group: Group) -> bool:
        return len({parts[self.config.part] for parts in _parts(group) if self.config.part in parts}) > 1

    def _check_part(self, groups: list[Group]) -> None:
        name, known = self.config.part, {name for group in groups for parts in _parts(group) for name in parts}
        if known and name not in known:
            raise RunError(f"{_KEY}.part={name}, but the reward returned no such part; {suggest(name, sorted(known))}")

    def _report_shortage(self, found: int, count: int, drawn: int) -> None:
        shortage = (
            f"after {_KEY}.retries={self.config.retries}, only {found} of {drawn} groups differ in their "
            f"{self.config.part}, and a step wants {count}"
        )
        if self.config.when_short == "stop":
            raise RunError(f"{shortage}. The tasks are too easy or too hard; or set {_KEY}.when_short=train")
        warn(f"{shortage}; " + ("this step trains on those" if found else "this step trains on nothing"))


def _parts(group: Group) -> list[dict[str, float]]:
    return [{"score": sample.score.reward} | sample.score.parts for sample in group.samples if sample.score]
