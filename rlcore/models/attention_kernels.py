"""Attention within one block: each segment sees the shared prefix, and itself causally.

Both kernels take these tensors, where `group` counts the query heads of one KV head, and return one like `query`:

    query                       [kv_heads, segments, length, group, head_dim]
    key, value                  [kv_heads, segments, length, head_dim]
    prefix_key, prefix_value    [kv_heads, prefix_length, head_dim]; the length may be 0
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rlcore.compat.torch_attention import causal_bias

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

# Up to this many keys, the probabilities are kept for the backward pass. Beyond it they are computed again,
# so memory stays linear in the tokens.
KEPT_CONTEXT = 256
TILE_SCORES = 2**22


def dense_attention(query: Tensor, key: Tensor, value: Tensor, prefix_key: Tensor, prefix_value: Tensor) -> Tensor:
    """For CPUs, where matmul and softmax beat the fused kernel's bf16 backward pass."""
    kv_heads, segments, length, group, _ = query.shape
    context = prefix_key.shape[1] + length
    if context <= KEPT_CONTEXT:
        return _dense_tile(query, key, value, prefix_key, prefix_value)
    tile_length = max(16, TILE_SCORES // (kv_heads * segments * group * context))
    outputs, end = [], 0
    for tile in query.split(tile_length, dim=2):
        end += tile.shape[2]
        outputs.append(_recomputed(_dense_tile, tile, key[:, :, :end], value[:, :, :end], prefix_key, prefix_value))
    return torch.cat(outputs, dim=2)


def _dense_tile(query: Tensor, key: Tensor, value: Tensor, prefix_key: Tensor, prefix_value: Tensor) -> Tensor:
    """The queries are the last positions of `key`."""
    kv_heads, segments, length, group, head_dim = query.shape
    keys, prefix_length, scale = key.shape[2], prefix_key.shape[1], head_dim**-0.5
    future = query.new_full((length, keys), -torch.inf).triu_(keys - length + 1).repeat_interleave(group, dim=0)
    rows = query.reshape(kv_heads * segments, length * group, head_dim).contiguous()
    scores = torch.baddbmm(future, rows, key.flatten(0, 1).mT, alpha=scale)
    if not prefix_length:
        return (scores.softmax(-1) @ value.flatten(0, 1)).view(query.shape)
    # All segments' queries meet the prefix in one product per head, so it is never copied.
    shared = torch.baddbmm(rows.new_zeros(()), rows.view(kv_heads, -1, head_dim), prefix_key.mT, beta=0, alpha=scale)
    probabilities = torch.cat([shared, scores.view(kv_heads, -1, keys)], dim=-1).softmax(-1)
    on_prefix, on_own = probabilities.split([prefix_length, keys], dim=-1)
    output = on_own.reshape(scores.shape) @ value.flatten(0, 1)
    return torch.baddbmm(output.view(kv_heads, -1, head_dim), on_prefix, prefix_value).view(query.shape)


def fused_attention(query: Tensor, key: Tensor, value: Tensor, prefix_key: Tensor, prefix_value: Tensor) -> Tensor:
    """For CUDA: PyTorch's flash kernel in bf16, and its memory-efficient one in fp32."""
    if prefix_key.shape[1] == 0:
        return _fused(query, key, value, prefix_key, prefix_value)
    # The kernel wants a copy of the prefix for each segment. Recomputing drops those after the forward pass.
    return _recomputed(_fused, query, key, value, prefix_key, prefix_value)


def _fused(query: Tensor, key: Tensor, value: Tensor, prefix_key: Tensor, prefix_value: Tensor) -> Tensor:
    kv_heads, segments, length, group, head_dim = query.shape

    def with_prefix(prefix: Tensor, own: Tensor) -> Tensor:
        whole = torch.cat([prefix.expand(segments, -1, -1, -1), own.transpose(0, 1)], dim=2)
        return whole.repeat_interleave(group, dim=1)  # the fp32 kernel has no grouped-query mode

    heads = query.permute(1, 0, 3, 2, 4).reshape(segments, kv_heads * group, length, head_dim)
    key, value = with_prefix(prefix_key, key), with_prefix(prefix_value, value)
    output = scaled_dot_product_attention(heads, key, value, attn_mask=causal_bias(length, key.shape[2]))
    return output.unflatten(1, (kv_heads, group)).permute(1, 0, 3, 2, 4)


def _recomputed(kernel: Kernel, *tensors: Tensor) -> Tensor:
    return checkpoint(kernel, *tensors, use_reentrant=False, preserve_rng_state=False)
