"""Attention within one block: each segment sees the shared prefix, and itself causally.

Both kernels take these tensors, where `group` counts the query heads of one KV head, and return one like `query`:

    query                       [kv_heads, segments, length, group, head_dim]
    key, value                  [kv_heads, segments, length, head_dim]
    prefix_key, prefix_value    [kv_heads, prefix_length, head_dim]; the length may be 0
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rlcore.compat.torch_attention import efficient_causal_attention, has_efficient_kernel
from rlcore.core.tiles import KEPT_CONTEXT, TILE_SCORES


class Scoring(NamedTuple):
    scale: float
    window: int | None = None

    def context(self, keys: int) -> int:
        """How many of the keys before it a query can see."""
        return min(keys, self.window or keys)


Kernel = Callable[[Scoring, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

WINDOW_TILE = 512  # queries; a tile reads that many keys beyond a window's worth


def dense_attention(
    scoring: Scoring, query: Tensor, key: Tensor, value: Tensor, prefix_key: Tensor, prefix_value: Tensor
) -> Tensor:
    """For CPUs, where matmul and softmax beat the fused kernel's bf16 backward pass."""
    kv_heads, segments, length, group, _ = query.shape
    keys = prefix_key.shape[1] + length
    if keys <= KEPT_CONTEXT:
        return _dense_tile(scoring, query, key, value, prefix_key, prefix_value)
    tile_length = max(16, TILE_SCORES // (kv_heads * segments * group * scoring.context(keys)))
    if scoring.context(keys) < keys:
        tile_length = min(tile_length, WINDOW_TILE)
    return _in_tiles(_dense_tile, tile_length, scoring, query, key, value, prefix_key, prefix_value)


def fused_attention(
    scoring: Scoring, query: Tensor, key: Tensor, value: Tensor, prefix_key: Tensor, prefix_value: Tensor
) -> Tensor:
    """For CUDA where the flash kernel for whole packs does not apply, as in fp32: PyTorch's memory-efficient one."""
    keys = prefix_key.shape[1] + key.shape[2]
    if scoring.context(keys) == key.shape[2] == keys:
        return _fused_tile(scoring, query, key, value, prefix_key, prefix_value)
    # The kernel wants a copy of the prefix for each segment. Recomputing drops those after the forward pass.
    tile_length = WINDOW_TILE if scoring.context(keys) < keys else keys
    return _in_tiles(_fused_tile, tile_length, scoring, query, key, value, prefix_key, prefix_value)


def _in_tiles(
    kernel: Kernel,
    tile_length: int,
    scoring: Scoring,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    prefix_key: Tensor,
    prefix_value: Tensor,
) -> Tensor:
    """Each run of queries meets only the keys that it can see, and is computed again in the backward pass."""
    outputs, start, prefix_length = [], 0, prefix_key.shape[1]
    for tile in query.split(tile_length, dim=2):
        reached = prefix_length + start + 1  # the keys up to the tile's first query
        first = reached - scoring.context(reached)
        own, shared = slice(max(0, first - prefix_length), start + tile.shape[2]), slice(first, None)
        seen = key[:, :, own], value[:, :, own], prefix_key[:, shared], prefix_value[:, shared]
        outputs.append(checkpoint(kernel, scoring, tile, *seen, use_reentrant=False, preserve_rng_state=False))
        start += tile.shape[2]
    return torch.cat(outputs, dim=2)


def _bias(like: Tensor, queries: int, keys: int, window: int | None) -> Tensor:
    """[queries, keys], for queries that are the last positions of the keys."""
    bias = like.new_full((queries, keys), -torch.inf).triu_(keys - queries + 1)
    return bias + torch.full_like(bias, -torch.inf).tril_(keys - queries - window) if window else bias


def _dense_tile(
    scoring: Scoring, query: Tensor, key: Tensor, value: Tensor, prefix_key: Tensor, prefix_value: Tensor
) -> Tensor:
    """The queries are the last positions of `key`."""
    kv_heads, segments, length, group, head_dim = query.shape
    keys, prefix_length, (scale, window) = key.shape[2], prefix_key.shape[1], scoring
    rows = query.reshape(kv_heads * segments, length * group, head_dim).contiguous()
    bias = _bias(query, length, keys, window).repeat_interleave(group, dim=0)
    scores = torch.baddbmm(bias, rows, key.flatten(0, 1).mT, alpha=scale)
    if not prefix_length:
        return (scores.softmax(-1) @ value.flatten(0, 1)).view(query.shape)
    # All segments' queries meet the prefix in one product per head, so it is never copied.
    shared = torch.baddbmm(rows.new_zeros(()), rows.view(kv_heads, -1, head_dim), prefix_key.mT, beta=0, alpha=scale)
    if window and window < prefix_length + keys:
        bias = _bias(query, length, prefix_length + keys, window)[:, None, :prefix_length]
        shared = (shared.view(kv_heads, segments, length, group, -1) + bias).view(shared.shape)
    probabilities = torch.cat([shared, scores.view(kv_heads, -1, keys)], dim=-1).softmax(-1)
    on_prefix, on_own = probabilities.split([prefix_length, keys], dim=-1)
    output = on_own.reshape(scores.shape) @ value.flatten(0, 1)
    return torch.baddbmm(output.view(kv_heads, -1, head_dim), on_prefix, prefix_value).view(query.shape)


def _fused_tile(
    scoring: Scoring, query: Tensor, key: Tensor, value: Tensor, prefix_key: Tensor, prefix_value: Tensor
) -> Tensor:
    kv_heads, segments, length, group, head_dim = query.shape

    def with_prefix(prefix: Tensor, own: Tensor) -> Tensor:
        whole = torch.cat([prefix.expand(segments, -1, -1, -1), own.transpose(0, 1)], dim=2)
        return whole.repeat_interleave(group, dim=1)  # the fp32 kernel has no grouped-query mode

    heads = query.permute(1, 0, 3, 2, 4).reshape(segments, kv_heads * group, length, head_dim)
    key, value = with_prefix(prefix_key, key), with_prefix(prefix_value, value)
    keys = key.shape[2]
    if scoring.context(keys) == keys and has_efficient_kernel(heads):
        output = efficient_causal_attention(heads, key, value, scoring.scale)
    else:
        bias = _bias(query, length, keys, scoring.window)
        output = scaled_dot_product_attention(heads, key, value, attn_mask=bias, scale=scoring.scale)
    return output.unflatten(1, (kv_heads, group)).permute(1, 0, 3, 2, 4)
