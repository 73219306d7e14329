"""The project's parallel attention: Megatron's split projections around attention with shared prompts."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from rlcore.families.rope import rotate
from rlcore.models.attention_kernels import Kernel, dense_attention, fused_attention
from rlcore.models.attention_plan import AttentionPlan


@dataclass(kw_only=True)
class PackStructure(PackedSeqParams):
    """Reaches the layers as `packed_seq_params`, the one argument that recompute lets through untouched."""

    plan: AttentionPlan
    cos: Tensor  # [tokens, 1, head_dim]
    sin: Tensor


class SharedPromptAttention(SelfAttention):
    def __init__(self, config: TransformerConfig, *args: Any, **kwargs: Any) -> None:
        # Megatron has one switch for the biases of this output layer and of the MLP; Llama has one for each.
        config = copy.copy(config)
        config.add_bias_linear = config.add_qkv_bias
        super().__init__(config, *args, **kwargs)

    def forward(self, hidden_states: Tensor, *, packed_seq_params: PackStructure, **_: Any) -> tuple[Tensor, Any]:
        """`hidden_states` is [tokens, 1, hidden], or one TP rank's share of the tokens under sequence parallelism."""
        pack = packed_seq_params
        query, key, value = (part.squeeze(1) for part in self.get_query_key_value_tensors(hidden_states))
        query, key = rotate(query, pack.cos, pack.sin), rotate(key, pack.cos, pack.sin)
        context = attend(query, key, value, pack.plan, fused_attention if query.is_cuda else dense_attention)
        output, bias = self.linear_proj(context.flatten(1).unsqueeze(1))
        return output, bias


def attend(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, kernel: Kernel) -> Tensor:
    """`query` and the result are [tokens, heads, head_dim]; `key` and `value` are [tokens, kv_heads, head_dim]."""
    tokens, kv_heads, head_dim = key.shape
    query_sizes = [kv_heads * block.segments * block.length for block in plan.blocks]
    prefix_sizes = [kv_heads * block.prefix_length for block in plan.blocks]
    key_sizes = [size for pair in zip(query_sizes, prefix_sizes, strict=True) for size in pair]
    # One gather and one split each: slicing per block would make a pack-sized gradient per block.
    queries = query.reshape(tokens * kv_heads, -1).index_select(0, plan.query_rows).split(query_sizes)
    keys, values = (part.flatten(0, 1).index_select(0, plan.key_rows).split(key_sizes) for part in (key, value))
    outputs = []
    for index, block in enumerate(plan.blocks):
        own, prefix = (kv_heads, block.segments, block.length), (kv_heads, block.prefix_length)
        output = kernel(
            queries[index].view(*own, -1, head_dim),
            keys[2 * index].view(*own, head_dim),
            values[2 * index].view(*own, head_dim),
            keys[2 * index + 1].view(*prefix, head_dim),
            values[2 * index + 1].view(*prefix, head_dim),
        )
        outputs.append(output.reshape(queries[index].shape))
    return torch.cat(outputs).index_select(0, plan.output_rows).view(query.shape)
