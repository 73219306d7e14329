"""Differences between Megatron-Core versions in how a model is built."""

import functools
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec


def mlp_spec(submodules: MLPSubmodules) -> Any:
    """Newer versions want a builder in place of a `ModuleSpec`."""
    if hasattr(MLP, "as_mlp_submodule"):
        return functools.partial(MLP.as_mlp_submodule, submodules=submodules)
    return ModuleSpec(module=MLP, submodules=submodules)


def moe_spec(kind: type, expert: MLPSubmodules, router: type) -> Any:
    if hasattr(MLP, "as_mlp_submodule"):
        experts = functools.partial(kind, submodules=expert)
        return functools.partial(MoELayer, submodules=MoESubmodules(experts=experts, router=router))
    experts_spec = ModuleSpec(module=kind, submodules=expert)
    return ModuleSpec(module=MoELayer, submodules=MoESubmodules(experts=experts_spec, router=router))


def mark_expert_weights(model: torch.nn.Module) -> None:
    """0.16 reduces an expert's gradients over its own replicas only if EP is above 1.

    At EP 1 with an expert TP other than TP, it would leave out the tokens that other TP ranks routed.
    """
    for module in model.modules():
        if isinstance(module, MoELayer):
            for parameter in module.experts.parameters():
                vars(parameter).update(allreduce=False)


def drop_routing_after_forward(model: torch.nn.Module) -> None:
    """0.16's dispatcher keeps the router's output until its next call.

    Under recompute, the graph behind it keeps each layer's input and that input's gradient on the GPU.
    """
    for module in model.modules():
        if isinstance(module, MoELayer):
            module.register_forward_hook(lambda layer, *_: setattr(layer.token_dispatcher, "probs", None))


def mark_split_weights(model: torch.nn.Module) -> None:
    """0.16 marks a weight as split over TP only while it initialises it, which we skip.

    Unmarked weights pass for replicas, so the gradient norm would count one TP rank's share only.
    """
    for module in model.modules():
        is_split = isinstance(module, ColumnParallelLinear | RowParallelLinear | VocabParallelEmbedding)
        if is_split and module.weight is not None:
            axis = 1 if isinstance(module, RowParallelLinear) else 0
            vars(module.weight).update(tensor_model_parallel=True, partition_dim=axis)
