"""Which versions of vLLM rlcore works with, and what `rollout.vllm` may hold. Nothing here imports vLLM."""

import re
from typing import Any

from rlcore.core.errors import UserError, suggest
from rlcore.engines.vllm.argument_names import ARGUMENT_NAMES

TESTED_RELEASE = "0.36"  # rlcore reaches into vLLM's internals, which change with every release

_SET_BY_KEY = {
    "model": "model.path",
    "dtype": "model.dtype",
    "hf_overrides": "model.config_overrides",
    "seed": "train.seed",
    "tensor_parallel_size": "rollout.tp",
    "data_parallel_size": "rollout.replicas",
    "max_num_seqs": "rollout.max_batch_size",
    "max_model_len": "rollout.max_new_tokens",
}
# Patterns of the other arguments that cannot be set, by the reason.
_FIXED = {
    "rlcore cannot sync weights into a quantized engine": "quantization.*",
    "the engine takes its weights only from rlcore's sync": (
        "load_format|hf_config_path|model_impl|model_class_overrides|model_share_config|weight_transfer_config"
    ),
    "it would change the log-probs that training relies on": (
        "logprobs_mode|logits_processors|masked_token_ids|watermark_config|spec(ulative)?_.*"
        "|enable_batch_sharded_sampling"
    ),
    "a cache outside the engine would outlive the weights that filled it": "kv_offloading_.*|kv_transfer_config",
    "rlcore places the engine's ranks": "(pipeline|.*_context)_parallel_size|distributed_executor_backend|device_ids",
    "rlcore decides when the engine holds memory": "enable_(sleep_mode|cumem_allocator|extensible_kv_cache)",
    "the engine gets token ids, and has no tokenizer": "skip_tokenizer_init",
}
_BLOCKS = ("compilation_config", "additional_config")  # rlcore has entries of its own in these


def is_tested(version: str) -> bool:
    """Any patch release and any build counts, as in 0.36.1+cpu. A release candidate or a nightly build does not."""
    return bool(re.fullmatch(rf"{re.escape(TESTED_RELEASE)}(\.\d+)+(\.post\d+)?(\+.*)?", version))


def check_arguments(arguments: dict[str, Any]) -> None:
    """The names in `rollout.vllm`. Their values are left to vLLM."""
    for name, value in arguments.items():
        if reason := _refusal(name):
            raise UserError(f"rollout.vllm.{name} cannot be set: {reason}")
        if name not in ARGUMENT_NAMES:
            allowed = [each for each in ARGUMENT_NAMES if not _refusal(each) and not each.startswith("_")]
            raise UserError(f"rollout.vllm.{name} is not one of vLLM's engine arguments; {suggest(name, allowed)}")
        if name in _BLOCKS and not isinstance(value, dict):
            raise UserError(
                f"rollout.vllm.{name} must be a block; set its entries, as in rollout.vllm.{name}.KEY=VALUE"
            )


def _refusal(name: str) -> str | None:
    if name in _SET_BY_KEY:
        return f"set {_SET_BY_KEY[name]} instead"
    return next((f"{reason}; remove it" for reason, names in _FIXED.items() if re.fullmatch(names, name)), None)
