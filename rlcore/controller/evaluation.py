"""Greedy evaluation on held-out sets. Every row is scored exactly once."""

from dataclasses import dataclass, replace

from rlcore.controller.rollouts import RewardBroken, Rollouts
from rlcore.core.engine import Sampling
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Metrics, Stopwatch, sample_metrics
from rlcore.tasks.task_set import Task


@dataclass(frozen=True)
class Evaluator:
    rollouts: Rollouts
    sets: dict[str, list[Task]]
    sampling: Sampling  # as in training
    every: int

    def is_due(self, step: int, last_step: int) -> bool:
        return step == last_step or (self.every > 0 and step % self.every == 0)

    def run(self, step: int) -> Metrics:
        metrics: Metrics = {}
        clock = Stopwatch()
        greedy = replace(self.sampling, temperature=0.0)
        for name, tasks in self.sets.items():
            try:
                with clock("eval"):
                    groups = self.rollouts.run(dict(enumerate(tasks)), 1, greedy, Stopwatch())
                metrics |= sample_metrics(groups, f"eval/{name}")
            except RewardBroken as error:
                if step == 0:  # no training is lost yet
                    raise
                warn(f"the evaluation of {name} is skipped: {error}")
                metrics[f"eval/{name}/reward_failures"] = len(tasks)
        return metrics | clock.metrics
