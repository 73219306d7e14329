"""The algorithm, its batches and its optimizers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlcore.config.schema.models import HAS_PATH, SCALE_CANCELS, SideModelConfig
from rlcore.config.schema.tasks import NO_REWARDS
from rlcore.core.layout import Recomputation

if TYPE_CHECKING:
    from rlcore.config.idle import KeyContext
from rlcore.config.setting import (
    NOT_EMPTY,
    Rule,
    above,
    at_least,
    at_most,
    below,
    block,
    one_of,
    setting,
    training_needs,
)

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
    "distill": {"algorithm": {"group_size": 4, "teacher_coef": 1.0}},
    "sft": _SUPERVISED,
    "dpo": _SUPERVISED,
}

# With a critic, gamma and lambda also make its targets, whatever the estimator takes.
_USED_BY_ESTIMATOR = training_needs(
    lambda at: "critic" in at.algorithm.roles or any(each.takes(at.name) for each in at.algorithm.batch_formulas),
    "the advantage estimator {at.algorithm.estimator.name} does not use it",
)
_USED_BY_LOSS = training_needs(
    lambda at: at.algorithm.policy_loss.takes(at.name), "the loss {at.algorithm.policy_loss.name} does not use it"
)
_HAS_REWARDS = training_needs(lambda at: at.block.learns_from_rewards, NO_REWARDS)
_HAS_KL = training_needs(lambda at: at.block.kl_coef, "algorithm.kl_coef is 0")
_WEIGHTS_TOKENS = training_needs(
    lambda at: at.block.behave_imp_weight_mode != "none", "algorithm.behave_imp_weight_mode is none"
)


def _unknown_args(at: "KeyContext") -> list[str]:
    own = [each for each in at.algorithm.formulas if not each.is_builtin]
    return [name for name in at.value if not any(each.takes(name) for each in own)]


def _policy_shares_its_devices(at: "KeyContext") -> bool:
    recipe = at.recipe
    if recipe.generates and recipe.rollout.placement == "colocated":
        return True
    elsewhere = {role for role, side in recipe.side_models.items() if side.config.placement == "separate"}
    others = set(at.algorithm.roles) - {"policy"} - elsewhere
    if recipe.model.lora.rank:  # the reference is then the policy without its adapter
        others.discard("reference")
    return bool(others)


@dataclass(frozen=True)
class DynamicSamplingConfig:
    enabled: bool = False
    """Drop the groups whose rewards are all equal, and sample others in their place. Setting `filter` also switches
    dynamic sampling on."""
    filter: str | None = setting(None, NOT_EMPTY, names="code", builtins="filter", fingerprinted=True)
    """Your own function that gets one group and returns whether to keep it, as `file.py:function`. Null is the built-in
    `differs`, which keeps a group if its rewards differ."""
    part: str = setting(
        "score",
        NOT_EMPTY,
        training_needs(
            lambda at: not at.block.has_users_filter or at.algorithm.group_filter.takes("part"),
            "the filter {at.block.filter} does not use it",
        ),
    )
    """The part of the reward that must differ within a group, such as `accuracy`. `score` is the whole reward. Samples
    that lack the part are not compared."""
    oversample: float = setting(1.5, at_least(1), at_most(100))
    """Each round of sampling draws this many times as many groups as the step still lacks."""
    retries: int = setting(3, at_least(0))
    """The most rounds of sampling after the first."""
    when_short: str = setting("train", one_of("train", "stop"))
    """What happens if a step still lacks groups after the last round: `train` warns and trains on the groups that it
    has, and `stop` ends the run."""

    @property
    def is_on(self) -> bool:
        return self.enabled or self.filter is not None

    @property
    def has_users_filter(self) -> bool:
        return ":" in (self.filter or "")


@dataclass(frozen=True)
class AlgorithmConfig:
    name: str = setting("grpo", one_of(*ALGORITHM_DEFAULTS), basic=True)
    """The algorithm. It chooses the advantage estimator, the loss, and the defaults of some other keys."""
    group_size: int = setting(8, at_least(1), basic=True)
    """How many replies are sampled for each prompt. An algorithm that compares them, such as GRPO, needs at least 2."""
    advantage: str | None = setting(None, NOT_EMPTY, names="code", builtins="advantage", fingerprinted=True)
    """Replaces the algorithm's advantage estimator: `grpo`, `dr_grpo`, `rloo`, `reinforce`, `gae`, or your own as
    `file.py:function`."""
    loss: str | None = setting(None, NOT_EMPTY, names="code", builtins="loss", fingerprinted=True)
    """Replaces the algorithm's loss: `clipped`, `gspo`, or your own as `file.py:function`."""
    statistics: str | None = setting(None, NOT_EMPTY, names="code", fingerprinted=True)
    """Your own function of the whole batch, as `file.py:function`. The numbers that it returns are logged, and your
    loss can take them as arguments."""
    args: dict[str, Any] = setting(
        {},
        training_needs(
            lambda at: at.block.has_users_function, "it is for functions of your own, and the algorithm names none"
        ),
        training_needs(
            lambda at: not _unknown_args(at),
            lambda at: f"none of your functions has an argument {_unknown_args(at)[0]}",
        ),
    )
    """Extra keyword arguments for your own estimator, loss, statistics or filter."""
    gamma: float = setting(1.0, at_least(0), at_most(1), _USED_BY_ESTIMATOR)
    """The discount factor, applied per token."""
    gae_lambda: float = setting(1.0, at_least(0), at_most(1), _USED_BY_ESTIMATOR)
    """The lambda of generalised advantage estimation (GAE)."""
    whiten: bool = setting(
        False, training_needs(lambda at: at.block.learns_from_rewards or at.block.advantage, NO_REWARDS)
    )
    """Normalise the advantages to mean 0 and standard deviation 1, over all tokens of the batch."""
    aggregation: str = setting("token", one_of("token", "sequence", "sequence_sum", "constant"))
    """How the tokens' losses are combined. `token` averages over all tokens of the mini-batch. `sequence` averages
    within each reply, and then over the replies. `sequence_sum` sums within each reply, and averages over the replies.
    `constant` is `sequence_sum` divided by `rollout.max_new_tokens`."""
    clip_low: float = setting(0.2, above(0), below(1), _USED_BY_LOSS)
    """PPO's lower clip: the probability ratio is clipped at 1 - `clip_low`."""
    clip_high: float = setting(0.2, above(0), _USED_BY_LOSS)
    """PPO's upper clip: the probability ratio is clipped at 1 + `clip_high`."""
    dual_clip: float | None = setting(None, above(1), _USED_BY_LOSS)
    """Dual-clip PPO: for tokens with a negative advantage, the ratio is also capped at this value. 3 is usual, and null
    is no cap."""
    entropy_coef: float = setting(0.0, at_least(0))
    """The weight of the entropy bonus."""
    # It is accepted in fp32, because a recipe with model.dtype=auto is saved with the dtype that it got.
    fresh_imp_weight_clamp: float | None = setting(
        2.0,
        above(1),
        _WEIGHTS_TOKENS,
        training_needs(
            lambda at: not at.block.behave_imp_weight_cap, "algorithm.behave_imp_weight_cap applies to fresh tokens too"
        ),
        training_needs(
            lambda at: "engine_logprobs" not in at.algorithm.policy_loss.names,
            "the loss {at.algorithm.policy_loss.name} takes the argument engine_logprobs, so it does the importance "
            "weighting itself",
        ),
    )
    """Corrects for the rounding differences between engine and trainer in bf16. A token that the current weights
    sampled gets an importance weight, the trainer's probability divided by the engine's, which is clamped at this
    value. With null, and always in fp32, such tokens are not weighted."""
    behave_imp_weight_cap: float | None = setting(None, above(1), _WEIGHTS_TOKENS)
    """The cap on decoupled PPO's importance weight, which corrects for the policy that sampled a token. If it is set,
    every token gets that weight; 5 is usual. With null, tokens of older weights have a cap of 5, and the others follow
    `fresh_imp_weight_clamp`."""
    behave_imp_weight_mode: str = setting(
        "drop",
        one_of("drop", "clamp", "none"),
        training_needs(
            lambda at: at.block.behave_imp_weight_cap or at.recipe.may_be_stale,
            "algorithm.behave_imp_weight_cap is not set; for fresh tokens, see algorithm.fresh_imp_weight_clamp",
        ),
    )
    """What happens to a token whose importance weight is above the cap. `drop` gives it the weight 0, though it still
    counts in the loss's denominator. `clamp` gives it the cap. `none` switches importance weights off for all
    tokens."""
    kl_coef: float = setting(0.0, at_least(0), basic=True)
    """The weight of the KL penalty, which holds the policy near the reference model. Above 0, the run keeps a frozen
    copy of the starting policy as that reference."""
    kl_in: str = setting("loss", one_of("loss", "reward"), _HAS_REWARDS, _HAS_KL)
    """Where the KL penalty applies. `loss` adds it to the loss. `reward` subtracts `kl_coef` x KL, measured at the
    start of the step, from each token's reward."""
    kl_estimator: str | None = setting(None, one_of("k1", "k2", "k3"), _HAS_KL)
    """How the KL is estimated from the sampled token. Null is `k3` in the loss and `k1` in the reward. Avoid `k1` in
    the loss, where its expected gradient is 0."""
    kl_target: float | None = setting(
        None,
        above(0),
        _HAS_REWARDS,
        _HAS_KL,
        training_needs(
            lambda at: at.block.kl_in == "reward",
            "the KL coefficient adapts only when the KL is in the reward; set algorithm.kl_in=reward",
        ),
    )
    """Makes `kl_coef` adaptive: each step moves it so that the KL per reply approaches this target. It needs
    `kl_in=reward`."""
    kl_horizon: int = setting(
        10_000, at_least(1), training_needs(lambda at: at.block.kl_target, "algorithm.kl_target is not set")
    )
    """How slowly an adaptive `kl_coef` moves, in samples. Each step multiplies the coefficient by 1 + clip(KL / target
    - 1, -0.2, 0.2) x samples / horizon."""
    teacher_coef: float = setting(0.0, at_least(0), basic=True)
    """The weight of the distillation term: the reverse KL from the teacher, measured on the policy's own samples."""
    teacher_kl: str = setting(
        "sampled",
        one_of("sampled", "exact"),
        training_needs(lambda at: at.block.teacher_coef, "algorithm.teacher_coef is 0"),
    )
    """How the KL from the teacher is computed. `sampled` estimates it from the token that was sampled, and `exact` sums
    it over the whole vocabulary."""
    reward_scale: float = setting(
        1.0, above(0), _HAS_REWARDS, training_needs(lambda at: not at.normalizes_rewards, SCALE_CANCELS)
    )
    """A factor on the reward, applied after the overlong penalty."""
    reward_clip: float | None = setting(None, above(0), _HAS_REWARDS)
    """Clips the scaled reward to plus or minus this value. Null is no clipping."""
    overlong_penalty: float = setting(
        0.0,
        at_least(0),
        _HAS_REWARDS,
        training_needs(
            lambda at: at.value == 0 or at.block.overlong_tokens or at.recipe.rollout.max_new_tokens >= 5,
            "replies this short need algorithm.overlong_tokens to be set",
        ),
    )
    """DAPO's length penalty: this much is subtracted from the reward of a reply that reaches `rollout.max_new_tokens`.
    In an episode of several turns, the longest turn counts."""
    overlong_tokens: int | None = setting(
        None,
        at_least(1),
        _HAS_REWARDS,
        training_needs(lambda at: at.block.overlong_penalty, "algorithm.overlong_penalty is 0"),
    )
    """The overlong penalty starts this many tokens before `rollout.max_new_tokens`, and grows linearly to its full
    size. Null is a fifth of that limit."""
    dynamic_sampling: DynamicSamplingConfig = block(
        DynamicSamplingConfig,
        training_needs(lambda at: at.block.learns_from_rewards or at.value.has_users_filter, NO_REWARDS),
        training_needs(
            lambda at: at.value.is_on, "algorithm.dynamic_sampling.enabled is false", but=["enabled", "filter"]
        ),
    )
    dpo_beta: float = setting(
        0.1,
        above(0),
        training_needs(lambda at: at.block.name == "dpo", "it belongs to dpo, and algorithm.name is {at.block.name}"),
        basic=True,
    )
    """DPO's beta. A higher value holds the policy closer to the reference."""

    @property
    def learns_from_rewards(self) -> bool:
        """Distillation learns from a teacher, and SFT and DPO from the data's replies."""
        return self.name not in ("distill", "sft", "dpo")

    @property
    def has_sampled_kl(self) -> bool:
        return self.teacher_coef > 0 and self.teacher_kl == "sampled"

    @property
    def has_exact_kl(self) -> bool:
        return self.teacher_coef > 0 and self.teacher_kl == "exact"

    @property
    def has_users_function(self) -> bool:
        named = self.advantage, self.loss, self.statistics, self.dynamic_sampling.filter
        return any(":" in name for name in named if name)


