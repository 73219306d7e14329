"""vLLM's engine arguments for a recipe."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from rlcore.compat.vllm import cuda_arguments
from rlcore.compat.vllm_models import (
    config_for_vllm,
    keeping_transformers_classes,
    overriding_attention,
)
from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError
from rlcore.core.files import new_folder
from rlcore.engines.vllm.settings import gpu_share
from rlcore.families.architecture import Architecture
from rlcore.families.deepseek import as_transformers_knows
from rlcore.families.quantization import without_quantization
from rlcore.formats.hf_folder import code_files
from rlcore.formats.pretrained import Pretrained


def config_folder(source: Pretrained) -> Path:
    """All that vLLM sees of the model: the text model's config, with the recipe's overrides, and its code if any.

    The path is named after the content, because vLLM keys its cache of compiled graphs by it.
    """
    from vllm import envs

    model = source.architecture
    fields = as_transformers_knows(without_quantization(model.text_config or source.config))
    config = json.dumps(config_for_vllm(fields, model.qkv_bias)).encode()
    files = {"config.json": config} | {file.name: file.read_bytes() for file in code_files(source.folder)}
    folder = Path(envs.VLLM_CACHE_ROOT, "rlcore", hashlib.sha256(repr((files, model)).encode()).hexdigest()[:32])
    try:
        with new_folder(folder) as partial:
            for name, content in files.items():
                (partial / name).write_bytes(content)
    except OSError as error:
        if not folder.is_dir():  # else another rank or run was first
            raise UserError(f"cannot write {folder}: {error.strerror}; VLLM_CACHE_ROOT chooses another place") from None
    return folder


@contextmanager
def layers_as_declared(model: Architecture) -> Iterator[None]:
    """Build the engine inside this, so that its layers are the same as the trainer's."""
    with ExitStack() as corrections:
        if model.implementation == "transformers":
            corrections.enter_context(keeping_transformers_classes())
        else:
            biased_module = model.names.attention_output if model.attention_output_bias else None
            corrections.enter_context(overriding_attention([layer.window for layer in model.attention], biased_module))
        for sublayer in model.sublayers:
            corrections.enter_context(sublayer.vllm_correction())
        yield


def engine_arguments(recipe: Recipe, source: Pretrained, longest_sequence: int, device: torch.device) -> dict[str, Any]:
    rollout = recipe.rollout
    shares_device = rollout.placement == "colocated"
    arguments: dict[str, Any] = {
        "model": str(config_folder(source)),
        "model_impl": "auto" if source.architecture.implementation == "transformers" else "vllm",
        "load_format": "dummy",  # all that it has must come through the sharding manager
        "dtype": recipe.model.dtype,
        "trust_remote_code": recipe.model.trust_remote_code,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # the model's own file must not change the sampling
        "logprobs_mode": "processed_logprobs",  # the raw ones ignore the temperature
        "return_sampling_mask": rollout.top_k > 0,
        "aux_output_config": {"enable_return_routed_experts": rollout.replay_routing, "compact_layers": True},
        "masked_token_ids": list(range(source.usable_vocab, source.architecture.vocab)),  # rows beyond the tokenizer
        "distributed_executor_backend": "external_launcher",  # in this process, on the process group that it has
        "tensor_parallel_size": rollout.tp,
        "enable_expert_parallel": rollout.ep > 1,
        "max_model_len": longest_sequence,
        "max_num_seqs": rollout.max_batch_size,
        "enable_prefix_caching": True,  # this is how siblings share their prompt
        "disable_log_stats": True,
        "seed": recipe.train.seed,
    }
    if device.type == "cpu":
        arguments |= {"enforce_eager": True, "block_size": 32}
    else:
        arguments |= {
            **cuda_arguments(device),
            "enable_sleep_mode": shares_device,
            "gpu_memory_utilization": gpu_share(recipe),
        }
    if rollout.kv_cache_gib:
        arguments["kv_cache_memory_bytes"] = int(rollout.kv_cache_gib * 2**30)
        arguments["gpu_memory_utilization"] = 0.05  # then it only says how much must be free at the start
    return _merged(arguments, rollout.vllm)


def _merged(ours: dict[str, Any], users: dict[str, Any]) -> dict[str, Any]:
    """Key by key at every depth, so that `compilation_config.mode` keeps the rest of rlcore's `compilation_config`."""
    blocks = {name for name in ours.keys() & users if isinstance(ours[name], dict) and isinstance(users[name], dict)}
    return ours | users | {name: _merged(ours[name], users[name]) for name in blocks}
