"""Latent attention in the built-in engine. It caches only each token's latent, and the shared part of its key."""

import torch
from torch import Tensor

from rlcore.kernels.cases import Norming, Scoring
from rlcore.kernels.passes import passes_for
from rlcore.layers.decoding import Decode, Prefill, RMSNorm, Weights
from rlcore.layers.latent_attention.heads import keys_and_values, query_parts, turned
from rlcore.layers.latent_attention.kind import (
    KV_DOWN,
    KV_NORM,
    KV_UP,
    OUT,
    QUERY_DOWN,
    QUERY_NORM,
    QUERY_UP,
    LatentAttention,
)
from rlcore.layers.softmax_attention.decoding import PrefillPlan, attend_in_step


class LatentAttentionDecoder:
    def __init__(self, kind: LatentAttention, weights: Weights) -> None:
        self._kind, self._layer, self._scoring = kind, weights.layer, Scoring(kind.scale)
        norming = Norming(kind.latent_eps, weights.norming.offset)
        self._query_up = weights.linear(QUERY_UP)
        if kind.query_rank:
            self._query_down, self._query_norm = weights.linear(QUERY_DOWN), RMSNorm(weights.take(QUERY_NORM), norming)
        self._down, self._norm = weights.linear(KV_DOWN), RMSNorm(weights.take(KV_NORM), norming)
        self._up, self._output = weights.take(f"{KV_UP}.weight"), weights.linear(OUT)

    def __call__(self, hidden: Tensor, step: Prefill | Decode) -> Tensor:
        kind = self._kind
        source = self._query_norm(self._query_down(hidden)) if kind.query_rank else hidden
        content, rest = query_parts(kind, self._query_up(source))
        latent, shared_key = self._down(hidden).unsqueeze(1).split([kind.kv_rank, kind.rope_dim], -1)
        rest, shared_key = (turned(kind, each, step.positions, step) for each in (rest, shared_key))
        entry = torch.cat([self._norm(latent.contiguous()), shared_key], -1)
        if isinstance(step, Prefill):
            return self._output(self._prefill(torch.cat([content, rest], -1), entry, step).flatten(1))
        return self._output(self._decode(content, rest, entry, step).flatten(1))

    def _prefill(self, query: Tensor, entry: Tensor, step: Prefill) -> Tensor:
        kind, cache, passes = self._kind, step.prompts[self._layer].tokens, passes_for(query)
        plan = PrefillPlan.of(step, cache)
        latent, shared_key = plan.through_cache([entry], cache)[0].split([kind.kv_rank, kind.rope_dim], -1)
        key, value = keys_and_values(kind, passes.linear(latent.squeeze(1).contiguous(), self._up, None), shared_key)
        return plan.attend(query, key, value, self._scoring, passes)[..., : kind.value_dim]

    def _decode(self, content: Tensor, rest: Tensor, entry: Tensor, step: Decode) -> Tensor:
        """The cached latents serve as keys and as values: the projection up moves to the query and to the output."""
        kind = self._kind
        to_key, to_value = self._up.view(kind.heads, -1, kind.kv_rank).split([kind.content_dim, kind.value_dim], 1)
        query = torch.cat([(content.transpose(0, 1) @ to_key).transpose(0, 1), rest], -1)
        mixed = attend_in_step(query, entry, entry, step, self._layer, self._scoring, passes_for(query))
        return (mixed[..., : kind.kv_rank].transpose(0, 1) @ to_value.mT).transpose(0, 1)
