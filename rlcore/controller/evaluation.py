"""Evaluation on held-out sets. Every row is scored exactly once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from rlcore.controller.batches import Models, supervised_batch
from rlcore.controller.rollouts import RewardBroken, Rollouts
from rlcore.core.batch import mean_metrics
from rlcore.core.engine import Sampling
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Metrics, Stopwatch, sample_metrics
from rlcore.tasks.examples import Example
from rlcore.tasks.task_set import Task


@dataclass(frozen=True)
class Evaluator:
    sets: dict[str, Callable[[int], Metrics]]  # each takes the step
    every: int

    def is_due(self, step: int) -> bool:
        return self.every > 0 and step % self.every == 0

    def run(self, step: int) -> Metrics:
        metrics: Metrics = {}
        clock = Stopwatch()
        for name, evaluate in self.sets.items():
            with clock("eval"):
                metrics |= {f"eval/{name}/{metric}": value for metric, value in evaluate(step).items()}
        return metrics | clock.metrics


def greedy_reward(rollouts: Rollouts, sampling: Sampling, name: str, tasks: list[Task], step: int) -> Metrics:
    try:
        return sample_metrics(rollouts.run(dict(enumerate(tasks)), 1, replace(sampling, temperature=0.0), Stopwatch()))
    except RewardBroken as error:
        if step == 0:  # no training is lost yet
            raise
        warn(f"the evaluation of {name} is skipped: {error}")
        return {"reward_failures": len(tasks)}


def held_out_loss(models: Models, objective: Literal["sft", "dpo"], examples: list[Example], step: int) -> Metrics:
    batch = supervised_batch([group for example in examples for group in example], models, pairs=objective == "dpo")
    return mean_metrics(models["policy"].compute_loss(batch, objective))
