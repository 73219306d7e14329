"""Workarounds for vLLM's models, so that they compute what transformers' do and leave those unchanged."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

_RUN_AS_LLAMA = ("LlamaForCausalLM", "Qwen2ForCausalLM")
DERIVED_WEIGHTS = (".W_UV", ".W_UK_T")  # latent attention copies them from its other weights, after each load


def use_native_model_classes() -> None:
    """vLLM would run Llama and Qwen2 on its transformers back end.

    It still ships its own Llama, as the base of other models, and Qwen2 is a Llama with biases on q, k and v.
    """
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    for name in _RUN_AS_LLAMA:
        ModelRegistry.register_model(name, LlamaForCausalLM)


def config_for_vllm(config: dict[str, Any], qkv_bias: bool) -> dict[str, Any]:
    """With the fields that vLLM needs and transformers does not."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    kind = config.get("model_type", "")
    if not config.get("architectures") and kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config = config | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]]}  # else it builds no output layer
    if kind == "deepseek_v3":  # transformers saves neither, and vLLM would then route as DeepSeek-V2 does
        return config | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    if kind in ("qwen2", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"):  # the first runs as a Llama
        return config | {"qkv_bias": qkv_bias}
    return config


@contextmanager
def overriding_attention(windows: Sequence[int | None], biased_module: str | None) -> Iterator[None]:
    """Gives each layer its window, and the linear layer named `biased_module` a bias. Build the engine inside this.

    vLLM's Qwen3 would silently drop both.
    """
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm.model_executor.models.utils import extract_layer_index

    build_attention, build_linear = Attention.__init__, RowParallelLinear.__init__

    def with_window(*args: Any, **kwargs: Any) -> None:
        window = windows[extract_layer_index(kwargs["prefix"])]
        build_attention(*args, **kwargs | {"per_layer_sliding_window": window})

    def with_bias(*args: Any, **kwargs: Any) -> None:
        needs_bias = biased_module and kwargs.get("prefix", "").endswith(biased_module)
        build_linear(*args, **kwargs | ({"bias": True} if needs_bias else {}))

    with patch.object(Attention, "__init__", with_window), patch.object(RowParallelLinear, "__init__", with_bias):
        yield


@contextmanager
def keeping_transformers_classes() -> Iterator[None]:
    """Build the engine inside this. vLLM's transformers back end then prepares a subclass for compiling.

    It would change the model's own class for the whole process, and a trainer beside it could no longer build one.
    """
    from vllm.model_executor.models.transformers.base import Base

    decorate, subclasses = Base._decorate_cls_for_torch_compile, {}

    def decorate_a_subclass(model: Any, cls: type, **options: Any) -> None:
        subclasses[id(model)] = type(cls.__name__, (cls,), {"__module__": cls.__module__})
        decorate(model, cls=subclasses[id(model)], **options)

    create = Base._create_model

    def create_the_subclass(model: Any) -> Any:
        subclass: Any = subclasses.get(id(model))
        if subclass is None:
            return create(model)
        arguments = {name: value for name, value in model._from_config_kwargs.items() if name != "trust_remote_code"}
        return subclass._from_config(**arguments)

    with (
        patch.object(Base, "_decorate_cls_for_torch_compile", decorate_a_subclass),
        patch.object(Base, "_create_model", create_the_subclass),
    ):
        yield
