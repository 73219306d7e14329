"""How samples are generated, queued and stored."""

from dataclasses import dataclass, field
from typing import Any

from rlcore.config.rules import NO_CONTROL_CHARACTERS, NOT_EMPTY, above, at_least, at_most, one_of, setting


@dataclass
class RolloutConfig:
    engine: str = setting("auto", one_of("auto", "vllm", "builtin"))
    """`auto` is vLLM where it is installed and can run the model."""
    placement: str = setting("colocated", one_of("colocated", "separate"))
    """Engines share the trainer's devices, or have their own."""
    max_new_tokens: int = setting(512, at_least(1), basic=True)
    """The longest reply, or turn."""
    temperature: float = setting(1.0, above(0))
    """The temperature of training's samples; the trainer's log-probs use it too."""
    ignore_eos: bool = False
    """Go on past the model's stop tokens."""
    stop: list[str] = setting([], NOT_EMPTY, NO_CONTROL_CHARACTERS)
    """Strings that end a reply; the token that completes one stays in it."""
    tp: int = setting(1, at_least(1))
    """Tensor-parallel size of a vLLM replica."""
    replicas: int | None = setting(None, at_least(1))
    """Separate replicas; null is 1 on CPUs, and else fills the GPUs that the trainer leaves, or half of all."""
    max_staleness: int = setting(0, at_least(0), at_most(1000))
    """Above 0, generation runs up to this many steps ahead of training."""
    max_batch_size: int = setting(256, at_least(1))
    """Running sequences per engine replica."""
    kv_cache_gib: float | None = setting(None, above(0))
    """The most KV cache per rank; null is 2, or for vLLM on GPUs a share of the memory."""
    sync_bucket_mib: float = setting(64.0, above(0))
    """The size of a bucket of the weight sync."""
    max_logprob_gap: float | None = setting(None, above(0))
    """How far the engine's log-probs may be from the trainer's; null is 0.005 in fp32 and 0.3 in bf16."""
    vllm: dict[str, Any] = field(default_factory=dict)
    """Further engine arguments for vLLM."""


@dataclass
class BufferConfig:
    capacity: int | None = setting(None, at_least(1))
    """The most groups that wait, and at least a batch; null is all that the age limits allow. After a step, a priority
    queue evicts its lowest priorities beyond it."""
    priority: str | None = setting(None, NOT_EMPTY)
    """Turns on priority replay: `linear_decay`, `file.py:function` or `package.module:function`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for the priority. `linear_decay` is version - `decay` x uses, with a `decay` of 0.1."""
    reuse_cooldown: int | None = setting(None, at_least(0))
    """The steps that a used group sits out; 0 allows it in the next, and null never again."""
    max_age: int | None = setting(None, at_least(1))
    """The age limit of a group that is used again, or read from a store; reuse requires it."""
    new_per_step: int | None = setting(None, at_least(1))
    """New groups in a step; null is half of `train.prompts_per_step` with reuse, and else all. `train.epochs` counts
    these."""
    store: str | None = setting(None, NOT_EMPTY)
    """Keeps the scored groups: a `.jsonl` file or a database URL."""
    retries: int = setting(10, at_least(0), at_most(10_000))
    """How often a call is repeated while the database is down or locked. Then the run saves and ends."""
    retry_seconds: float = setting(5.0, at_least(0), at_most(3600))
    """The wait between those calls."""
    wait_seconds: float = setting(0.0, at_least(0))
    """How long `run.mode=train` waits for the next group."""
