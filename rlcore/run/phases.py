"""What a run does in each of its steps: an optional SFT warm-up, then the recipe's algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rlcore.algorithms.schedules import learning_rate
from rlcore.config.schema.learning import OptimConfig, TrainConfig
from rlcore.core.batch import TrainGroup
from rlcore.core.trajectory import Group
from rlcore.monitor.metrics import Metrics, staleness_metrics
from rlcore.rollout.source import Source, State
from rlcore.run.batches import AdvantageEstimation, Models, supervised_batch
from rlcore.run.learner import Update


@dataclass
class Phase(ABC):
    """Its own steps count from 1. A version counts the finished steps of all phases."""

    source: Source
    train: TrainConfig
    steps: int

    @abstractmethod
    def batch(self, groups: Sequence[Group], step: int, version: int) -> tuple[list[TrainGroup], Metrics]: ...

    @abstractmethod
    def update(self, step: int) -> Update: ...

    def state(self) -> State:
        return {"source": self.source.state()}

    def restore(self, state: State) -> None:
        self.source.restore(state["source"])


@dataclass
class Supervised(Phase):
    objective: Literal["sft", "dpo"]
    optim: OptimConfig
    models: Models

    def batch(self, groups: Sequence[Group], step: int, version: int) -> tuple[list[TrainGroup], Metrics]:
        return supervised_batch(groups, self.models, pairs=self.objective == "dpo"), {}

    def update(self, step: int) -> Update:
        return Update.of(self.train, step, self.objective, learning_rate(self.optim, step, self.steps))


class Exploration(Phase):
    """Its source stores the groups, and nothing is trained."""

    def batch(self, groups: Sequence[Group], step: int, version: int) -> tuple[list[TrainGroup], Metrics]:
        return [], {}

    def update(self, step: int) -> Update:
        return Update("reinforcement", lr=None)


@dataclass
class Reinforcement(Phase):
    estimate: AdvantageEstimation

    def batch(self, groups: Sequence[Group], step: int, version: int) -> tuple[list[TrainGroup], Metrics]:
        batch, metrics = self.estimate(groups, version, policy_is_frozen=self.update(step).lr is None)
        return batch, metrics | staleness_metrics(groups, version)

    def update(self, step: int) -> Update:
        """The policy's schedule begins when the critic's warm-up is over."""
        recipe = self.estimate.recipe
        frozen = recipe.critic.warmup_steps
        lr = learning_rate(recipe.optim, step - frozen, self.steps - frozen) if step > frozen else None
        critic_lr = learning_rate(recipe.critic.optim, step, self.steps) if "critic" in self.estimate.models else None
        return Update.of(self.train, step, "reinforcement", lr, critic_lr)

    def state(self) -> State:
        kl = {"first": self.estimate.recipe.algorithm.kl_coef, "now": self.estimate.kl_coef}
        return super().state() | {"kl_coef": kl}

    def restore(self, state: State) -> None:
        super().restore(state)
        config, kl = self.estimate.recipe.algorithm, state.get("kl_coef")
        if config.kl_target and kl and kl["now"] and kl["first"] == config.kl_coef:  # else the user has changed it
            self.estimate.kl_coef = kl["now"]
