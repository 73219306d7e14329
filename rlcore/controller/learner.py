"""The controller's handle on the models: it splits each batch over the ranks, and combines their answers."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from rlcore.controller.balance import Balancer
from rlcore.core.batch import Share, TrainGroup
from rlcore.core.errors import RunError
from rlcore.core.workers import Role, Worker, WorkerGroup
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Metrics

MAX_SKIPS_IN_A_ROW = 10


@dataclass
class Learner:
    workers: WorkerGroup
    balancer: Balancer
    roles: tuple[Role, ...]
    minibatches: int
    _skips_in_a_row: int = 0

    def sync_weights(self, version: int) -> None:
        self.workers.call_all(Worker.sync_weights, version).result()

    def update(self, batch: list[TrainGroup], lr: float) -> Metrics:
        """One optimizer step per mini-batch. Token metrics are means over the whole batch."""
        if "reference" in self.roles:
            batch = self._with_logprobs(batch, "reference", "reference_logprobs")
        # The first mini-batch still sees the old weights, so its own forward pass gives its old log-probs.
        bounds = [-(-len(batch) * part // self.minibatches) for part in range(self.minibatches + 1)]
        batch = batch[: bounds[1]] + self._with_logprobs(batch[bounds[1] :], "policy", "old_logprobs")

        total_tokens = sum(group.scored_tokens for group in batch)
        means: dict[str, Any] = Counter()
        norms = []
        for start, stop in pairwise(bounds):
            shares = self._shares(batch[start:stop])
            if tokens := shares[0].total_scored_tokens:
                for answer in self.workers.call_each(Worker.compute_gradients, shares).result():
                    for name, value in answer.items():
                        means[name] += value * tokens / total_tokens
                norms.append(self._step(lr))
        skipped = self.minibatches - sum(map(math.isfinite, norms))
        metrics = {**means, "grad_norm": fmean(norms or [0.0]), "lr": lr, "skipped_updates": skipped}
        return {f"actor/{name}": value for name, value in metrics.items()}

    def save_policy(self, folder: Path) -> None:
        self.workers.call_all(Worker.save_policy, folder).result()

    def peak_memory_gib(self) -> float:
        return max(self.workers.call_all(Worker.peak_memory).result()) / 2**30

    def _step(self, lr: float) -> float:
        norm = self.workers.call_all(Worker.apply_gradients, lr).result()[0]
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row == MAX_SKIPS_IN_A_ROW:
            raise RunError(f"the gradient was not finite {MAX_SKIPS_IN_A_ROW} times in a row; try a lower optim.lr")
        if self._skips_in_a_row:
            warn("the gradient is not finite, so this update is skipped and the weights stay as they were")
        return norm

    def _with_logprobs(self, groups: list[TrainGroup], role: Role, field: str) -> list[TrainGroup]:
        if not groups:
            return groups
        answers = self.workers.call_each(Worker.logprobs, self._shares(groups), role).result()
        values: dict[int, Any] = {key: logprobs for answer in answers for key, logprobs in answer.items()}
        return [
            replace(group, samples=tuple(replace(sample, **{field: values[sample.key]}) for sample in group.samples))
            for group in groups
        ]

    def _shares(self, groups: Sequence[TrainGroup]) -> list[Share]:
        """One per rank: the TP and PP ranks of a replica get the same."""
        shares, layout = self.balancer.shares(groups), self.balancer.layout
        return [shares[layout.coordinates(rank).dp] for rank in range(layout.world_size)]
