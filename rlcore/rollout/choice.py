"""Which engine a run uses, and whether its settings fit that engine. Nothing here imports vLLM."""

import re
from itertools import filterfalse

from rlcore.config.schema.experience import RolloutConfig
from rlcore.core.errors import UserError
from rlcore.core.machine import Machine
from rlcore.families.architecture import Architecture

_CPU_HEAD_SIZES = (32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
_VOCAB_PADDING = 64

# Other values for these would break the weight sync, or the meaning of the log-probs.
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
_FIXED = re.compile(
    r"(pipeline|.*_context)_parallel_size|distributed_executor_backend|load_format|quantization.*|spec(ulative)?_.*"
    r"|hf_config_path|logprobs_mode|logits_processors|watermark_config|enable_batch_sharded_sampling"
    r"|kv_offloading_.*|kv_transfer_config|enable_sleep_mode|skip_tokenizer_init"
)


def can_pass_on(argument: str) -> bool:
    return argument not in _SET_BY_KEY and not _FIXED.fullmatch(argument)


def choose_engine(
    rollout: RolloutConfig, model: Architecture, machine: Machine, family: str = "", is_users_family: bool = False
) -> tuple[str, str]:
    """The engine's name in the recipe, and its description for the user."""
    obstacle = "rollout.engine=builtin" if rollout.engine == "builtin" else _vllm_obstacle(model, machine, family)
    if is_users_family and obstacle is None and rollout.engine == "auto" and rollout.tp == 1 and not rollout.vllm:
        return "builtin", "built-in, because vLLM may not know your family; rollout.engine=vllm tries it"
    if obstacle is None:
        check_vllm_settings(rollout, model)
        return "vllm", f"vLLM {machine.vllm_version}"
    needs_vllm = {
        "rollout.engine=vllm": rollout.engine == "vllm",
        f"rollout.tp={rollout.tp}": rollout.tp > 1,
        "rollout.vllm": bool(rollout.vllm),
    }
    for setting, is_set in needs_vllm.items():
        if is_set:
            raise UserError(
                f"{setting} needs vLLM, but {obstacle}; drop the setting, or install vLLM: "
                "`pip install 'vllm==0.32.*'` with GPUs, `make install-vllm` without"
            )
    return "builtin", "built-in" if rollout.engine == "builtin" else f"built-in, because {obstacle}"


def _vllm_obstacle(model: Architecture, machine: Machine, family: str) -> str | None:
    if not machine.vllm_version:
        return "vLLM is not installed"
    device_kind, built_for = machine.device_kind, "cpu" if "cpu" in machine.vllm_version else "cuda"
    if built_for != device_kind:
        return f"the installed vLLM is built for {built_for}, and this run is on {device_kind}"
    if family == "qwen2" and model.head_dim * model.heads != model.hidden:
        return "vLLM's Qwen2 takes no head size but hidden_size / num_attention_heads"
    if device_kind == "cpu" and model.head_dim not in _CPU_HEAD_SIZES:
        return f"vLLM has no CPU kernel for this model's head size of {model.head_dim}"
    if device_kind == "cpu" and model.experts and model.hidden % 32:
        return f"vLLM has no CPU kernel for experts with this model's hidden size of {model.hidden}"
    return None


def _channels(model: Architecture) -> list[int]:
    return ([model.ffn] if model.dense_layers else []) + ([model.experts.ffn] if model.experts else [])


def vllm_tp_sizes(model: Architecture) -> list[int]:
    sizes = (model.heads, *_channels(model), model.padded_vocab(_VOCAB_PADDING))
    return [
        tp
        for tp in range(1, model.heads + 1)
        if all(size % tp == 0 for size in sizes) and (model.kv_heads % tp == 0 or tp % model.kv_heads == 0)
    ]


def check_vllm_settings(rollout: RolloutConfig, model: Architecture) -> None:
    channels, valid = _channels(model), vllm_tp_sizes(model)
    if rollout.tp not in valid:
        raise UserError(
            f"rollout.tp={rollout.tp} does not fit this model's {model.heads} attention heads, {model.kv_heads} "
            f"key-value heads, {' and '.join(map(str, channels))} MLP channels and {model.vocab} tokens; "
            f"use {' or '.join(map(str, valid))}"
        )
    if rollout.temperature < 0.01:
        raise UserError(
            f"rollout.temperature={rollout.temperature} must be at least 0.01, to which vLLM would raise it"
        )
    for name in filterfalse(can_pass_on, rollout.vllm):
        remedy = f"set {_SET_BY_KEY[name]} instead" if name in _SET_BY_KEY else "training depends on its value"
        raise UserError(f"rollout.vllm.{name} cannot be set; {remedy}")
