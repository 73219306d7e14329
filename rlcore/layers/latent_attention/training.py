"""Megatron's split projections around latent attention over a forest.

Every TP rank has all of the projections down to the latents, and its own heads of those up from them. Megatron's own
`MLASelfAttention` can replicate a projection only with Transformer Engine, and its RoPE knows no forest's positions.
"""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from rlcore.kernels.cases import Scoring
from rlcore.layers.latent_attention.heads import keys_and_values, query_parts, turned
from rlcore.layers.latent_attention.kind import LatentAttention
from rlcore.layers.recompute import recomputable
from rlcore.layers.training import (
    ColumnLinear,
    PackStructure,
    ReplicatedLinear,
    RMSNorm,
    RowLinear,
    SublayerSpec,
    column_linear,
    row_linear,
)


def latent_attention_spec(kind: LatentAttention) -> SublayerSpec:
    """Transformer Engine's linear layers are never used here: two projections need the norm's output."""
    return SublayerSpec(RMSNorm, ModuleSpec(ForestLatentAttention, {"kind": kind}))


class ForestLatentAttention(MegatronModule):
    def __init__(self, config: TransformerConfig, *, kind: LatentAttention, **_: Any) -> None:
        super().__init__(config)
        self._kind, hidden, heads = kind, kind.hidden, kind.heads
        if kind.query_rank:
            self.linear_q_down_proj = ReplicatedLinear(config, hidden, kind.query_rank)
            self.q_latent_norm = RMSNorm(config, kind.query_rank, kind.latent_eps)
        self.linear_q_up_proj = column_linear(ColumnLinear, config, kind.query_rank or hidden, heads * kind.key_dim)
        self.linear_kv_down_proj = ReplicatedLinear(config, hidden, kind.kv_rank + kind.rope_dim)
        self.kv_latent_norm = RMSNorm(config, kind.kv_rank, kind.latent_eps)
        expanded = heads * (kind.content_dim + kind.value_dim)
        self.linear_kv_up_proj = column_linear(ColumnLinear, config, kind.kv_rank, expanded)
        self.linear_proj = row_linear(RowLinear, config, heads * kind.value_dim, hidden)

    def forward(self, hidden_states: Tensor, *, packed_seq_params: PackStructure, **_: Any) -> tuple[Tensor, Any]:
        pack, kind = packed_seq_params, self._kind
        if kind.query_rank:  # a product from a latent is cheap
            query = recomputable(partial(self._query, pack), self.q_latent_norm(self.linear_q_down_proj(hidden_states)))
        else:
            query = self._query(pack, hidden_states)

        latent, shared_key = self.linear_kv_down_proj(hidden_states).split([kind.kv_rank, kind.rope_dim], -1)
        # Each TP rank uses the shared key for other heads. Both branches sum their gradients.
        if self.config.sequence_parallel:
            shared_key = tensor_parallel.gather_from_sequence_parallel_region(shared_key.contiguous())
        else:
            shared_key = tensor_parallel.copy_to_tensor_model_parallel_region(shared_key)
        shared_key, latent = turned(kind, shared_key, pack.positions, pack), self.kv_latent_norm(latent.contiguous())
        key, value = recomputable(self._key_and_value, latent, shared_key)

        context = pack.context.attend(query, key, value, Scoring(kind.scale))
        unpadded = recomputable(lambda padded: padded[..., : kind.value_dim].flatten(1), context)
        output, bias = self.linear_proj(unpadded.unsqueeze(1))
        return output, bias

    def _query(self, pack: PackStructure, source: Tensor) -> Tensor:
        content, rest = query_parts(self._kind, self.linear_q_up_proj(source)[0])
        return torch.cat([content, turned(self._kind, rest, pack.positions, pack)], -1)

    def _key_and_value(self, latent: Tensor, shared_key: Tensor) -> tuple[Tensor, Tensor]:
        return keys_and_values(self._kind, self.linear_kv_up_proj(latent)[0], shared_key)
