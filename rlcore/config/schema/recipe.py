"""The whole recipe, and what follows from several of its blocks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from rlcore.config.schema.experience import NO_ROLLOUTS, BufferConfig, RolloutConfig
from rlcore.config.schema.learning import AlgorithmConfig, CriticConfig, OptimConfig, SftWarmupConfig, TrainConfig
from rlcore.config.schema.models import NO_TEACHER, ModelConfig, ParallelConfig, SideModel, TeacherConfig
from rlcore.config.schema.running import CheckpointConfig, LogConfig, RayConfig, RunConfig
from rlcore.config.schema.tasks import (
    NO_GENERATION,
    EvalConfig,
    RewardConfig,
    TrainingDataConfig,
    WorkflowConfig,
    why_nothing_is_scored,
)
from rlcore.config.setting import block, needs, one_of, setting, shown_if, training_needs
from rlcore.core.roles import ROLES, Kind, Role


@dataclass(frozen=True)
class Recipe:
    model: ModelConfig = block(ModelConfig, guide="models", expanded=True)
    """The policy that is trained."""
    parallel: ParallelConfig = block(ParallelConfig, resume="free", guide="layouts")
    """How the policy is split over devices for training."""
    launcher: str = setting("auto", one_of("auto", "ray", "torchrun"), resume="free", guide="layouts")
    """What starts the ranks. `auto` is `torchrun` if torchrun has started the command, and otherwise `ray`."""
    ray: RayConfig = block(
        RayConfig,
        shown_if(lambda at: at.recipe.launcher != "torchrun"),
        resume="free",
        per_launch=True,
        guide="layouts",
    )
    """How a run joins a running Ray cluster."""
    data: TrainingDataConfig = block(TrainingDataConfig, guide="data", expanded=True)
    """The rows to train on."""
    workflow: WorkflowConfig = block(
        WorkflowConfig,
        training_needs(lambda at: at.recipe.generates, NO_GENERATION),
        needs(
            lambda at: not at.generated_sets or any(spec.is_multi_turn for spec in at.generated_sets),
            "no set has a workflow of several turns",
            but=["name"],
        ),
        guide="workflows",
    )
    """How the model answers a row: with one reply, or in an episode of several turns."""
    reward: RewardConfig = block(
        RewardConfig,
        training_needs(lambda at: at.recipe.scores_replies, why_nothing_is_scored, but=["name", "max_failure_ratio"]),
        guide="rewards",
        expanded=True,
    )
    """How a sample is scored."""
    algorithm: AlgorithmConfig = block(
        AlgorithmConfig,
        training_needs(
            lambda at: not at.recipe.is_supervised, "{at.value.name} does not use it", but=["name", "dpo_beta"]
        ),
        hyperparameter=True,
        guide="algorithms",
    )
    """How rewards become advantages and a loss."""
    critic: CriticConfig = block(
        CriticConfig,
        training_needs(lambda at: "critic" in at.algorithm.roles, "this algorithm has no critic; ppo has one"),
        guide="algorithms",
    )
    """The value model of PPO."""
    teacher: TeacherConfig = block(
        TeacherConfig,
        NO_TEACHER,
        training_needs(lambda at: "teacher" in at.algorithm.roles, "each of data.sets has its own teacher"),
        guide="distillation",
    )
    """The model that the policy is distilled from."""
    sft: SftWarmupConfig = block(
        SftWarmupConfig,
        training_needs(
            lambda at: at.recipe.algorithm.name != "sft",
            "it is for a warm-up before another algorithm; algorithm.name=sft takes data, train and optim",
        ),
        training_needs(lambda at: at.value.steps, "it is for the SFT warm-up, and sft.steps is 0", but=["steps"]),
        guide="algorithms",
    )
    """A supervised warm-up before the algorithm."""
    rollout: RolloutConfig = block(
        RolloutConfig,
        training_needs(lambda at: at.recipe.generates, NO_GENERATION, but=["temperature", "max_logprob_gap"]),
        guide="engines",
    )
    """How the engines generate the training samples."""
    buffer: BufferConfig = block(
        BufferConfig, needs(lambda at: not at.recipe.is_supervised, NO_ROLLOUTS, but=["store"]), guide="asynchronous"
    )
    """How scored groups are queued, replayed and stored. A group is the samples of one prompt."""
    train: TrainConfig = block(TrainConfig, guide="tuning", expanded=True)
    """The run's length and its batches."""
    optim: OptimConfig = block(OptimConfig, hyperparameter=True, guide="tuning")
    """The policy's optimizer."""
    checkpoint: CheckpointConfig = block(CheckpointConfig, resume="free", guide="checkpoints")
    """Saving and resuming."""
    eval: EvalConfig = block(
        EvalConfig, shown_if(lambda at: at.value.sets, but=["sets"]), resume="free", guide="evaluation"
    )
    """Held-out sets, and how they are sampled."""
    log: LogConfig = block(LogConfig, resume="free", guide="runs")
    """Loggers in addition to `metrics.jsonl`."""
    run: RunConfig = block(RunConfig, resume="free", guide="runs")
    """The run's folder, mode and limits."""

    def with_values(self, values: Mapping[str, Any]) -> "Recipe":
        """A copy with other values, by their dotted keys: `recipe.with_values({"train.steps": 3})`.

        A value can be a whole block, and a key can add a set or a reward's part. The values are not checked.
        """
        recipe = self
        for key, value in values.items():
            recipe = _with_value(recipe, key.split("."), value)
        return recipe

    # `run.mode` is turned into the next two facts. All other code asks these, or those that follow from them.
    @property
    def trains(self) -> bool:
        return self.run.mode != "explore"

    @property
    def reads_store(self) -> bool:
        """Its groups come from `buffer.store`, where other runs have put them."""
        return self.run.mode == "train"

    @property
    def has_both_sides(self) -> bool:
        """The usual run, which makes its own groups and trains on them."""
        return self.trains and not self.reads_store

    @property
    def generates(self) -> bool:
        """It needs an engine. A supervised run does so only to evaluate."""
        if self.is_supervised:
            return self.eval.metric == "reward" and bool(self.eval.sets)
        return not self.reads_store

    @property
    def scores_replies(self) -> bool:
        """It needs a reward. An algorithm that does not learn from one has it only to evaluate."""
        return self.generates and (self.algorithm.learns_from_rewards or (self.has_both_sides and bool(self.eval.sets)))

    @property
    def with_both_sides(self) -> "Recipe":
        """One recipe serves all modes, so whether a setting has an effect is judged on this one."""
        return self.with_values({"run.mode": "both"})

    @property
    def is_supervised(self) -> bool:
        """It trains on the data's replies, not on its own."""
        return self.algorithm.name in ("sft", "dpo")

    @property
    def may_be_stale(self) -> bool:
        """In one of its modes, it trains on groups that older weights drew."""
        return bool(self.rollout.max_staleness or self.buffer.store or self.buffer.reuse_cooldown is not None)

    @property
    def new_per_step(self) -> int:
        """The groups that a step takes from the rollout or the store, unless the batch needs more."""
        batch = self.train.prompts_per_step
        return self.buffer.new_per_step or (batch if self.buffer.reuse_cooldown is None else math.ceil(batch / 2))

    @property
    def side_models(self) -> dict[Role, SideModel]:
        """Every role that has a block of its own in the recipe, whether or not this run uses it."""
        return {role: side for kind in ROLES for role, side in self._side_models_of(kind).items()}

    def role_for(self, kind: Kind, task_set: str) -> Role:
        """The model of that kind which reads a set's samples: the set's own, or else the recipe's."""
        return next((role for role, side in self._side_models_of(kind).items() if task_set in side.sets), kind)

    def roles_of(self, kind: Kind) -> list[Role]:
        """Those that a run has if it needs that kind. The recipe's own is left out if every set has another."""
        return [role for role, side in self._side_models_of(kind).items() if side.sets] or [kind]

    def _side_models_of(self, kind: Kind) -> dict[Role, SideModel]:
        spec = ROLES[kind]
        if not spec.block:
            return {}
        sides: dict[Role, SideModel] = {
            kind: SideModel(spec.block, attrgetter(spec.block)(self), f"{spec.description}'s")
        }
        for name, task_set in self.data.sets.items() if spec.per_set else ():
            key, own = f"data.sets.{name}.{spec.block}", getattr(task_set, spec.block)
            role = next((role for role, side in sides.items() if not own.path or side.config == own), f"{kind}:{name}")
            side = sides.get(role) or SideModel(key, own, f"the {name} {kind}'s")
            shared_with = (*side.shared_with, key) if own.path and key != side.key else side.shared_with
            sides[role] = side._replace(sets=(*side.sets, name), shared_with=shared_with)
        return sides


def _with_value(parent: Any, path: list[str], value: Any) -> Any:
    name, *rest = path
    if isinstance(parent, dict):
        return parent | {name: _with_value(parent[name], rest, value) if rest else value}
    return replace(parent, **{name: _with_value(getattr(parent, name), rest, value) if rest else value})
