"""The prompts that are in the cache, and the prefill of new ones. A prefix that several have is computed once."""

from bisect import bisect
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rlcore.core.bins import runs_within
from rlcore.core.devices import on_device
from rlcore.core.forest import Forest, Indices, shared_length
from rlcore.core.routes import ExpertIds
from rlcore.core.trajectory import TokenIds
from rlcore.engines.builtin.decoder import Decoder
from rlcore.engines.builtin.kv_cache import KVCache
from rlcore.layers.decoding import Prefill

PREFILL_TOKENS = 2048  # per forward pass, to bound its activations; a longer prompt goes alone


class Prompt(NamedTuple):
    ids: TokenIds
    key: bytes  # of the ids. Sorted by it, the prompts that share the longest prefix are neighbours
    last_hidden: Tensor  # [hidden]: every reply's first token is drawn from it
    experts: ExpertIds | None  # of all its tokens, if the decoder records them


def prefill(decoder: Decoder, cache: KVCache, cached: list[Prompt], contexts: Collection[TokenIds]) -> list[Prompt]:
    """Fills the rows of the prompts' cache that follow those of `cached`, and returns their prompts in that order."""
    ordered, prompts = sorted(contexts, key=np.ndarray.tobytes), list(cached)
    shared = [0, *map(shared_length, ordered, ordered[1:])]
    for run in runs_within(PREFILL_TOKENS, range(len(ordered)), lambda index: len(ordered[index]) - shared[index]):
        prompts += _forward_pass(decoder, cache, prompts, [ordered[index] for index in run])
    return prompts[len(cached) :]


def _forward_pass(decoder: Decoder, cache: KVCache, cached: list[Prompt], contexts: list[TokenIds]) -> list[Prompt]:
    forest = Forest.of(contexts)
    # A recurrent state is cached only for a prompt's end, so such a model cannot go on from the middle of one.
    cached_in = _cached_in(forest, contexts, [] if decoder.model.recurrent_bytes() else cached)
    ends = [forest.segments[segment].tokens[-1] for segment in forest.last_segments]
    cached_in[ends] = -1  # the cache has no hidden states
    computed = np.flatnonzero(cached_in < 0)
    ids, positions = on_device(np.stack([forest.ids[computed], forest.positions[computed]]), decoder.device)
    step = Prefill(
        positions=positions,
        prompts=cache.prompts.layers,
        replies=cache.responses.layers,
        forest=forest,
        rows=range(len(cached), len(cached) + len(contexts)),
        cached_in=cached_in,
        experts=[] if decoder.records_routes else None,
    )
    last = decoder.hidden_states(ids, step, wanted=on_device(np.searchsorted(computed, ends), decoder.device))
    experts = _experts_by_path(decoder.chosen_experts(step), step, cached) if step.experts else [None] * len(contexts)
    return [
        Prompt(each, each.tobytes(), hidden, own) for each, hidden, own in zip(contexts, last, experts, strict=True)
    ]


def _experts_by_path(computed: ExpertIds, step: Prefill, cached: list[Prompt]) -> list[ExpertIds]:
    """A token that comes from the cache has the experts with which it went in."""
    forest, cached_in = step.forest, step.cached_in
    experts = np.empty((len(forest), *computed.shape[1:]), computed.dtype)
    experts[cached_in < 0] = computed
    for row in np.unique(cached_in[cached_in >= 0]):
        earlier = cached[row].experts
        assert earlier is not None
        experts[cached_in == row] = earlier[forest.positions[cached_in == row]]
    return [experts[forest.path_to(segment)] for segment in forest.last_segments]


def _cached_in(forest: Forest, contexts: list[TokenIds], cached: list[Prompt]) -> Indices:
    """For each of the forest's tokens, the row of a cached prompt that contains it with all its ancestors, or -1."""
    cached_in, rows = np.full(len(forest), -1), sorted(range(len(cached)), key=lambda row: cached[row].key)
    for context, segment in zip(contexts, forest.last_segments, strict=True):
        place, path = bisect(rows, context.tobytes(), key=lambda row: cached[row].key), forest.path_to(segment)
        for row in rows[max(0, place - 1) : place + 1]:
            cached_in[path[: shared_length(context, cached[row].ids)]] = row
    return cached_in
