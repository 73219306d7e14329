"""Every recipe key, with its type, default and range. docs/recipes.md explains them."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from rlcore.config.rules import (
    NO_CONTROL_CHARACTERS,
    NOT_EMPTY,
    Rule,
    above,
    at_least,
    below,
    one_of,
    reserved,
    setting,
)


@dataclass
class LoraConfig:
    rank: int = reserved(0)


@dataclass
class ModelConfig:
    path: str = setting(MISSING, NOT_EMPTY)
    dtype: str = setting("auto", one_of("auto", "float32", "bfloat16"))
    ignore_config_fields: list[str] = setting([])
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass
class ParallelConfig:
    tp: int = setting(1, at_least(1))
    pp: int = setting(1, at_least(1))
    dp: int | None = setting(None, at_least(1))
    vpp: int = reserved(1)
    ep: int = reserved(1)
    sequence_parallel: bool = False
    stage_layers: list[int] | None = setting(None, at_least(1))
    threads: int | None = setting(None, at_least(1))


@dataclass
class RayConfig:
    address: str | None = setting(None, NOT_EMPTY)
    min_nodes: int = setting(1, at_least(1))
    wait_seconds: float = setting(60.0, above(0), below(1_000_000))


@dataclass
class DataConfig:
    path: str = setting(MISSING, NOT_EMPTY)
    prompt_key: str = setting("prompt", NOT_EMPTY)
    answer_key: str = setting("answer", NOT_EMPTY)
    system_prompt: str | None = setting(None, NO_CONTROL_CHARACTERS)
    reply_prefix: str | None = setting(None, NO_CONTROL_CHARACTERS)
    max_prompt_tokens: int | None = setting(None, at_least(1))


@dataclass
class RewardConfig:
    name: str = setting("math", NOT_EMPTY)
    args: dict[str, Any] = field(default_factory=dict)
    timeout: float = setting(30.0, above(0), below(1_000_000))


@dataclass
class AlgorithmConfig:
    name: str = setting("grpo", one_of("grpo"))
    group_size: int = setting(8, Rule(lambda size: size >= 2, "must be at least 2: GRPO compares a prompt's samples"))
    kl_coef: float = setting(0.0, at_least(0))
    clip_low: float = setting(0.2, above(0), below(1))
    clip_high: float = setting(0.2, above(0))


@dataclass
class RolloutConfig:
    engine: str = setting("auto", one_of("auto", "vllm", "builtin"))
    placement: str = setting("colocated", one_of("colocated", "separate"))
    max_new_tokens: int = setting(512, at_least(1))
    temperature: float = setting(1.0, above(0))
    ignore_eos: bool = False
    stop: list[str] = setting([], NOT_EMPTY, NO_CONTROL_CHARACTERS)
    tp: int = setting(1, at_least(1))
    replicas: int | None = setting(None, at_least(1))
    max_staleness: int = reserved(0)
    max_batch_size: int = setting(256, at_least(1))
    kv_cache_gib: float | None = setting(None, above(0))
    sync_bucket_mib: float = setting(64.0, above(0))
    max_logprob_gap: float | None = setting(None, above(0))
    vllm: dict[str, Any] = field(default_factory=dict)


@dataclass
class TrainConfig:
    steps: int | None = setting(None, at_least(1))
    prompts_per_step: int = setting(32, at_least(1))
    minibatches: int = setting(1, at_least(1))
    max_tokens_per_microbatch: int = setting(4096, at_least(1))
    recompute: bool = False
    offload: bool = False
    seed: int = setting(0, at_least(0))


@dataclass
class OptimConfig:
    lr: float = setting(1e-6, at_least(0))
    betas: list[float] = setting([0.9, 0.999], at_least(0), below(1))
    eps: float = setting(1e-8, above(0))
    weight_decay: float = setting(0.0, at_least(0))
    clip_grad: float | None = setting(1.0, Rule(lambda norm: norm > 0, "must be above 0, or null for no clipping"))
    warmup_steps: int = setting(0, at_least(0))
    schedule: str = setting("constant", one_of("constant", "linear", "cosine"))


@dataclass
class CheckpointConfig:
    every: int = reserved(0)
    keep: int = reserved(2)


@dataclass
class EvalConfig:
    every: int = setting(50, at_least(0))
    sets: dict[str, DataConfig] = field(default_factory=dict)


@dataclass
class RunConfig:
    dir: str | None = setting(None, NOT_EMPTY)


@dataclass
class Recipe:
    model: ModelConfig = field(default_factory=ModelConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    launcher: str = setting("auto", one_of("auto", "ray", "torchrun"))
    ray: RayConfig = field(default_factory=RayConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    run: RunConfig = field(default_factory=RunConfig)
