"""Softmax attention in the built-in engine: over new prompts, and for one more token of every running sequence.

Queries are [tokens, heads, head_dim], and keys and values [tokens, kv_heads, head_dim].
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlcore.layers.decoding import Decode, Prefill, Weights
from rlcore.layers.rope import rotate
from rlcore.layers.softmax_attention.kind import ATTENTION_OUT, KEY_NORM, QKV, QUERY_NORM, SoftmaxAttention

_WINDOW_TILE = 1024  # queries under one mask, so that no mask grows with the square of a prompt


class AttentionDecoder:
    def __init__(self, kind: SoftmaxAttention, weights: Weights) -> None:
        self._kind, self._layer = kind, weights.layer
        self._qkv, self._output = weights.linear(QKV), weights.linear(ATTENTION_OUT)
        self._qk_norms = [weights.norm(QUERY_NORM), weights.norm(KEY_NORM)] if kind.qk_norm else []

    def __call__(self, hidden: Tensor, step: Prefill | Decode) -> Tensor:
        kind, counts = self._kind, [self._kind.heads, self._kind.kv_heads]
        unrotated, value = self._qkv(hidden).unflatten(1, (-1, kind.head_dim)).tensor_split([-kind.kv_heads], dim=1)
        if self._qk_norms:
            parts = zip(self._qk_norms, unrotated.split(counts, dim=1), strict=True)
            unrotated = torch.cat([norm(part) for norm, part in parts], dim=1)
        tables = step.cached(
            (kind.rope, kind.head_dim), lambda: kind.rope.tables(step.positions, kind.head_dim, hidden.dtype)
        )
        query, key = rotate(unrotated, *tables).split(counts, dim=1)
        if isinstance(step, Prefill):
            return self._output(self._prefill(query, key, value, step).flatten(1))
        return self._output(self._decode(query, key, value, step).flatten(1))

    def _prefill(self, query: Tensor, key: Tensor, value: Tensor, step: Prefill) -> Tensor:
        cache = step.prompts[self._layer].tokens
        outputs: list[Tensor] = []
        queries = query.transpose(0, 1).split(step.lengths, dim=1)
        pairs = torch.stack([key, value]).transpose(1, 2).split(step.lengths, dim=2)
        for row, heads, pair in zip(step.rows, queries, pairs, strict=True):
            cache[:, row, :, : pair.shape[2]] = pair
            pair = pair.repeat_interleave(len(heads) // pair.shape[1], dim=1)  # CUDA's fp32 kernel wants equal heads
            outputs += self._attend_within_prompt(heads[None], pair)
        return torch.cat(outputs, dim=2)[0].transpose(0, 1)

    def _attend_within_prompt(self, heads: Tensor, pair: Tensor) -> Iterator[Tensor]:
        """`pair` stacks the keys and the values. Yields the output for one run of queries after the other."""
        length, scale, window = heads.shape[2], self._kind.scale, self._kind.window
        if window is None or length <= window:
            yield scaled_dot_product_attention(heads, pair[:1], pair[1:], is_causal=True, scale=scale)
            return
        positions = torch.arange(length, device=heads.device)
        for start in range(0, length, _WINDOW_TILE):
            queries, keys = slice(start, start + _WINDOW_TILE), slice(max(0, start - window), start + _WINDOW_TILE)
            distance = positions[queries, None] - positions[keys]
            visible = (distance >= 0) & (distance < window)
            key, value = pair[:, None, :, keys]
            yield scaled_dot_product_attention(heads[:, :, queries], key, value, visible, scale=scale)

    def _decode(self, query: Tensor, key: Tensor, value: Tensor, step: Decode) -> Tensor:
        kind, (sequences, _, head_dim) = self._kind, query.shape
        prompts = step.prompts[self._layer].tokens[:, : len(step.prompt_lengths)]
        replies = step.replies[self._layer].tokens[:, :sequences]
        plan = step.cached(("decode plan", kind.kv_heads), lambda: _DecodePlan(step, prompts, replies))
        replies[:, plan.sequences, :, plan.reply_lengths] = torch.stack([key, value], dim=1)
        (prompt_keys, prompt_values), (reply_keys, reply_values) = prompts.flatten(1, 2), replies.flatten(1, 2)
        rows = query.reshape(sequences * kind.kv_heads, -1, head_dim)
        scores = torch.cat([plan.times_prompt(rows, prompt_keys.mT), rows @ reply_keys.mT], dim=-1)
        probabilities = torch.add(plan.mask(kind.window), scores, alpha=kind.scale).softmax(-1)
        on_prompt, on_reply = probabilities.split([prompt_keys.shape[1], reply_keys.shape[1]], dim=-1)
        return (plan.times_prompt(on_prompt, prompt_values) + on_reply @ reply_values).view(query.shape)


class _DecodePlan:
    """The indices and masks of one decode step, which all layers share."""

    def __init__(self, step: Decode, prompts: Tensor, replies: Tensor) -> None:
        device, self._dtype, self._kv_heads = prompts.device, prompts.dtype, prompts.shape[2]
        # The queries of one prompt's sequences get neighbouring slots, to meet its keys in a single product.
        siblings: Counter[int] = Counter()
        slots = []
        for row in step.prompt_rows:
            slots.append(siblings[row])
            siblings[row] += 1
        self._slots_per_prompt = max(siblings.values())
        rows, slot, self.reply_lengths = torch.tensor([step.prompt_rows, slots, step.reply_lengths], device=device)
        heads = torch.arange(self._kv_heads, device=device)
        self._slots = ((rows[:, None] * self._kv_heads + heads) * self._slots_per_prompt + slot[:, None]).flatten()
        self.sequences = torch.arange(len(slots), device=device)
        self._prompt_lengths = torch.tensor(step.prompt_lengths, device=device)[rows, None]
        self._columns = [torch.arange(cache.shape[3], device=device) for cache in (prompts, replies)]
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None) -> Tensor:
        """[sequences * kv_heads, 1, prompt capacity + reply capacity]: 0 for a key that is seen, and else -inf."""
        if window not in self._masks:
            (in_prompt, in_reply), newest = self._columns, self.reply_lengths[:, None]
            unseen = torch.cat([in_prompt >= self._prompt_lengths, in_reply > newest], dim=1)
            if window:
                unseen |= torch.cat([self._prompt_lengths + newest - in_prompt, newest - in_reply], dim=1) >= window
            mask = torch.zeros_like(unseen, dtype=self._dtype).masked_fill_(unseen, -torch.inf)
            self._masks[window] = mask.repeat_interleave(self._kv_heads, dim=0).unsqueeze(1)
        return self._masks[window]

    def times_prompt(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[sequences * kv_heads, group, a] times each one's own prompt in [prompts * kv_heads, a, b]."""
        by_prompt = rows.new_zeros((len(matrices) * self._slots_per_prompt, *rows.shape[1:]))
        by_prompt.index_copy_(0, self._slots, rows)
        product = by_prompt.view(len(matrices), -1, rows.shape[2]) @ matrices
        return product.view(len(by_prompt), rows.shape[1], -1).index_select(0, self._slots)
