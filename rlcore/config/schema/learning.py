"""The algorithm, its batches and its optimizers."""

from dataclasses import dataclass, field
from typing import Any

from rlcore.config.rules import NOT_EMPTY, Rule, above, at_least, at_most, below, one_of, setting
from rlcore.config.schema.models import SideModelConfig

STALE_WEIGHT_CAP = 5.0  # for tokens of older weights, where algorithm.behave_imp_weight_cap is null
_KL_IN_REWARD = {"kl_in": "reward"}
_SUPERVISED = {"eval": {"metric": "loss"}}
# Where an algorithm's defaults differ from those of the fields below.
ALGORITHM_DEFAULTS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "ppo": {"algorithm": {"group_size": 1, "whiten": True, **_KL_IN_REWARD}},
    "dapo": {"algorithm": {"clip_high": 0.28, "overlong_penalty": 1.0, "dynamic_sampling": {"enabled": True}}},
    "dr_grpo": {"algorithm": {"aggregation": "constant"}},
    "gspo": {"algorithm": {"aggregation": "sequence", "clip_low": 3e-4, "clip_high": 4e-4}},
    "rloo": {"algorithm": {"aggregation": "sequence_sum", **_KL_IN_REWARD}},
    "reinforce_pp": {"algorithm": {"group_size": 1, "whiten": True, **_KL_IN_REWARD}},
    "sft": _SUPERVISED,
    "dpo": _SUPERVISED,
}


@dataclass
class DynamicSamplingConfig:
    enabled: bool = False
    """Replace the groups whose scores are all equal."""
    part: str = setting("score", NOT_EMPTY)
    """The part of the reward that must differ, such as `accuracy`; samples without it do not count."""
    oversample: float = setting(1.5, at_least(1), at_most(100))
    """Each round draws this many times the missing groups."""
    retries: int = setting(3, at_least(0))
    """Further rounds after the first."""
    when_short: str = setting("train", one_of("train", "stop"))
    """When the rounds run out: warn and `train` on what there is, or `stop` the run."""


@dataclass
class AlgorithmConfig:
    name: str = setting("grpo", one_of(*ALGORITHM_DEFAULTS), basic=True)
    """It picks the advantage estimator, the loss and some defaults."""
    group_size: int = setting(8, at_least(1), basic=True)
    """Samples per prompt; a group baseline needs at least 2."""
    advantage: str | None = setting(None, NOT_EMPTY)
    """Another estimator than the algorithm's: `grpo`, `dr_grpo`, `rloo`, `reinforce`, `gae`, or `file.py:function`."""
    loss: str | None = setting(None, NOT_EMPTY)
    """Another loss than the algorithm's: `clipped`, `gspo`, or `file.py:function`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for your own estimator or loss."""
    gamma: float = setting(1.0, at_least(0), at_most(1))
    """The discount per token."""
    gae_lambda: float = setting(1.0, at_least(0), at_most(1))
    """GAE's lambda."""
    whiten: bool = False
    """Standardise the advantages over all tokens of the batch."""
    aggregation: str = setting("token", one_of("token", "sequence", "sequence_sum", "constant"))
    """How the tokens' losses become the mini-batch's."""
    clip_low: float = setting(0.2, above(0), below(1))
    """The probability ratio is clipped this far below 1."""
    clip_high: float = setting(0.2, above(0))
    """The probability ratio is clipped this far above 1."""
    dual_clip: float | None = setting(None, above(1))
    """Where the advantage is negative, the ratio counts up to this; 3 is usual."""
    entropy_coef: float = setting(0.0, at_least(0))
    """The weight of the entropy bonus."""
    fresh_imp_weight_clamp: float | None = setting(2.0, above(1))
    """In bf16, a token of the current weights is weighted by the trainer's probability over the engine's, clamped at
    this. Null leaves such tokens unweighted, as they are in fp32."""
    behave_imp_weight_cap: float | None = setting(None, above(1))
    """Set, it applies decoupled PPO's weight w to every token, up to this, in place of the default rules for fresh
    and older tokens; 5 is usual."""
    behave_imp_weight_mode: str = setting("drop", one_of("drop", "clamp", "none"))
    """With `drop`, a w above the cap is 0 and the token stays in the denominator; with `clamp`, it is the cap; with
    `none`, w is 1 for all tokens, fresh or older."""
    kl_coef: float = setting(0.0, at_least(0), basic=True)
    """The weight of the KL from the reference; above 0, a frozen copy of the policy is kept."""
    kl_in: str = setting("loss", one_of("loss", "reward"))
    """With `reward`, `kl_coef` x KL at the start of the step is subtracted from each token's reward."""
    kl_estimator: str | None = setting(None, one_of("k1", "k2", "k3"))
    """Null is `k3` in the loss and `k1` in the reward. In the loss, the expected gradient of `k1` is 0."""
    kl_target: float | None = setting(None, above(0))
    """A KL per reply, towards which a coefficient in the reward adapts."""
    kl_horizon: int = setting(10_000, at_least(1))
    """In samples: each step multiplies the coefficient by 1 + clip(KL / target - 1, -0.2, 0.2) x samples / horizon."""
    reward_scale: float = setting(1.0, above(0))
    """Multiplies the reward, after the overlong penalty."""
    reward_clip: float | None = setting(None, above(0))
    """The scaled reward is clipped to plus or minus this."""
    overlong_penalty: float = setting(0.0, at_least(0))
    """Subtracted in full from a reply of `rollout.max_new_tokens`; of several turns, the longest counts."""
    overlong_tokens: int | None = setting(None, at_least(1))
    """The penalty grows evenly over this many last tokens before the limit; null is a fifth of it."""
    dynamic_sampling: DynamicSamplingConfig = field(default_factory=DynamicSamplingConfig)
    dpo_beta: float = setting(0.1, above(0), basic=True)
    """How strongly DPO holds the policy to the reference."""


