"""Megatron's MoE layer, with a router that knows about shared prompts, and experts that can have LoRA adapters."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group
from torch import Tensor
from torch.nn.functional import grouped_mm

from rlcore.compat.megatron import moe_spec
from rlcore.core.devices import on_device
from rlcore.layers.gated_mlp.training import mlp_submodules
from rlcore.layers.mixture_of_experts.kind import MixtureOfExperts
from rlcore.layers.mixture_of_experts.routing import route
from rlcore.layers.training import ColumnLinear, PackStructure, RMSNorm, RowLinear, SublayerSpec

_ALIGNMENT = 16  # bytes, of every row of a grouped product


def experts_spec(kind: MixtureOfExperts) -> SublayerSpec:
    """Transformer Engine's linear layers are never used here: the router needs the norm's output too."""
    expert = mlp_submodules(ColumnLinear, RowLinear, kind.activation)
    layer_spec = moe_spec(GroupedExperts, expert, partial(Router, kind))
    return SublayerSpec(RMSNorm, layer_spec, after_build=lambda layer: layer.mlp.router.watch(layer))


class Router(TopKRouter):
    """Top-k routing in fp32 that drops no token.

    It counts a prompt's tokens once for each sample, so that sharing prompts changes neither the load nor the loss.
    """

    _pack: PackStructure

    def __init__(self, kind: MixtureOfExperts, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._kind = kind
        # As a parameter without a gradient, it is loaded, saved and synced like the weights. Megatron never updates it.
        self.expert_bias = torch.nn.Parameter(torch.empty(kind.experts), requires_grad=False) if kind.sigmoid else None

    def watch(self, layer: torch.nn.Module) -> None:
        """Megatron gives the pack's description to the layer, and not on to its MLP."""
        layer.register_forward_pre_hook(self._remember_pack, with_kwargs=True)

    def _remember_pack(self, _layer: Any, _args: Any, inputs: dict[str, Any]) -> None:
        self._pack = inputs["packed_seq_params"]

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """From [this rank's tokens, 1, hidden] to [tokens, experts] twice: the weights, and the chosen experts."""
        experts, top, scores = route(self._kind, hidden.squeeze(1), self.weight, self.expert_bias)
        weights = torch.zeros_like(scores).scatter(1, experts, top)
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, experts, True)

        pack, layer = self._pack, self.layer_number - 1
        sample_counts = pack.sample_counts.chunk(self.tp_group.size())[self.tp_group.rank()]
        pack.routing.assignments[layer] = assignments = (chosen * sample_counts[:, None]).sum(0)
        if self.config.moe_aux_loss_coeff and pack.loss_share:
            probabilities = scores / scores.sum(-1, keepdim=True) if self._kind.sigmoid else scores
            loss = pack.loss_share * self._imbalance(assignments.clone(), sample_counts.float() @ probabilities)
            pack.routing.losses[layer] = loss.detach()
            weights = MoEAuxLossAutoScaler.apply(weights, self.config.moe_aux_loss_coeff * loss)
        return weights, chosen

    def _imbalance(self, assignments: Tensor, summed_probabilities: Tensor) -> Tensor:
        """This TP rank's part of the Switch Transformer's loss, which is 1 when the load is even."""
        dist.all_reduce(assignments, group=self.tp_group)
        total = assignments.sum()
        return len(assignments) * (assignments / total) @ (summed_probabilities / (total / self.topk))


def has_grouped_kernel(hidden: Tensor) -> bool:
    """Older GPUs would get PyTorch's loop over the experts."""
    return hidden.is_cuda and hidden.dtype == torch.bfloat16 and torch.cuda.get_device_capability(hidden.device)[0] >= 9


class GroupedExperts(MegatronModule):
    """A rank's experts. In bf16 on a recent GPU, one grouped product serves them all.

    Each expert is an MLP with weights of its own, so adapters and the slice map treat it like a dense one.
    """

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
