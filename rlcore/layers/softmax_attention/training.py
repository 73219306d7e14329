"""Megatron's split projections around attention over a pack, in which replies share their prompt."""

import copy
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from rlcore.layers.rope import rotate
from rlcore.layers.softmax_attention.flash import attend_varlen, has_flash_kernel, plan_varlen
from rlcore.layers.softmax_attention.kernels import Scoring, attend, dense_attention, fused_attention, plan_attention
from rlcore.layers.softmax_attention.kind import SoftmaxAttention
from rlcore.layers.training import Modules, PackStructure, RMSNorm, SublayerSpec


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
    return SublayerSpec(modules.norm_before_column, ModuleSpec(SharedPromptAttention, arguments, submodules))


class SharedPromptAttention(SelfAttention):
    def __init__(self, config: TransformerConfig, *args: Any, kind: SoftmaxAttention, **kwargs: Any) -> None:
        config = copy.copy(config)  # the other sublayers have sizes and biases of their own
        config.num_attention_heads, config.num_query_groups = kind.heads, kind.kv_heads
        config.kv_channels, config.add_qkv_bias, config.add_bias_linear = kind.head_dim, kind.qkv_bias, kind.output_bias
        super().__init__(config, *args, **kwargs)
        self._rope, self._scoring = kind.rope, Scoring(kind.scale, kind.window)

    def forward(self, hidden_states: Tensor, *, packed_seq_params: PackStructure, **_: Any) -> tuple[Tensor, Any]:
        """`hidden_states` is [tokens, 1, hidden], or one TP rank's share of the tokens under sequence parallelism."""
        pack = packed_seq_params
        query, key, value = (part.squeeze(1) for part in self.get_query_key_value_tensors(hidden_states))
        (_tokens, kv_heads, head_dim), dtype, device = key.shape, key.dtype, key.device
        tables = pack.cached((self._rope, head_dim), lambda: self._rope.tables(pack.positions, head_dim, dtype))
        query, key = rotate(query, *tables), rotate(key, *tables)
        if pack.cached(("has flash", head_dim), lambda: has_flash_kernel(device, dtype, head_dim)):
            sequences = pack.cached("flash plan", lambda: plan_varlen(pack.segments, device))
            context = attend_varlen(query, key, value, sequences, self._scoring)
        else:
            blocks = pack.cached(("block plan", kv_heads), lambda: plan_attention(pack.segments, kv_heads, device))
            kernel = fused_attention if query.is_cuda else dense_attention
            context = attend(query, key, value, blocks, kernel, self._scoring)
        output, bias = self.linear_proj(context.flatten(1).unsqueeze(1))
        return output, bias
