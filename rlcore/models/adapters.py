"""Giving a model its LoRA adapters, and running it with others in their place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rlcore.families.lora import Lora, Target
from rlcore.layers.tensors import LAYERS
from rlcore.layers.training import Adapter

Factors = dict[Tensor, Tensor]  # what stands in for each adapter's A and B; empty for no adapters at all


def add_adapters(gpt: Any, lora: Lora) -> None:
    """All else is frozen, so Megatron keeps gradients and optimizer state for the adapters alone."""
    gpt.requires_grad_(False)
    for layer in gpt.decoder.layers:
        for target in lora.targets:
            if layer.layer_number - 1 in target.fused.layers:
                _adapt(layer, target, lora)
    if gpt.pre_process:  # recompute skips the backward pass of a layer whose input needs no gradient
        gpt.embedding.register_forward_hook(lambda *call: call[2].detach().requires_grad_(torch.is_grad_enabled()))


def _adapt(layer: Any, target: Target, lora: Lora) -> None:
    rule = target.fused
    linear = layer.get_submodule(rule.key.removeprefix(LAYERS).removesuffix(".weight"))
    # TP gives a rank whole turns of interleaved parts, or with fewer turns than ranks a share of each part.
    tp = layer.config.expert_tensor_parallel_size if rule.experts else layer.config.tensor_model_parallel_size
    divisor = max(rule.interleave, tp)
    linear.adapt(target.part, lora.rank, lora.scale, [shape[0] // divisor for shape in rule.sources.values()])


def frozen_factors(model: torch.nn.Module) -> Factors:
    return {factor: factor.detach().clone() for adapter in _adapters(model) for factor in adapter.factors}


@contextmanager
def factors_replaced(model: torch.nn.Module, factors: Factors) -> Iterator[None]:
    adapters = _adapters(model)
    try:
        for adapter in adapters:
            adapter.replacement = (factors[adapter.a], factors[adapter.b]) if factors else ()
        yield
    finally:
        for adapter in adapters:
            adapter.replacement = None


def _adapters(model: torch.nn.Module) -> list[Adapter]:
    return [module for module in model.modules() if isinstance(module, Adapter)]
