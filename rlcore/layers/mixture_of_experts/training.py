"""Megatron's MoE layer, with a router that knows about shared prompts."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from rlcore.compat.megatron import moe_spec
from rlcore.layers.gated_mlp.training import mlp_submodules
from rlcore.layers.mixture_of_experts.experts import GroupedExperts
from rlcore.layers.mixture_of_experts.kind import MixtureOfExperts
from rlcore.layers.mixture_of_experts.routing import route
from rlcore.layers.recompute import recomputable
from rlcore.layers.training import ColumnLinear, PackStructure, RMSNorm, RowLinear, SublayerSpec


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
        hidden = recomputable(Tensor.float, hidden)
        pack, layer = self._pack, self.layer_number - 1
        experts, top, scores = route(
            self._kind, hidden.squeeze(1), self.weight, self.expert_bias, pack.routes.get(layer)
        )
        weights = torch.zeros_like(scores).scatter(1, experts, top)
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, experts, True)

        sample_counts = pack.sample_counts.chunk(self.tp_group.size())[self.tp_group.rank()]
        pack.routing.assignments[layer] = assignments = (chosen * sample_counts[:, None]).sum(0)
        if self.config.moe_aux_loss_coeff and pack.loss_share:
            probabilities = scores / scores.sum(-1, keepdim=True) if self._kind.sigmoid else scores
            loss = pack.loss_share * self._imbalance(assignments.clone(), sample_counts.float() @ probabilities)
            pack.routing.losses[layer] = loss.detach()
            weights = MoEAuxLossAutoScaler.apply(weights, self.config.moe_aux_loss_coeff * loss)
        return weights, chosen

    def _imbalance(self, assignments: Tensor, summed_probabilities: Tensor) -> Tensor:
        """This TP and CP rank's part of the Switch Transformer's loss, which is 1 when the load is even."""
        dist.all_reduce(assignments, group=self.tp_cp_group)
        total = assignments.sum()
        return len(assignments) * (assignments / total) @ (summed_probabilities / (total / self.topk))
