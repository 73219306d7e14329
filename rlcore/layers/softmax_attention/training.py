"""Megatron's split projections around attention over a forest."""

import copy
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from rlcore.kernels.cases import Norming, Scoring
from rlcore.kernels.passes import passes_for
from rlcore.kernels.plain import HeadNorms
from rlcore.layers.recompute import mark_recomputable, recomputable
from rlcore.layers.softmax_attention.gates import gated, split_gates
from rlcore.layers.softmax_attention.kind import SoftmaxAttention
from rlcore.layers.softmax_attention.replicated_heads import ReplicatedHead
from rlcore.layers.training import Modules, PackStructure, RMSNorm, SublayerSpec, accumulated


def attention_spec(kind: SoftmaxAttention, modules: Modules) -> SublayerSpec:
    qk_norm = RMSNorm if kind.qk_norm else None
    submodules = SelfAttentionSubmodules(
        linear_qkv=modules.column,
        core_attention=IdentityOp,
        linear_proj=modules.normed_row if kind.output_norm else modules.row,
        q_layernorm=qk_norm,
        k_layernorm=qk_norm,
    )
    arguments = {"attn_mask_type": AttnMaskType.causal, "kind": kind}
    return SublayerSpec(modules.norm_before_column, ModuleSpec(ForestAttention, arguments, submodules))


class ForestAttention(SelfAttention):
    def __init__(self, config: TransformerConfig, *args: Any, kind: SoftmaxAttention, **kwargs: Any) -> None:
        config = copy.copy(config)  # the other sublayers have sizes and biases of their own
        config.num_attention_heads, config.num_query_groups = kind.heads, kind.kv_heads
        config.kv_channels, config.add_qkv_bias, config.add_bias_linear = kind.head_dim, kind.qkv_bias, kind.output_bias
        config.attention_output_gate = kind.gated
        super().__init__(config, *args, **kwargs)
        tp_group = self.pg_collection.tp
        self._kind, self._scoring = kind.on_a_rank(tp_group.size()), Scoring(kind.scale, kind.window)
        self._replicated = ReplicatedHead(kind, tp_group) if tp_group.size() > kind.kv_heads else None

    def forward(self, hidden_states: Tensor, *, packed_seq_params: PackStructure, **_: Any) -> tuple[Tensor, Any]:
        """`hidden_states` is [tokens, 1, hidden], or one TP rank's share of the tokens under sequence parallelism."""
        pack, kind = packed_seq_params, self._kind
        qkv, gates = split_gates(kind, self._projection(hidden_states))
        turns = pack.cached((kind.rope, kind.head_dim), lambda: kind.rope.turns(pack.positions, kind.head_dim))
        query, key, value = self._rotated(qkv, turns)
        if kind.qk_norm:  # only then does the backward pass keep the projection anyway
            mark_recomputable((query, key, value), self._rotated, qkv, turns)
        context = pack.context.attend(query, key, value, self._scoring)
        mixed = context.flatten(1) if gates is None else recomputable(gated, context, gates)
        output, bias = self.linear_proj(mixed.unsqueeze(1))
        return output, bias

    def _rotated(self, qkv: Tensor, turns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        norms = (
            (self.q_layernorm.weight, self.k_layernorm.weight, self.q_layernorm.norming) if self._kind.qk_norm else ()
        )
        query, key, value = _Rotation.apply(qkv, turns, *norms)
        return query, key, value

    def _projection(self, hidden_states: Tensor) -> Tensor:
        projection: Tensor = self.linear_qkv(hidden_states)[0]
        return self._replicated.completed(projection) if self._replicated else projection

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        entries = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        if self._replicated:
            names = entries.keys() & {f"{prefix}linear_qkv.weight", f"{prefix}linear_qkv.bias"}
            entries |= {name: self._replicated.sharded(entries[name]) for name in names}
        return entries


class _Rotation(torch.autograd.Function):
    """From a projection to queries, keys and values. The projection is kept only for the backward pass of norms."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, turns: Tensor, *norms: Tensor | Norming) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(qkv if norms else None, turns)
        ctx.norms = HeadNorms._make(norms) if norms else None
        return passes_for(qkv).rotate(qkv, turns, ctx.norms)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, *of_weights = passes_for(grads[0]).rotate_backward(*grads, *ctx.saved_tensors, ctx.norms)
        return (grad, None, *map(accumulated, ctx.norms[:2], of_weights), None) if ctx.norms else (grad, None)
