"""What vLLM needs to run on CPUs without triton-cpu, and to take new weights there."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch


@functools.cache
def run_on_any_cpu() -> None:
    """Call this before the engine is built."""
    from vllm import triton_utils
    from vllm.model_executor.layers import utils as layer_utils
    from vllm.model_executor.layers import vocab_parallel_embedding

    for module in (layer_utils, vocab_parallel_embedding):
        module.dispatch_cpu_unquantized_gemm = _keep_plain_weights
    if not triton_utils.HAS_TRITON:
        _use_the_runner_without_triton()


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


def _use_the_runner_without_triton() -> None:
    """On x86-64 vLLM demands triton-cpu, which is not on PyPI. For other CPUs it has a model runner without Triton.

    That runner works on x86-64 too, with the two kernel files that `tools/install_vllm.py` adds to the build.
    """
    from vllm import triton_utils
    from vllm.platforms.cpu import CpuPlatform

    check_config = CpuPlatform.check_and_update_config

    def check_config_as_if_with_triton(config: Any) -> None:
        with patch.object(triton_utils, "HAS_TRITON", True):
            check_config(config)

    CpuPlatform.check_and_update_config = staticmethod(check_config_as_if_with_triton)
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)


def _keep_plain_weights(layer: Any, remove_weight: bool) -> None:
    """Builds with oneDNN pack each weight once and drop the parameter, which leaves a sync nowhere to go."""
    layer.cpu_linear = torch.nn.functional.linear
