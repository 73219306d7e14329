"""Which settings a run may change when it resumes."""

from collections.abc import Iterable

from rlcore.config.keys import as_typed, is_within, settings_of
from rlcore.config.schema import Recipe

# They say where and how fast a run goes, how long, and what is measured. A new key is guarded until it is listed.
_FREE = (
    *("parallel", "launcher", "ray", "checkpoint", "eval", "log", "run"),
    *("model.families", "model.ignore_config_fields", "model.trust_remote_code", "model.kernels", "train.overlap"),
    *("critic.placement", "critic.parallel", "reward.model.placement", "reward.model.parallel"),
    *("reward.timeout", "reward.concurrency", "reward.retries", "reward.retry_seconds", "reward.max_failure_ratio"),
    *("workflow.timeout", "workflow.concurrency", "data.reply_format", "data.max_row_mib", "train.epochs"),
    *("rollout.engine", "rollout.placement", "rollout.tp", "rollout.replicas", "rollout.max_batch_size"),
    *("rollout.kv_cache_gib", "rollout.sync_bucket_mib", "rollout.max_logprob_gap", "rollout.vllm"),
    *("buffer.retries", "buffer.retry_seconds", "buffer.wait_seconds"),
    *("train.steps", "train.max_tokens_per_microbatch", "train.recompute", "train.offload", "train.deterministic"),
)
# The saved state would not fit, or its step would mean another.
FIXED = ("model.lora.rank", "model.lora.targets", "sft.steps")


def guarded_changes(before: Recipe, now: Recipe, keys: Iterable[str] | None = None) -> list[str]:
    """A line for each change to the model, the algorithm or the data."""
    old, new = settings_of(before), settings_of(now)
    changed = [key for key in keys or old | new if old.get(key) != new.get(key) and not is_within(key, _FREE)]
    return [f"{key}: {as_typed(old.get(key))} -> {as_typed(new.get(key))}" for key in changed]
