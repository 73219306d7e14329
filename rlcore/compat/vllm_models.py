"""Where vLLM's models need help to equal transformers'."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from rlcore.families.architecture import Architecture

_RUN_AS_LLAMA = ("LlamaForCausalLM", "Qwen2ForCausalLM")


def use_native_model_classes() -> None:
    """vLLM would run Llama and Qwen2 on its transformers back end, which changes transformers' classes in the process.

    `rlcore verify` and `rlcore selftest` need those classes unchanged. vLLM still ships its own Llama, as the base of
    other models, and Qwen2 is a Llama with biases on q, k and v.
    """
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    for name in _RUN_AS_LLAMA:
        ModelRegistry.register_model(name, LlamaForCausalLM)


def config_for_vllm(config: dict[str, Any], model: Architecture) -> dict[str, Any]:
    """With the fields that vLLM needs and transformers does not."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    kind = config.get("model_type")
    if not config.get("architectures") and kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config = config | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]]}  # else it builds no output layer
    return config | {"qkv_bias": model.qkv_bias} if kind == "qwen2" else config  # it runs as a Llama


@contextmanager
def attention_as_declared(model: Architecture) -> Iterator[None]:
    """Build the engine inside this. Its Qwen3 would silently drop each layer's window, and the output layer's bias."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm.model_executor.models.utils import extract_layer_index

    build_attention, build_linear = Attention.__init__, RowParallelLinear.__init__

    def with_window(*args: Any, **kwargs: Any) -> None:
        window = model.attention[extract_layer_index(kwargs["prefix"])].window
        build_attention(*args, **kwargs | {"per_layer_sliding_window": window})

    def with_bias(*args: Any, **kwargs: Any) -> None:
        needs_bias = model.attention_output_bias and kwargs.get("prefix", "").endswith(model.names.attention_output)
        build_linear(*args, **kwargs | ({"bias": True} if needs_bias else {}))

    with patch.object(Attention, "__init__", with_window), patch.object(RowParallelLinear, "__init__", with_bias):
        yield