@dataclass
class TrainConfig:
    steps: int | None = setting(None, at_least(1), basic=True)
    """The run's length in rollouts. An override of it clears `train.epochs`; with neither, a run is one epoch."""
    epochs: float | None = setting(None, above(0))
    """The run's length in passes over the data. An override of it clears `train.steps`."""
    prompts_per_step: int = setting(32, at_least(1), basic=True)
    """Prompts per rollout."""
    minibatches: int = setting(1, at_least(1))
    """Optimizer steps per pass over the rollout."""
    update_epochs: int = setting(1, at_least(1))
    """Passes over the rollout, each with newly shuffled mini-batches."""
    max_tokens_per_microbatch: int = setting(4096, at_least(1))
    """Bounds activation memory, and changes only rounding; a longer sample runs alone. On CPUs in fp32, groups are
    joined only up to 1,024 tokens, which is faster."""
    load_balancing_coef: float = setting(0.0, at_least(0))
    """The weight of the experts' load-balancing loss."""
    recompute: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    offload: bool = False
    """Keep only the working model or engine on a shared device."""
    overlap: bool | None = None
    """Overlap the DP collectives with the passes; null does so on GPUs."""
    deterministic: bool = False
    """PyTorch's deterministic algorithms, and on GPUs fixed ones in cuBLAS and NCCL; it does not reach vLLM's own
    kernels."""
    seed: int = setting(0, at_least(0))
    """Sets the order of tasks and every sample's random stream."""


@dataclass
class OptimConfig:
    lr: float = setting(1e-6, at_least(0), basic=True)
    """AdamW's peak learning rate."""
    betas: list[float] = setting([0.9, 0.999], at_least(0), below(1))
    """AdamW's two decay rates."""
    eps: float = setting(1e-8, above(0))
    """AdamW's epsilon."""
    weight_decay: float = setting(0.0, at_least(0))
    """AdamW's; not applied to norms and biases."""
    clip_grad: float | None = setting(1.0, Rule(lambda norm: norm > 0, "must be above 0, or null for no clipping"))
    """The largest gradient norm; null is no clipping."""
    warmup_steps: int = setting(0, at_least(0))
    """The rate rises over these first steps: step k uses k / `warmup_steps` of it."""
    schedule: str = setting("constant", one_of("constant", "linear", "cosine"))
    """`linear` and `cosine` start at the peak, and would reach 0 one step after the last."""


@dataclass
class CriticOptimConfig(OptimConfig):
    lr: float = setting(1e-5, at_least(0), basic=True)
    """The critic's peak learning rate."""


@dataclass
class CriticConfig(SideModelConfig):
    optim: CriticOptimConfig = field(default_factory=CriticOptimConfig)
    """It inherits nothing of `optim`."""
    warmup_steps: int = setting(0, at_least(0))
    """The first of `train.steps`, in which the policy is frozen; the policy's schedule starts after them."""
    value_clip: float | None = setting(0.2, above(0))
    """How far a value may move within a step; null is no clipping."""


@dataclass
class SftWarmupConfig:
    steps: int = setting(0, at_least(0))
    """Steps of SFT, of one update each, before `train.steps`."""
    lr: float = setting(1e-5, at_least(0))
    """Their constant learning rate; the betas, `eps`, weight decay and gradient clip are those of `optim`."""
    prompts_per_step: int | None = setting(None, at_least(1))
    """Null is `train.prompts_per_step`."""
    path: str | None = setting(None, NOT_EMPTY)
    """The rows with replies; null is `data.path`."""
    revision: str | None = setting(None, NOT_EMPTY)
    """A branch, tag or commit, where that path is a hub name; null is `data.revision` for `data.path`, else `main`."""
    table: str | None = setting(None, NOT_EMPTY)
    """Null is `data.table`."""
    prompt_key: str | None = setting(None, NOT_EMPTY)
    """Null is `data.prompt_key`."""
    response_key: str | None = setting(None, NOT_EMPTY)
    """Null is `data.response_key`."""
