"""The whole recipe, and what follows from several of its blocks."""

import math
from dataclasses import dataclass, field, replace

from rlcore.config.rules import one_of, setting
from rlcore.config.schema.experience import BufferConfig, RolloutConfig
from rlcore.config.schema.learning import AlgorithmConfig, CriticConfig, OptimConfig, SftWarmupConfig, TrainConfig
from rlcore.config.schema.models import ModelConfig, ParallelConfig, SideModel
from rlcore.config.schema.running import CheckpointConfig, LogConfig, RayConfig, RunConfig
from rlcore.config.schema.tasks import EvalConfig, RewardConfig, TrainingDataConfig, WorkflowConfig
from rlcore.core.roles import Role


@dataclass
class Recipe:
    model: ModelConfig = field(default_factory=ModelConfig)
    """The policy that is trained."""
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    """How it is split over devices."""
    launcher: str = setting("auto", one_of("auto", "ray", "torchrun"))
    """`auto` is torchrun when started by it, and else Ray."""
    ray: RayConfig = field(default_factory=RayConfig)
    """Joining a running Ray cluster."""
    data: TrainingDataConfig = field(default_factory=TrainingDataConfig)
    """The rows to train on."""
    workflow: WorkflowConfig = field(default_factory=WorkflowConfig)
    """How a row becomes a sample."""
    reward: RewardConfig = field(default_factory=RewardConfig)
    """How a sample is scored."""
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    """From rewards to a loss."""
    critic: CriticConfig = field(default_factory=CriticConfig)
    """The value model of PPO."""
    sft: SftWarmupConfig = field(default_factory=SftWarmupConfig)
    """A supervised warm-up before the algorithm."""
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    """Generation."""
    buffer: BufferConfig = field(default_factory=BufferConfig)
    """Queueing, replaying and storing groups."""
    train: TrainConfig = field(default_factory=TrainConfig)
    """The run's length and its batches."""
    optim: OptimConfig = field(default_factory=OptimConfig)
    """The policy's optimizer."""
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    """Saving and resuming."""
    eval: EvalConfig = field(default_factory=EvalConfig)
    """Held-out sets, and how they are sampled."""
    log: LogConfig = field(default_factory=LogConfig)
    """Loggers beside `metrics.jsonl`."""
    run: RunConfig = field(default_factory=RunConfig)
    """The run's folder, mode and limits."""

    @property
    def side_models(self) -> dict[Role, SideModel]:
        return {
            "critic": SideModel("critic", self.critic, "the critic's"),
            "reward": SideModel("reward.model", self.reward.model, "the reward model's"),
        }

    @property
    def is_supervised(self) -> bool:
        """It trains on the data's replies, not on its own."""
        return self.algorithm.name in ("sft", "dpo")

    @property
    def generates(self) -> bool:
        evaluates_replies = self.eval.metric == "reward" and bool(self.eval.sets)
        return evaluates_replies if self.is_supervised else self.run.mode != "train"

    @property
    def trains(self) -> bool:
        return self.run.mode != "explore"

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
    def with_both_sides(self) -> "Recipe":
        """One recipe serves all modes, so whether a setting has an effect is judged on this one."""
        return replace(self, run=replace(self.run, mode="both"))
