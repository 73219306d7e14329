"""Softmax attention in the built-in engine: over a forest of new prompts, and for one more token of every reply.

Queries are [tokens, heads, head_dim], and keys and values [tokens, kv_heads, head_dim].
"""

import numpy as np
import torch
from torch import Tensor

from rlcore.core.devices import on_device
from rlcore.kernels.cases import Scoring
from rlcore.kernels.passes import Passes, passes_for
from rlcore.kernels.plain import HeadNorms
from rlcore.kernels.plain_decoding import DecodePlan
from rlcore.layers.decoding import Decode, Prefill, Weights
from rlcore.layers.softmax_attention.gates import gated, split_gates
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
        qkv, gates = split_gates(kind, self._qkv(hidden))
        turns = step.cached((kind.rope, kind.head_dim), lambda: kind.rope.turns(step.positions, kind.head_dim))
        heads = passes_for(qkv).rotate(qkv, turns, self._norms)
        return self._output(gated(attend_in_step(*heads, step, self._layer, self._scoring, passes_for(qkv)), gates))


def attend_in_step(
    query: Tensor, key: Tensor, value: Tensor, step: Prefill | Decode, layer: int, scoring: Scoring, passes: Passes
) -> Tensor:
    """Adds the step's keys and values to that layer's cache, and attends to all that each token can see."""
    prompts, kv_heads = step.prompts[layer].tokens, key.shape[1]
    if isinstance(step, Prefill):
        prefill = PrefillPlan.of(step, prompts)
        key, value = prefill.through_cache([key, value], prompts)
        return prefill.attend(query, key, value, scoring, passes)
    plan = step.cached(
        ("decode plan", kv_heads),
        lambda: DecodePlan(step.prompt_lengths, step.prompt_rows, step.reply_lengths, prompts),
    )
    return passes.attend_cached(query, key, value, prompts, step.replies[layer].tokens, plan, scoring)


class PrefillPlan:
    """The indices that move heads between a forest and the prompts' cache, which all layers share."""

    @classmethod
    def of(cls, step: Prefill, cache: Tensor) -> "PrefillPlan":
        return step.cached(("prefill plan", cache.shape[2]), lambda: cls(step, cache))

    def __init__(self, step: Prefill, cache: Tensor) -> None:
        forest, (_, _, kv_heads, capacity, _), device = step.forest, cache.shape, cache.device
        heads, is_computed = np.arange(kv_heads), step.cached_in < 0
        places = np.zeros((len(step.rows), capacity), np.int64)  # a row is padded with the forest's first token
        for row, segment in zip(places, forest.last_segments, strict=True):
            path = forest.path_to(segment)
            row[: len(path)] = path
        self._forest, self._rows, self._reuses = forest, slice(step.rows.start, step.rows.stop), not is_computed.all()
        self._to_cache = on_device((places[:, None] * kv_heads + heads[:, None]).ravel(), device)
        self._computed = on_device(np.flatnonzero(is_computed), device)
        rows = step.cached_in.clip(0)[:, None] * kv_heads + heads
        self._from_cache = on_device((rows * capacity + forest.positions[:, None]).ravel(), device)

    def through_cache(self, computed: list[Tensor], cache: Tensor) -> list[Tensor]:
        """Fills the new rows of each part of the cache. Returns each part's heads for all tokens of the forest."""
        whole = []
        for heads, part in zip(computed, cache, strict=True):
            if self._reuses:
                cached = part.view(-1, part.shape[-1]).index_select(0, self._from_cache)
                heads = cached.view(-1, *heads.shape[1:]).index_copy_(0, self._computed, heads)
            torch.index_select(heads.flatten(0, 1), 0, self._to_cache, out=part[self._rows].view(-1, part.shape[-1]))
            whole.append(heads)
        return whole

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, passes: Passes) -> Tensor:
        """The queries are the step's own, and the keys and values those of the whole forest."""
        if self._reuses:  # the tokens from the cache get queries of 0, whose outputs are dropped
            query = query.new_zeros((len(self._forest), *query.shape[1:])).index_copy_(0, self._computed, query)
        context = passes.attend(query, key, value, self._forest, scoring)
        return context.index_select(0, self._computed) if self._reuses else context
