"""Where vLLM's models need help to equal transformers', or to take new weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from rlcore.families.architecture import Architecture


def config_for_vllm(config: dict[str, Any], model: Architecture) -> dict[str, Any]:
    """Its Qwen models refuse a window on only some layers, unless `max_window_layers` claims that there is none."""
    if not config.get("use_sliding_window"):
        return config
    types = ["sliding_attention" if layer.window else "full_attention" for layer in model.attention]
    return config | {"max_window_layers": model.layers, "layer_types": types}


@contextmanager
def attention_as_declared(model: Architecture) -> Iterator[None]:
    """Build the engine inside this. Its Qwen models would silently drop those windows, and the output layer's bias."""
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


@contextmanager
def experts_unpacked(model: Any, device: torch.device) -> Iterator[None]:
    """Load weights inside this. On CPUs vLLM pads and packs the experts once, and takes later weights for packed."""
    layers = [module for module in model.modules() if hasattr(module, "w13_weight") and device.type == "cpu"]
    for layer in layers:
        (experts, hidden, _), channels = layer.w2_weight.shape, layer.moe_config.intermediate_size_per_partition
        layer.w13_weight.data = layer.w13_weight.new_empty(experts, 2 * channels, hidden)
        layer.w2_weight.data = layer.w2_weight.new_empty(experts, hidden, channels)
    yield
    for layer in layers:
        layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
