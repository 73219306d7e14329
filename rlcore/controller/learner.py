"""The controller's handle on the models: it splits each batch over the ranks, and combines their answers."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from rlcore.controller.balance import Balancer
from rlcore.controller.guard import LogprobGuard
from rlcore.core.batch import GradientReport, TrainGroup
from rlcore.core.errors import RunError
from rlcore.core.workers import Role, Worker, WorkerGroup
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Metrics

MAX_SKIPS_IN_A_ROW = 10


@dataclass
class Learner:
    workers: WorkerGroup  # the engines' ranks too
    balancer: Balancer
    roles: tuple[Role, ...]
    minibatches: int
    guard: LogprobGuard
    _skips_in_a_row: int = 0
    _version: int = 0

    @property
    def _trainers(self) -> WorkerGroup:
        return self.workers.subset(range(self.balancer.layout.world_size))

    def sync_weights(self, version: int) -> None:
        self.workers.call_all(Worker.sync_weights, version).result()
        self._version = version

    def update(self, batch: list[TrainGroup], lr: float) -> Metrics:
        """One optimizer step per mini-batch. Token metrics are means over the whole batch."""
        if "reference" in self.roles:
            batch = self._with_logprobs(batch, "reference", "reference_logprobs")
        # The first mini-batch still sees the old weights, so its own forward pass gives its old log-probs.
        bounds = [-(-len(batch) * part // self.minibatches) for part in range(self.minibatches + 1)]
        batch = batch[: bounds[1]] + self._with_logprobs(batch[bounds[1] :], "policy", "old_logprobs")

        total_tokens = sum(group.scored_tokens for group in batch)
        means: dict[str, Any] = Counter()
        norms: list[float] = []
        for start, stop in pairwise(bounds):
            shares = self.balancer.shares_by_rank(batch[start:stop])
            if tokens := shares[0].total_scored_tokens:
                reports = self._trainers.call_each(Worker.compute_gradients, shares).result()
                for report in reports:
                    for name, value in report.metrics.items():
                        means[name] += value * tokens / total_tokens
                if not norms:
                    means["logprob_error"] = self._compare_with_engine(batch, reports)
                norms.append(self._step(lr))
        skipped = self.minibatches - sum(map(math.isfinite, norms))
        metrics = {**means, "grad_norm": fmean(norms or [0.0]), "lr": lr, "skipped_updates": skipped}
        return {f"actor/{name}": value for name, value in metrics.items()}

    def save_policy(self, folder: Path) -> None:
        self._trainers.call_all(Worker.save_policy, folder).result()

    def peak_memory_gib(self) -> float:
        return max(self.workers.call_all(Worker.peak_memory).result()) / 2**30

    def _compare_with_engine(self, batch: list[TrainGroup], first: list[GradientReport]) -> float:
        old = {
            each.key: each.old_logprobs for group in batch for each in group.samples if each.old_logprobs is not None
        }
        for report in first:
            old |= report.logprobs
        return self.guard.check(batch, old, self._version)

    def _step(self, lr: float) -> float:
        norm = self._trainers.call_all(Worker.apply_gradients, lr).result()[0]
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row == MAX_SKIPS_IN_A_ROW:
            raise RunError(f"the gradient was not finite {MAX_SKIPS_IN_A_ROW} times in a row; try a lower optim.lr")
        if self._skips_in_a_row:
            warn("the gradient is not finite, so this update is skipped and the weights stay as they were")
        return norm

    def _with_logprobs(self, groups: list[TrainGroup], role: Role, field: str) -> list[TrainGroup]:
        if not groups:
            return groups
        answers = self._trainers.call_each(Worker.logprobs, self.balancer.shares_by_rank(groups), role).result()
        values: dict[int, Any] = {key: logprobs for answer in answers for key, logprobs in answer.items()}
        return [
            replace(group, samples=tuple(replace(sample, **{field: values[sample.key]}) for sample in group.samples))
            for group in groups
        ]
