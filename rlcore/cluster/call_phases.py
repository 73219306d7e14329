"""The phase that each call to a rank belongs to, and what helps when a phase runs out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from rlcore.config.schema.running import DeadlineConfig
from rlcore.core.errors import RunError, first_line

_METHODS = {
    "start": ("start", "replace_worker", "load_state", "load_policy"),
    "rollout": ("submit", "poll", "abort", "pause", "resume"),
    "forward": ("forward", "layer_outputs", "compute_loss"),
    "weight_sync": ("sync_weights",),
    "save": ("begin_saving", "is_saved", "end_saving", "save_policy", "save_trace"),
}
_SPLIT = "raise parallel.tp or parallel.pp"
MEMORY_ADVICE = {
    "start": f"{_SPLIT}, or set train.offload=true, model.lora.rank or rollout.placement=separate",
    "rollout": "lower rollout.kv_cache_gib or rollout.max_batch_size, raise rollout.tp, or set train.offload=true",
    "forward": f"lower train.max_tokens_per_microbatch, set train.offload=true, or {_SPLIT}",
    "update": f"lower train.max_tokens_per_microbatch, set train.recompute=true or train.offload=true, or {_SPLIT}",
    "weight_sync": "lower rollout.sync_bucket_mib or rollout.kv_cache_gib, or set train.offload=true",
    "save": "set checkpoint.overlap=false, or lower rollout.sync_bucket_mib",
}


class Deadline(NamedTuple):
    phase: str
    seconds: float

    @classmethod
    def of(cls, method: str, config: DeadlineConfig) -> "Deadline":
        return cls(phase_of(method), getattr(config, phase_of(method)))

    def __str__(self) -> str:
        return f"run.deadline.{self.phase}={self.seconds:g} seconds"


def phase_of(method: str) -> str:
    return next((phase for phase, methods in _METHODS.items() if method in methods), "update")


@contextmanager
def in_its_phase(rank: int, method: str) -> Iterator[None]:
    """Names the call in a trace, and says what helps if it runs out of memory."""
    is_traced = torch.autograd._profiler_enabled() and method != "save_trace"
    try:
        with torch.profiler.record_function(f"{phase_of(method)}: {method}") if is_traced else nullcontext():
            yield
    except (MemoryError, RuntimeError) as error:
        signs = ("can't allocate memory", "out of memory")  # the CPU allocator's, and CUDA's outside PyTorch's own
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(s in str(error) for s in signs):
            raise
        phase = phase_of(method)
        raise RunError(
            f"rank {rank} ran out of memory in the {phase} phase; {MEMORY_ADVICE[phase]}.\n{first_line(error)}"
        ) from None
