"""The router of Megatron's MoE layer: in fp32, dropping no token, and aware of shared prompts."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from rlcore.models.pack_structure import PackStructure


class Router(TopKRouter):
    """It counts a prompt's tokens once for each sample, so that sharing changes neither the load nor the loss."""

    _pack: PackStructure

    def watch(self, layer: torch.nn.Module) -> None:
        """Megatron gives the pack's description to the layer, and not on to its MLP."""
        layer.register_forward_pre_hook(self._remember_pack, with_kwargs=True)

    def _remember_pack(self, _layer: Any, _args: Any, inputs: dict[str, Any]) -> None:
        self._pack = inputs["packed_seq_params"]

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """From [this rank's tokens, 1, hidden] to [tokens, experts] twice: the weights, and the chosen experts."""
        probabilities = (hidden.squeeze(1).float() @ self.weight.float().T).softmax(-1)
        top, experts = probabilities.topk(self.topk)
        if not self.config.moe_router_pre_softmax:
            top = top / top.sum(-1, keepdim=True)
        weights = torch.zeros_like(probabilities).scatter(1, experts, top)
        chosen = torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, experts, True)

        pack, layer = self._pack, self.layer_number - 1
        readers = pack.readers.chunk(self.tp_group.size())[self.tp_group.rank()]
        pack.routing.assignments[layer] = assignments = (chosen * readers[:, None]).sum(0)
        if self.config.moe_aux_loss_coeff and pack.loss_share:
            loss = pack.loss_share * self._imbalance(assignments.clone(), readers.float() @ probabilities)
            pack.routing.losses[layer] = loss.detach()
            weights = MoEAuxLossAutoScaler.apply(weights, self.config.moe_aux_loss_coeff * loss)
        return weights, chosen

    def _imbalance(self, assignments: Tensor, summed_probabilities: Tensor) -> Tensor:
        """This TP rank's part of the Switch Transformer's loss, which is 1 when the load is even."""
        dist.all_reduce(assignments, group=self.tp_group)
        total = assignments.sum()
        return len(assignments) * (assignments / total) @ (summed_probabilities / (total / self.topk))
