"""Where vLLM's models need help to equal transformers', or to take new weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch


def config_for_vllm(config: dict[str, Any], windows: Sequence[int | None]) -> dict[str, Any]:
    """Its Qwen models refuse a window on only some layers, unless `max_window_layers` claims that there is none."""
    if "max_window_layers" not in config and not config.get("use_sliding_window"):
        return config
    types = ["sliding_attention" if window else "full_attention" for window in windows]
    return config | {"max_window_layers": len(windows), "layer_types": types}


@contextmanager
def windows_per_layer(windows: Sequence[int | None]) -> Iterator[None]:
    """Build the engine inside this. The same models would then give no layer a window."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models.utils import extract_layer_index

    construct = Attention.__init__

    def with_window(attention: Any, *args: Any, **kwargs: Any) -> None:
        construct(
            attention, *args, **kwargs | {"per_layer_sliding_window": windows[extract_layer_index(kwargs["prefix"])]}
        )

    with patch.object(Attention, "__init__", with_window):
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