_RECOMPUTE = Rule(
    lambda value: value in (False, True, "selective"),
    "must be false, selective or true",
    ("false", "selective", "true"),
)


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = setting(None, at_least(1), clears="train.epochs", resume="free", basic=True)
    """How many steps to train. A step is one rollout and its updates. Overriding this key clears `train.epochs`. With
    neither, a run lasts one epoch."""
    epochs: float | None = setting(None, above(0), clears="train.steps", resume="free")
    """The run's length in passes over the data, in place of `train.steps`. Overriding this key clears `train.steps`."""
    prompts_per_step: int = setting(32, at_least(1), basic=True)
    """The batch size: how many prompts each step takes, over all devices. Each prompt gets `algorithm.group_size`
    samples."""
    minibatches: int = setting(1, at_least(1))
    """How many mini-batches a step's batch is split into. Each one gets an optimizer step."""
    update_epochs: int = setting(1, at_least(1))
    """How many times a step trains on its batch: PPO's epochs. The mini-batches are shuffled again each time."""
    max_tokens_per_microbatch: int | None = setting(None, at_least(1), resume="free")
    """The most tokens in one forward and backward pass, which limits the memory for activations. A longer sample gets a
    micro-batch to itself. Null takes the most that fit the devices, or on a resume the checkpoint's size. The size
    affects only rounding and the load-balancing loss."""
    load_balancing_coef: float = setting(0.0, at_least(0))
    """For a mixture of experts: the weight of the auxiliary load-balancing loss."""
    recompute: bool | str = setting(False, _RECOMPUTE, resume="free")
    """Activation checkpointing, which saves memory by computing activations again in the backward pass. `true`
    recomputes whole layers, and `selective` only the cheap operations."""
    offload: bool = setting(
        False,
        training_needs(
            _policy_shares_its_devices,
            "it makes room for a colocated engine or model, but the policy shares its devices with none",
        ),
        resume="free",
    )
    """Where models and the engine share a device, keep only the one that is working in the device's memory."""
    overlap: bool | None = setting(None, resume="free")
    """Overlap the data-parallel communication with the forward and backward passes. Null is true on GPUs. With
    `parallel.shard_parameters`, it always overlaps."""
    deterministic: bool = setting(False, resume="free")
    """Use PyTorch's deterministic algorithms, and on GPUs fixed algorithms in cuBLAS and NCCL. It has no effect on
    vLLM's own kernels."""
    seed: int = setting(0, at_least(0), hyperparameter=True)
    """The random seed, for the order of the rows and for sampling."""

    @property
    def recomputation(self) -> Recomputation:
        return "selective" if self.recompute == "selective" else "full" if self.recompute else "none"


