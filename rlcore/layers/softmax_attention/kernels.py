"""Attention over a pack, in dense blocks of replies that have one prompt and similar lengths.

A plan of the blocks is made once per pack, and serves every layer. A kernel then runs one block, in which each segment
sees the shared prefix, and itself causally. It takes these tensors, and returns one like `query`:

    query                       [kv_heads, segments, length, group, head_dim]; `group` query heads share a KV head
    key, value                  [kv_heads, segments, length, head_dim]
    prefix_key, prefix_value    [kv_heads, prefix_length, head_dim]; the length may be 0
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rlcore.compat.torch_attention import efficient_causal_attention, has_efficient_kernel
from rlcore.core.devices import on_device
from rlcore.core.tiles import KEPT_CONTEXT, TILE_SCORES
from rlcore.layers.kind import Segment

WINDOW_TILE = 512  # queries; a tile reads that many keys beyond a window's worth
_MAX_PADDING = 0.25  # of a block's length


class Block(NamedTuple):
    """Segments of similar length with one prefix, padded at the end, where causality hides the padding."""

    segments: int
    length: int
    prefix_length: int


@dataclass(frozen=True)
class AttentionPlan:
    """The indices select rows of a [tokens * kv_heads, ...] tensor, so that one gather serves all blocks."""

    blocks: list[Block]
    query_rows: Tensor  # block after block, each ordered [kv_heads, segments, length]
    key_rows: Tensor  # likewise, each block followed by its prefix [kv_heads, prefix_length]
    output_rows: Tensor  # the place in `query_rows` of each token and head


def plan_attention(segments: Sequence[Segment], kv_heads: int, device: torch.device) -> AttentionPlan:
    """The segments cover the pack once. `kv_heads` counts those of one TP rank."""

    def rows(tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        return (tokens.reshape(1, -1) * kv_heads + np.arange(kv_heads)[:, None]).ravel()

    blocks, queries, keys, real = [], [], [], []
    for prefix, members in _similar_segments(segments):
        starts, stops = np.array([(tokens.start, tokens.stop) for tokens in members]).T[:, :, None]
        padded = starts + np.arange(len(members[0]))
        blocks.append(Block(len(members), len(members[0]), len(prefix)))
        queries.append(rows(np.minimum(padded, stops - 1)))
        keys += [queries[-1], rows(np.arange(prefix.start, prefix.stop))]
        real.append(np.tile((padded < stops).ravel(), kv_heads))
    query_rows, places = np.concatenate(queries), np.flatnonzero(np.concatenate(real))
    output_rows = places[np.argsort(query_rows[places])]
    indices = (on_device(index, device) for index in (query_rows, np.concatenate(keys), output_rows))
    return AttentionPlan(blocks, *indices)


def _similar_segments(segments: Sequence[Segment]) -> Iterator[tuple[range, list[range]]]:
    """Each block's prefix and its members, the longest first."""
    blocks: dict[range, list[list[range]]] = defaultdict(list)
    for tokens, prefix in sorted(segments, key=lambda segment: -len(segment.tokens)):
        if not tokens:
            break
        same_prefix = blocks[prefix]
        # A few padded tokens cost less than another block.
        if same_prefix and len(tokens) + 8 >= (1 - _MAX_PADDING) * len(same_prefix[-1][0]):
            same_prefix[-1].append(tokens)
        else:
            same_prefix.append([tokens])
    return ((prefix, members) for prefix, same_prefix in blocks.items() for members in same_prefix)


class Scoring(NamedTuple):
    scale: float
    window: int | None = None

    def context(self, keys: int) -> int:
        """How many of the keys before it a query can see."""
        return min(keys, self.window or keys)


Kernel = Callable[[Scoring, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def attend(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, kernel: Kernel, scoring: Scoring) -> Tensor:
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
            scoring,
            queries[index].view(*own, -1, head_dim),
            keys[2 * index].view(*own, head_dim),
            values[2 * index].view(*own, head_dim),
            keys[2 * index + 1].view(*prefix, head_dim),
            values[2 * index + 1].view(*prefix, head_dim),
        )
        outputs.append(output.reshape(queries[index].shape))
    return torch.cat(outputs).index_select(0, plan.output_rows).view(query.shape)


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
