"""Where the loop gets its finished groups."""

from dataclasses import dataclass
from typing import Protocol

from rlcore.controller.rollouts import Rollouts
from rlcore.core.engine import Sampling
from rlcore.core.trajectory import Group
from rlcore.monitor.metrics import Stopwatch
from rlcore.tasks.order import task_index
from rlcore.tasks.task_set import Task


class Source(Protocol):
    def take(self, count: int, clock: Stopwatch) -> list[Group]: ...


@dataclass
class RolloutSource:
    """Samples the next prompts with the current weights."""

    rollouts: Rollouts
    tasks: list[Task]
    group_size: int
    sampling: Sampling
    drawn: int = 0

    def take(self, count: int, clock: Stopwatch) -> list[Group]:
        draws = range(self.drawn, self.drawn + count)
        self.drawn += count
        tasks = {draw: self.tasks[task_index(draw, len(self.tasks), self.rollouts.seed)] for draw in draws}
        return self.rollouts.run(tasks, self.group_size, self.sampling, clock)
