"""The engine's two kinds of attention: over new prompts, and for one more token of every running sequence.

Both are called per layer with query [tokens, heads, head_dim] and key and value [tokens, kv_heads, head_dim].
They store the keys and values, and return [tokens, heads, head_dim].
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlcore.engines.builtin.kv_cache import KVCache
from rlcore.families.architecture import Architecture

_WINDOW_TILE = 1024  # queries under one mask, so that no mask grows with the square of a prompt


class Prefill:
    def __init__(self, model: Architecture, cache: KVCache, rows: Sequence[int], lengths: list[int]) -> None:
        self._model, self._cache, self._rows, self._lengths = model, cache, rows, lengths

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stored = self._cache.prompts.layers[layer]
        outputs: list[Tensor] = []
        queries = query.transpose(0, 1).split(self._lengths, dim=1)
        pairs = torch.stack([key, value]).transpose(1, 2).split(self._lengths, dim=2)
        for row, heads, pair in zip(self._rows, queries, pairs, strict=True):
            stored[:, row, :, : pair.shape[2]] = pair
            pair = pair.repeat_interleave(len(heads) // pair.shape[1], dim=1)  # CUDA's fp32 kernel wants equal heads
            outputs += self._attend(heads[None], pair, self._model.attention[layer].window)
        return torch.cat(outputs, dim=2)[0].transpose(0, 1)

    def _attend(self, heads: Tensor, pair: Tensor, window: int | None) -> Iterator[Tensor]:
        length, scale = heads.shape[2], self._model.softmax_scale
        if window is None or length <= window:
            yield scaled_dot_product_attention(heads, pair[:1], pair[1:], is_causal=True, scale=scale)
            return
        positions = torch.arange(length, device=heads.device)
        for start in range(0, length, _WINDOW_TILE):
            asking, seen = slice(start, start + _WINDOW_TILE), slice(max(0, start - window), start + _WINDOW_TILE)
            distance = positions[asking, None] - positions[seen]
            visible = (distance >= 0) & (distance < window)
            key, value = pair[:, None, :, seen]
            yield scaled_dot_product_attention(heads[:, :, asking], key, value, visible, scale=scale)


class Decode:
    """Sequence i has `cached[i]` tokens in row i of the response slab, and its prompt in row `prompt_rows[i]`."""

    def __init__(
        self, model: Architecture, cache: KVCache, prompt_lengths: list[int], prompt_rows: list[int], cached: list[int]
    ) -> None:
        self._model, like = model, cache.prompts.layers[0]
        self._cache, self._prompts, self._kv_heads = cache, len(prompt_lengths), like.shape[2]
        # Siblings' queries are seated side by side, to meet their prompt's keys in a single product.
        taken: Counter[int] = Counter()
        seats = []
        for row in prompt_rows:
            seats.append(taken[row])
            taken[row] += 1
        self._seats_per_prompt = max(taken.values())
        rows, seat, self._slots = torch.tensor([prompt_rows, seats, cached], device=like.device)
        heads = torch.arange(self._kv_heads, device=like.device)
        self._places = ((rows[:, None] * self._kv_heads + heads) * self._seats_per_prompt + seat[:, None]).flatten()
        self._sequences = torch.arange(len(cached), device=like.device)

        prompt_columns, own_columns = (
            torch.arange(slab.shape.length, device=like.device) for slab in (cache.prompts, cache.responses)
        )
        lengths, slots = torch.tensor(prompt_lengths, device=like.device)[rows, None], self._slots[:, None]
        unused = torch.cat([prompt_columns >= lengths, own_columns > slots], dim=1)
        self._biases = {}
        for window in {layer.window for layer in model.attention}:
            hidden = unused
            if window:
                hidden = unused | (torch.cat([lengths + slots - prompt_columns, slots - own_columns], dim=1) >= window)
            bias = like.new_zeros(unused.shape).masked_fill_(hidden, -torch.inf)
            self._biases[window] = bias.repeat_interleave(self._kv_heads, dim=0).unsqueeze(1)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sequences, _, head_dim = query.shape
        shared, own = self._cache.keys_and_values(layer, self._prompts, sequences)
        own[:, self._sequences, :, self._slots] = torch.stack([key, value], dim=1)
        (shared_keys, shared_values), (own_keys, own_values) = shared.flatten(1, 2), own.flatten(1, 2)
        rows = query.reshape(sequences * self._kv_heads, -1, head_dim)
        scores = torch.cat([self._times_prompt(rows, shared_keys.mT), rows @ own_keys.mT], dim=-1)
        bias = self._biases[self._model.attention[layer].window]
        probabilities = torch.add(bias, scores, alpha=self._model.softmax_scale).softmax(-1)
        on_prompt, on_own = probabilities.split([shared_keys.shape[1], own_keys.shape[1]], dim=-1)
        return (self._times_prompt(on_prompt, shared_values) + on_own @ own_values).view(query.shape)

    def _times_prompt(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[sequences * kv_heads, group, a] times each one's own prompt in [prompts * kv_heads, a, b]."""
        seated = rows.new_zeros((len(matrices) * self._seats_per_prompt, *rows.shape[1:]))
        seated.index_copy_(0, self._places, rows)
        product = seated.view(len(matrices), -1, rows.shape[2]) @ matrices
        return product.view(len(seated), rows.shape[1], -1).index_select(0, self._places)
