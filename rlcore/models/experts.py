"""A rank's experts. In bf16 on a recent GPU, one grouped product serves them all."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group
from torch import Tensor
from torch.nn.functional import grouped_mm

from rlcore.core.devices import on_device

_ALIGNMENT = 16  # bytes, of every row of a grouped product


def has_grouped_kernel(hidden: Tensor) -> bool:
    """Older GPUs would get PyTorch's loop over the experts."""
    return hidden.is_cuda and hidden.dtype == torch.bfloat16 and torch.cuda.get_device_capability(hidden.device)[0] >= 9


class GroupedExperts(MegatronModule):
    """Each expert is an MLP with weights of its own, so adapters and the slice map treat it like a dense one."""

    def __init__(
        self, count: int, config: TransformerConfig, submodules: MLPSubmodules, pg_collection: Any, **_: Any
    ) -> None:
        config = copy.copy(config)
        config.ffn_hidden_size = config.moe_ffn_hidden_size
        # After one fused backward pass, as for a micro-batch without tokens, DDP would drop the grouped gradients.
        config.gradient_accumulation_fusion = False
        super().__init__(config)
        self._groups = pg_collection
        sizes = {"ffn_hidden_size": config.ffn_hidden_size, "tp_group": pg_collection.expt_tp}
        self.local_experts: Any = torch.nn.ModuleList(
            MLP(config, submodules, is_expert=True, **sizes) for _ in range(count)
        )

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        """In Megatron's checkpoints, all experts of a layer form one tensor, with an axis for the expert's number."""
        metadata, count = ensure_metadata_has_dp_cp_group(metadata), len(self.local_experts)
        entries: dict[str, Any] = {}
        for local, expert in enumerate(self.local_experts):
            own_prefix, number = f"{prefix}local_experts.{local}.", self._groups.ep.rank() * count + local
            expert_axis = len(sharded_offsets), number, self._groups.ep.size() * count
            own = expert.sharded_state_dict(own_prefix, (*sharded_offsets, expert_axis), metadata)
            replace_prefix_for_sharding(own, own_prefix, f"{prefix}experts.")
            entries |= own
        for entry in entries.values():  # an expert has fewer replicas than the rest of the model
            entry.replica_id = (*entry.replica_id[:2], self._groups.expt_dp.rank())
        return entries

    def forward(self, hidden: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`hidden` [tokens, hidden] and the router's `weights` [tokens] go by expert; `counts` is on the CPU."""
        sizes: list[int] = counts.tolist()
        layers = [(expert.linear_fc1, expert.linear_fc2) for expert in self.local_experts]
        is_aligned = not any(size * hidden.itemsize % _ALIGNMENT for size in layers[0][1].weight.shape)
        has_adapters = any(linear.adapters for linear in layers[0])
        if has_adapters or not (has_grouped_kernel(hidden) and is_aligned and len(hidden)):
            parts = zip(self.local_experts, hidden.split(sizes), weights.split(sizes), strict=True)
            return torch.cat([expert(tokens, scale)[0] for expert, tokens, scale in parts]), None
        gate_and_up = grouped_linear(hidden, sizes, [first.weight for first, _ in layers])
        inner = (self.local_experts[0].activation_func(gate_and_up) * weights.unsqueeze(-1)).to(hidden.dtype)
        return grouped_linear(inner, sizes, [second.weight for _, second in layers]), None


def grouped_linear(hidden: Tensor, sizes: Sequence[int], weights: Sequence[Tensor]) -> Tensor:
    """The first `sizes[0]` rows of `hidden` go through the first weight, the next `sizes[1]` through the second."""
    return _GroupedLinear.apply(hidden, on_device(np.cumsum(sizes, dtype=np.int32), hidden.device), sizes, *weights)


class _GroupedLinear(torch.autograd.Function):
    """It stacks the weights again for the backward pass: kept, the copies would double the model."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, ends: Tensor, sizes: Sequence[int], *weights: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, ends, *weights)
        ctx.sizes = sizes
        return grouped_mm(hidden.contiguous(), torch.stack(weights).mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, ends, *weights), grad = ctx.saved_tensors, grad.contiguous()
        grad_hidden = grouped_mm(grad, torch.stack(weights), offs=ends)
        if not ctx.needs_input_grad[3]:
            return grad_hidden, None, None, *[None] * len(weights)
        grads = zip(grouped_mm(grad.T, hidden.contiguous(), offs=ends), ctx.sizes, strict=True)
        return grad_hidden, None, None, *(own if size else torch.zeros_like(own) for own, size in grads)