@dataclass(frozen=True)
class OptimConfig:
    lr: float = setting(1e-6, at_least(0), basic=True)
    """AdamW's peak learning rate."""
    betas: list[float] = setting([0.9, 0.999], at_least(0), below(1))
    """AdamW's two betas."""
    eps: float = setting(1e-8, above(0))
    """AdamW's epsilon."""
    weight_decay: float = setting(0.0, at_least(0))
    """AdamW's weight decay. It does not apply to norms and biases."""
    clip_grad: float | None = setting(1.0, Rule(lambda norm: norm > 0, "must be above 0, or null for no clipping"))
    """The gradient is clipped to this norm. Null is no clipping."""
    warmup_steps: int = setting(0, at_least(0))
    """The learning rate rises linearly over this many first steps: step k uses k / `warmup_steps` of it."""
    schedule: str = setting("constant", one_of("constant", "linear", "cosine"))
    """How the learning rate decays after the warm-up. `linear` and `cosine` start at the peak, and would reach 0 one
    step after the last."""
    offload: bool = setting(False, resume="free")
    """Save device memory by keeping the master weights and Adam's state in host memory. They pass through the device in
    each optimizer step."""


@dataclass(frozen=True)
class CriticOptimConfig(OptimConfig):
    lr: float = setting(1e-5, at_least(0), basic=True)
    """The critic's peak learning rate."""


