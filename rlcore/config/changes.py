"""Which settings a run may change when it resumes."""

from collections.abc import Iterable

from rlcore.config.keys import all_keys, as_typed, is_within, value_of
from rlcore.config.schema import Recipe

# They say where and how fast a run goes, how long, and what is measured. A new key is guarded until it is listed.
_FREE = (
    *("parallel", "launcher", "ray", "checkpoint", "eval", "run"),
    *("model.families", "model.ignore_config_fields", "model.trust_remote_code"),
    *("critic.placement", "critic.parallel", "reward.model.placement", "reward.model.parallel", "reward.timeout"),
    *("rollout.engine", "rollout.placement", "rollout.tp", "rollout.replicas", "rollout.max_batch_size"),
    *("rollout.kv_cache_gib", "rollout.sync_bucket_mib", "rollout.max_logprob_gap", "rollout.vllm"),
    *("train.steps", "train.max_tokens_per_microbatch", "train.recompute", "train.offload", "train.deterministic"),
)
# The saved state would not fit, or its step would mean another.
FIXED = ("model.lora.rank", "model.lora.targets", "sft.steps")


def guarded_changes(before: Recipe, now: Recipe, keys: Iterable[str] | None = None) -> list[str]:
    """A line for each change to the model, the algorithm or the data."""
    values = {key: (value_of(before, key), value_of(now, key)) for key in keys or all_keys()}
    changed = {key: pair for key, pair in values.items() if pair[0] != pair[1] and not is_within(key, _FREE)}
    return [f"{key}: {as_typed(old)} -> {as_typed(new)}" for key, (old, new) in changed.items()]
