"""Updating the policy and the critic on a batch, and handing the policy's weights on."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np

from rlcore.config.schema.learning import TrainConfig
from rlcore.core.batch import Counts, LossReport, TrainGroup, annotated, mean_metrics, samples_of
from rlcore.core.errors import NotFinite
from rlcore.core.layout import Placement
from rlcore.core.roles import ObjectiveName, Role
from rlcore.core.trajectory import TokenValues
from rlcore.core.workers import Worker, WorkerGroup
from rlcore.monitor.console import warn
from rlcore.monitor.metrics import Metrics
from rlcore.rollout.engine_relay import EngineRelay
from rlcore.rollout.source import State
from rlcore.run.guard import LogprobGuard
from rlcore.run.remote_model import RemoteModel

MAX_SKIPS_IN_A_ROW = 10
FreshReplies = Callable[[], list[TrainGroup]]  # replies of the current weights that the batch does not hold
_NAMES: dict[Role, tuple[str, str]] = {"policy": ("actor", "optim.lr"), "critic": ("critic", "critic.optim.lr")}


@dataclass(frozen=True)
class Update:
    """What one step trains."""

    objective: ObjectiveName  # the policy's
    lr: float | None  # None freezes the policy
    critic_lr: float | None = None
    minibatches: int = 1
    epochs: int = 1
    shuffle_seed: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, train: TrainConfig, step: int, objective: ObjectiveName, lr: float | None, critic_lr: float | None = None
    ) -> "Update":
        return cls(objective, lr, critic_lr, train.minibatches, train.update_epochs, (train.seed, step))

    def split(self, batch: list[TrainGroup]) -> Iterator[list[TrainGroup]]:
        """The mini-batches that have a scored token. The groups come shuffled, and each later epoch shuffles anew."""
        generator, order = np.random.default_rng(self.shuffle_seed), np.arange(len(batch))
        for _ in range(self.epochs):
            parts = ([batch[index] for index in part] for part in np.array_split(order, self.minibatches))
            yield from (part for part in parts if Counts.of(part).tokens)
            order = generator.permutation(len(batch))


@dataclass
class Learner:
    workers: WorkerGroup  # all of the job's
    placement: Placement
    models: Mapping[Role, RemoteModel]
    guard: LogprobGuard
    engines: EngineRelay | None = None
    trains: bool = True  # else the weights stay those of version 0
    peak_memory_gib: float = 0.0  # of the largest rank, at the last sync
    _skips_in_a_row: Counter[Role] = field(default_factory=Counter)
    _version: int = -1

    def sync_weights(self, version: int) -> None:
        with self.engines.paused() if self.engines else nullcontext():
            if self.engines and (self.trains or self._version < 0):
                ranks = self.workers.subset(self.placement.sync_ranks)
                ranks.call_all(Worker.sync_weights, version if self.trains else 0).result()
            # Only now does no engine make this call wait.
            self.peak_memory_gib = max(self.workers.call_all(Worker.peak_memory).result()) / 2**30
        self._version = version

    @property
    def flops(self) -> int:
        """Of all passes so far."""
        return sum(model.flops for model in self.models.values())

    @cached_property
    def peak_flops(self) -> float:
        """Of the ranks that update."""
        sites = {site.ranks for role, site in self.placement.sites.items() if role != "reward"}
        return sum(sum(self.workers.subset(ranks).call_all(Worker.peak_flops).result()) for ranks in sites)

    @property
    def generating_seconds(self) -> float:
        return self.engines.busy_seconds if self.engines else 0.0

    def update(self, batch: list[TrainGroup], update: Update, witnesses: FreshReplies = list) -> Metrics:
        """One optimizer step of each model per mini-batch. Token metrics are means over all of them."""
        if update.critic_lr is None:
            return self._update_policy(batch, update, witnesses)
        critic, lr = self.models["critic"], update.critic_lr
        # The critic's steps depend on nothing here, so on ranks of its own they run during the policy's.
        steps = [(critic.compute_gradients(part, "value"), critic.apply_gradients(lr)) for part in update.split(batch)]
        metrics, reports, norms = self._update_policy(batch, update, witnesses), [], []
        for gradients, norm in steps:
            reports += gradients.result()
            norms.append(self._watched(norm.result(), "critic"))
        return metrics | _summary("critic", reports, norms, lr, update)

    def start_afresh(self) -> None:
        self.models["policy"].ranks.call_all(Worker.start_afresh).result()

    def save_policy(self, folder: Path) -> None:
        self.models["policy"].ranks.call_all(Worker.save_policy, folder).result()

    def state(self) -> State:
        return {"skips_in_a_row": dict(self._skips_in_a_row)}

    def restore(self, state: State) -> None:
        self._skips_in_a_row = Counter(state["skips_in_a_row"])

    def _update_policy(self, batch: list[TrainGroup], update: Update, witnesses: FreshReplies) -> Metrics:
        policy, parts = self.models["policy"], list(update.split(batch)) if update.lr is not None else []
        reports: list[LossReport] = []
        norms: list[float] = []
        metrics: Metrics = {}
        unchecked = update.objective == "reinforcement" and Counts.of(batch).tokens > 0
        old = {each.key: each.old_logprobs for each in samples_of(batch) if each.old_logprobs is not None}
        if unchecked and not old:
            # The first mini-batch still sees the old weights, so its own forward pass gives its old log-probs.
            first = {each.key for part in parts[:1] for each in samples_of(part)}
            old = policy.forward([group for group in batch if group.samples[0].key not in first]).result()
        for part in parts:
            assert update.lr is not None
            reports += policy.compute_gradients(annotated(part, "old_logprobs", old), update.objective).result()
            if unchecked:
                old = {key: logprobs for report in reports for key, logprobs in report.outputs.items()} | old
                metrics, unchecked = self._guarded(batch, old, witnesses), False
            norms.append(self._watched(policy.apply_gradients(update.lr).result(), "policy"))
        if unchecked:
            metrics = self._guarded(batch, old, witnesses)
        return metrics if update.lr is None else metrics | _summary("policy", reports, norms, update.lr, update)

    def _guarded(
        self, batch: list[TrainGroup], logprobs: Mapping[int, TokenValues], witnesses: FreshReplies
    ) -> Metrics:
        error = self.guard.check(batch, logprobs, self._version)
        if others := witnesses():
            error = self.guard.check(others, self.models["policy"].forward(others).result(), self._version)
        return {} if error is None else {"actor/logprob_error": error}

    def _watched(self, norm: float, role: Role) -> float:
        self._skips_in_a_row[role] = 0 if math.isfinite(norm) else self._skips_in_a_row[role] + 1
        if self._skips_in_a_row[role] == MAX_SKIPS_IN_A_ROW:
            remedy = f"try a lower {_NAMES[role][1]}"
            raise NotFinite(f"the {role}'s gradient was not finite {MAX_SKIPS_IN_A_ROW} times in a row; {remedy}")
        if self._skips_in_a_row[role]:
            warn(f"the {role}'s gradient is not finite, so this update is skipped and its weights stay as they were")
        return norm


def _summary(role: Role, reports: list[LossReport], norms: list[float], lr: float, update: Update) -> Metrics:
    skipped = update.minibatches * update.epochs - sum(map(math.isfinite, norms))
    metrics = mean_metrics(reports) | {"grad_norm": fmean(norms or [0.0]), "lr": lr, "skipped_updates": skipped}
    return {f"{_NAMES[role][0]}/{name}": value for name, value in metrics.items()}