@dataclass(frozen=True)
class CriticConfig(SideModelConfig):
    optim: CriticOptimConfig = block(CriticOptimConfig, hyperparameter=True)
    """The critic's optimizer. It inherits no key from the `optim` block."""
    warmup_steps: int = setting(0, at_least(0))
    """For this many first steps, only the critic trains. They count towards `train.steps`, and the policy's
    learning-rate schedule starts after them."""
    value_clip: float | None = setting(0.2, above(0))
    """PPO's value clip: how far a predicted value may move within a step. Null is no clipping."""


@dataclass(frozen=True)
class SftWarmupConfig:
    steps: int = setting(0, at_least(0), resume="fixed")
    """How many steps of SFT come before the algorithm's `train.steps`. Each is one optimizer step."""
    lr: float = setting(1e-5, at_least(0))
    """The warm-up's learning rate, which is constant. The betas, `eps`, weight decay and gradient clip are those of
    `optim`."""
    prompts_per_step: int | None = setting(None, at_least(1))
    """The rows in each warm-up step. Null is `train.prompts_per_step`."""
    path: str | None = setting(None, NOT_EMPTY, names="rows")
    """The warm-up's rows, which must have replies. Null is `data.path`."""
    revision: str | None = setting(None, NOT_EMPTY, HAS_PATH)
    """The branch, tag or commit, if `sft.path` is a data set on the Hub. Null is `data.revision` if the path equals
    `data.path`, and otherwise `main`."""
    table: str | None = setting(None, NOT_EMPTY)
    """Which table or view to read, if the warm-up's rows are in a database. Null is `data.table`."""
    prompt_key: str | None = setting(None, NOT_EMPTY)
    """The column that holds the warm-up's prompts. Null is `data.prompt_key`."""
    response_key: str | None = setting(None, NOT_EMPTY)
    """The column that holds the warm-up's replies. Null is `data.response_key`."""
