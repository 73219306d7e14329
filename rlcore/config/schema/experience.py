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
    lambda at: not at.recipe.is_supervised, "{at.recipe.algorithm.name} trains on no samples; see eval.preset"
)
_MAY_BE_VLLM = shown_if(lambda at: at.block.engine != "builtin")
_SEPARATE = shown_if(lambda at: at.block.placement == "separate")
_REPLAYS = needs(lambda at: at.block.priority, "buffer.priority is not set")
_IN_A_DATABASE = needs(lambda at: isinstance(at.block.store, Url), "buffer.store is no database")


@dataclass(frozen=True)
class RolloutConfig:
    engine: str = setting("auto", one_of("auto", "vllm", "builtin"), resume="free")
    """`auto` is vLLM where it is installed and can run the model."""
    placement: str = setting("colocated", one_of("colocated", "separate"), resume="free")
    """Engines share the trainer's devices, or have their own."""
    max_new_tokens: int = setting(512, at_least(1), basic=True)
    """The longest reply, or turn."""
    temperature: float = setting(1.0, above(0), _TRAINS_ON_SAMPLES)
    """The temperature of training's samples; the trainer's log-probs use it too."""
    top_k: int = setting(0, at_least(0), at_most(MAX_TOP_K), _TRAINS_ON_SAMPLES)
    """Sample only among this many likeliest tokens; 0 is all. The trainer's log-probs are over the same tokens."""
    top_p: float = setting(1.0, above(0), at_most(1), _TRAINS_ON_SAMPLES)
    """Of those, sample only among the fewest that have this share of the probability. It needs `top_k`."""
    replay_routing: bool = setting(False, _TRAINS_ON_SAMPLES, resume="free")
    """The policy sends each token to the experts that the engine chose for it. It needs `run.mode=both`."""
    ignore_eos: bool = False
    """Go on past the model's stop tokens."""
    stop: list[str] = setting([], NOT_EMPTY, NO_CONTROL_CHARACTERS)
    """Strings that end a reply; the token that completes one stays in it."""
    tp: int = setting(1, at_least(1), _MAY_BE_VLLM, resume="free")
    """The ranks of a vLLM replica, which split its weights. A replica that is larger than a node spans several."""
    ep: int = setting(1, at_least(1), _MAY_BE_VLLM, resume="free")
    """Set it to `rollout.tp`, and each rank of a replica holds whole experts. With 1, each holds a part of all."""
    replicas: int | None = setting(None, at_least(1), _SEPARATE, resume="free")
    """Separate replicas; null is 1 on CPUs, and else fills the GPUs that the trainer leaves, or half of all."""
    max_staleness: int = setting(
        0, at_least(0), at_most(1000), needs(lambda at: not at.recipe.is_supervised, NO_ROLLOUTS), _SEPARATE
    )
    """Above 0, generation runs up to this many steps ahead of training."""
    max_batch_size: int = setting(256, at_least(1), resume="free")
    """Running sequences per engine replica."""
    kv_cache_gib: float | None = setting(None, above(0), resume="free")
    """The most KV cache per rank; null is 2, or for vLLM on GPUs a share of the memory."""
    sync_bucket_mib: float = setting(64.0, above(0), resume="free")
    """The largest transfer of the weight sync. A rank needs memory for up to four."""
    max_logprob_gap: float | None = setting(None, above(0), _TRAINS_ON_SAMPLES, resume="free")
    """How far the engine's log-probs may be from the trainer's; null is 0.005 in fp32 and 0.3 in bf16."""
    vllm: dict[str, Any] = setting({}, _MAY_BE_VLLM, resume="free")
    """Further engine arguments for vLLM."""


@dataclass(frozen=True)
class BufferConfig:
    capacity: int | None = setting(None, at_least(1))
    """The most groups that wait, and at least a batch; null is all that the age limits allow. After a step, a priority
    queue evicts its lowest priorities beyond it."""
    priority: str | None = setting(None, NOT_EMPTY, names="code", builtins="priority", fingerprinted=True)
    """Turns on priority replay: `linear_decay`, `file.py:function` or `package.module:function`."""
    args: dict[str, Any] = setting({}, _REPLAYS)
    """Further keyword arguments for the priority. `linear_decay` is version - `decay` x uses, with a `decay` of 0.1."""
    reuse_cooldown: int | None = setting(None, at_least(0), shown_if(lambda at: at.block.priority))
    """The steps that a used group sits out; 0 allows it in the next, and null never again."""
    max_age: int | None = setting(
        None,
        at_least(1),
        needs(
            lambda at: at.block.store or at.block.reuse_cooldown is not None,
            "no group is replayed; rollout.max_staleness limits the age of the others",
        ),
    )
    """The age limit of a group that is used again, or read from a store; reuse requires it."""
    new_per_step: int | None = setting(None, at_least(1), _REPLAYS)
    """New groups in a step; null is half of `train.prompts_per_step` with reuse, and else all. `train.epochs` counts
    these."""
    store: str | None = setting(
        None,
        NOT_EMPTY,
        needs(
            lambda at: not at.recipe.is_supervised,
            f"{NO_ROLLOUTS}; for rows in a database, set data.path and data.table",
        ),
        names="store",
    )
    """Keeps the scored groups: a `.jsonl` file or a database URL."""
    retries: int = setting(10, at_least(0), at_most(10_000), _IN_A_DATABASE, resume="free")
    """How often a call is repeated while the database is down or locked. Then the run saves and ends."""
    retry_seconds: float = setting(5.0, at_least(0), at_most(3600), _IN_A_DATABASE, resume="free")
    """The wait between those calls."""
    wait_seconds: float = setting(
        0.0, at_least(0), needs(lambda at: at.block.store, "buffer.store is not set"), resume="free"
    )
    """How long `run.mode=train` waits for the next group."""
