"""Softmax attention in the built-in engine: over a forest of new prompts, and for one more token of every reply.

Queries are [tokens, heads, head_dim], and keys and values [tokens, kv_heads, head_dim].
"""

import numpy as np
import torch
from torch import Tensor

from rlcore.core.devices import on_device
from rlcore.kernels.cases import Scoring
from rlcore.kernels.passes import passes_for
from rlcore.kernels.plain import HeadNorms
from rlcore.kernels.plain_decoding import DecodePlan
from rlcore.layers.decoding import Decode, Prefill, Weights
from rlcore.layers.softmax_attention.kind import ATTENTION_OUT, KEY_NORM, QKV, QUERY_NORM, SoftmaxAttention


class AttentionDecoder:
    def __init__(self, kind: SoftmaxAttention, weights: Weights) -> None:
        self._kind, self._layer, self._scoring = kind, weights.layer, Scoring(kind.scale, kind.window)
        self._qkv, self._output = weights.linear(QKV), weights.linear(ATTENTION_OUT)
        self._norms = (
            HeadNorms(weights.take(QUERY_NORM), weights.take(KEY_NORM), weights.norming) if kind.qk_norm else None
        )

    def __call__(self, hidden: Tensor, step: Prefill | Decode) -> Tensor:
        kind = self._kind
        qkv = self._qkv(hidden).view(hidden.shape[0], kind.kv_heads, -1, kind.head_dim)
        turns = step.cached((kind.rope, kind.head_dim), lambda: kind.rope.turns(step.positions, kind.head_dim))
        heads = passes_for(qkv).rotate(qkv, turns, self._norms)
        context = self._prefill(*heads, step) if isinstance(step, Prefill) else self._decode(*heads, step)
        return self._output(context.flatten(1))

    def _prefill(self, query: Tensor, key: Tensor, value: Tensor, step: Prefill) -> Tensor:
        cache = step.prompts[self._layer].tokens
        plan = step.cached(("prefill plan", self._kind.kv_heads), lambda: _PrefillPlan(step, cache))
        if plan.reuses:  # the tokens from the cache get queries of 0, whose outputs are dropped
            query = query.new_zeros((len(step.forest), *query.shape[1:])).index_copy_(0, plan.computed, query)
            key, value = plan.with_cached(key, cache[0]), plan.with_cached(value, cache[1])
        for part, heads in zip(cache[:, step.rows.start : step.rows.stop], (key, value), strict=True):
            torch.index_select(heads.flatten(0, 1), 0, plan.to_cache, out=part.view(-1, part.shape[-1]))
        context = passes_for(query).attend(query, key, value, step.forest, self._scoring)
        return context.index_select(0, plan.computed) if plan.reuses else context

    def _decode(self, query: Tensor, key: Tensor, value: Tensor, step: Decode) -> Tensor:
        prompts, replies = step.prompts[self._layer].tokens, step.replies[self._layer].tokens
        plan = step.cached(
            ("decode plan", self._kind.kv_heads),
            lambda: DecodePlan(step.prompt_lengths, step.prompt_rows, step.reply_lengths, prompts),
        )
        return passes_for(query).attend_cached(query, key, value, prompts, replies, plan, self._scoring)


class _PrefillPlan:
    """The indices that move heads between a forest and the prompts' cache, which all layers share."""

    def __init__(self, step: Prefill, cache: Tensor) -> None:
        forest, (_, _, kv_heads, capacity, _), device = step.forest, cache.shape, cache.device
        heads, is_computed = np.arange(kv_heads), step.cached_in < 0
        places = np.zeros((len(step.rows), capacity), np.int64)  # a row is padded with the forest's first token
        for row, segment in zip(places, forest.last_segments, strict=True):
            path = forest.path_to(segment)
            row[: len(path)] = path
        self.to_cache = on_device((places[:, None] * kv_heads + heads[:, None]).ravel(), device)
        self.reuses = not is_computed.all()
        self.computed = on_device(np.flatnonzero(is_computed), device)
        rows = step.cached_in.clip(0)[:, None] * kv_heads + heads
        self._from_cache = on_device((rows * capacity + forest.positions[:, None]).ravel(), device)

    def with_cached(self, computed: Tensor, part: Tensor) -> Tensor:
        """The keys or values of the whole forest, from the step's own and that part of the cache."""
        heads = part.view(-1, part.shape[-1]).index_select(0, self._from_cache)
        return heads.view(-1, *computed.shape[1:]).index_copy_(0, self.computed, computed)
