"""How samples are generated, queued and stored."""

from dataclasses import dataclass
from typing import Any

from rlcore.config.setting import (
    NO_CONTROL_CHARACTERS,
    NOT_EMPTY,
    above,
    at_least,
    at_most,
    needs,
    one_of,
    setting,
    shown_if,
    training_needs,
)
from rlcore.core.support import MAX_TOP_K
from rlcore.core.urls import Url

NO_ROLLOUTS = "{at.recipe.algorithm.name} trains on the data's own replies"
_TRAINS_ON_SAMPLES = training_needs(
    lambda at: not at.recipe.is_supervised,
    "{at.recipe.algorithm.name} trains on no samples of the model; for the evaluation's sampling, set eval.preset",
)
_MAY_BE_VLLM = shown_if(lambda at: at.block.engine != "builtin")
_SEPARATE = shown_if(lambda at: at.block.placement == "separate")
_REPLAYS = needs(lambda at: at.block.priority, "buffer.priority is not set")
_IN_A_DATABASE = needs(lambda at: isinstance(at.block.store, Url), "buffer.store is not a database")


@dataclass(frozen=True)
class RolloutConfig:
    engine: str = setting("auto", one_of("auto", "vllm", "builtin"), resume="free")
    """The engine that generates replies. `auto` is vLLM if it is installed and can run the model, and otherwise the
    built-in engine."""
    placement: str = setting("colocated", one_of("colocated", "separate"), resume="free")
    """`colocated` puts the engines on the trainer's devices. `separate` gives them devices of their own."""
    max_new_tokens: int = setting(512, at_least(1), basic=True)
    """The most tokens in a reply, or in each turn of an episode."""
    temperature: float = setting(1.0, above(0), _TRAINS_ON_SAMPLES)
    """The temperature at which training samples are drawn. The trainer computes its log-probs at the same
    temperature."""
    top_k: int = setting(0, at_least(0), at_most(MAX_TOP_K), _TRAINS_ON_SAMPLES)
    """Sample only among this many likeliest tokens; 0 is no limit. The trainer normalises its log-probs over the same
    tokens."""
    top_p: float = setting(1.0, above(0), at_most(1), _TRAINS_ON_SAMPLES)
    """Nucleus sampling within the `top_k` tokens: sample among the fewest that together have this share of the
    probability. A value below 1 needs `top_k`."""
    replay_routing: bool = setting(False, _TRAINS_ON_SAMPLES, resume="free")
    """For a mixture of experts: in training, send each token to the experts that the engine chose for it. It needs
    `run.mode=both`."""
    ignore_eos: bool = False
    """Keep generating past the model's stop tokens."""
    stop: list[str] = setting([], NOT_EMPTY, NO_CONTROL_CHARACTERS)
    """Strings that end a reply. The reply includes the token that completes the string."""
    tp: int = setting(1, at_least(1), _MAY_BE_VLLM, resume="free")
    """vLLM's tensor-parallel size: the number of ranks in one engine replica. A replica that is larger than a node
    spans several nodes."""
    ep: int = setting(1, at_least(1), _MAY_BE_VLLM, resume="free")
    """vLLM's expert-parallel size, which is 1 or equal to `rollout.tp`. With 1, each rank holds a slice of every
    expert; otherwise it holds whole experts."""
    replicas: int | None = setting(None, at_least(1), _SEPARATE, resume="free")
    """The number of engine replicas, with `placement=separate`. On GPUs, null fills those that the trainer leaves, or
    half of all if `parallel.dp` is null too. On CPUs, null is 1."""
    max_staleness: int = setting(
        0, at_least(0), at_most(1000), needs(lambda at: not at.recipe.is_supervised, NO_ROLLOUTS), _SEPARATE
    )
    """How many steps generation may run ahead of training. 0 is synchronous; above 0, the run is asynchronous and needs
    `placement=separate`."""
    max_batch_size: int = setting(256, at_least(1), resume="free")
    """The most sequences that one engine replica decodes at once."""
    kv_cache_gib: float | None = setting(None, above(0), resume="free")
    """The most GiB of KV cache on each rank. Null is 2, except that vLLM on GPUs takes a share of the memory."""
    sync_bucket_mib: float = setting(64.0, above(0), resume="free")
    """The weight sync sends the weights in buckets of at most this many MiB. A rank needs memory for up to four
    buckets."""
    max_logprob_gap: float | None = setting(None, above(0), _TRAINS_ON_SAMPLES, resume="free")
    """How far a token's log-prob in the engine may be from the trainer's. The run ends if too many tokens differ by
    more, since that points to a broken weight sync. Null is 0.005 in fp32 and 0.3 in bf16."""
    vllm: dict[str, Any] = setting({}, _MAY_BE_VLLM, resume="free")
    """Extra engine arguments for vLLM, such as `enforce_eager`."""


@dataclass(frozen=True)
class BufferConfig:
    capacity: int | None = setting(None, at_least(1))
    """The most groups that may wait in the buffer; it must hold at least one batch. Null keeps all that the age limits
    allow. With `priority`, the groups of lowest priority are evicted after each step until the rest fit."""
    priority: str | None = setting(None, NOT_EMPTY, names="code", builtins="priority", fingerprinted=True)
    """Switches prioritised replay on, and names the function that ranks the groups: `linear_decay`, or your own as
    `file.py:function` or `package.module:function`."""
    args: dict[str, Any] = setting({}, _REPLAYS)
    """Extra keyword arguments for the priority function. `linear_decay` takes `decay`, by default 0.1: a group's
    priority is the version of the weights that sampled it, minus `decay` x its uses."""
    reuse_cooldown: int | None = setting(None, at_least(0), shown_if(lambda at: at.block.priority))
    """How many steps a group must wait after it is trained on, before it can be replayed. 0 allows it in the next step.
    With null, no group is used twice."""
    max_age: int | None = setting(
        None,
        at_least(1),
        needs(
            lambda at: at.block.store or at.block.reuse_cooldown is not None,
            "no group is replayed or read from a store; to limit the age of new groups, set rollout.max_staleness",
        ),
    )
    """The greatest age, in steps, of a group that is replayed or read from a store. It is required with
    `reuse_cooldown`."""
    new_per_step: int | None = setting(None, at_least(1), _REPLAYS)
    """How many new groups each step takes; replayed ones fill the rest of the batch. Null is half of
    `train.prompts_per_step` with `reuse_cooldown`, and otherwise all of it. `train.epochs` counts only new groups."""
    store: str | None = setting(
        None,
        NOT_EMPTY,
        needs(
            lambda at: not at.recipe.is_supervised,
            f"{NO_ROLLOUTS}; for rows in a database, set data.path and data.table",
        ),
        names="store",
    )
    """Where the scored groups are saved: a `.jsonl` file or a database URL."""
    retries: int = setting(10, at_least(0), at_most(10_000), _IN_A_DATABASE, resume="free")
    """How many times a call is tried again while the store's database is down or locked. After that, the run saves a
    checkpoint and ends."""
    retry_seconds: float = setting(5.0, at_least(0), at_most(3600), _IN_A_DATABASE, resume="free")
    """Seconds to wait between those retries."""
    wait_seconds: float = setting(
        0.0, at_least(0), needs(lambda at: at.block.store, "buffer.store is not set"), resume="free"
    )
    """With `run.mode=train`: how many seconds to wait for explorers to add the next group to the store."""
