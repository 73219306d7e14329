"""The plain form of attention in a decode step, in which the replies to a prompt share one copy of its keys."""

from collections import Counter
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rlcore.core.devices import on_device
from rlcore.kernels.cases import Scoring
from rlcore.kernels.plain_attention import capped, softmax_with_sinks


class DecodePlan:
    """Where each reply's keys lie in the caches. Layers with the same number of KV heads share one plan."""

    def __init__(
        self, prompt_lengths: list[int], prompt_rows: list[int], reply_lengths: list[int], like: Tensor
    ) -> None:
        """The first list goes by row of the prompts' cache, and the others by reply. `like` is either cache."""
        self.prompt_count, self._prompt_rows = len(prompt_lengths), prompt_rows
        self._device, self._dtype, self._kv_heads = like.device, like.dtype, like.shape[2]
        places = [prompt_rows, [prompt_lengths[row] for row in prompt_rows], reply_lengths]
        self.places = on_device(np.array(places, np.int64), like.device)
        self._masks: dict[int | None, Tensor] = {}

    @cached_property
    def newest(self) -> tuple[Tensor, Tensor]:
        """The row and the column of the replies' cache that each new token takes."""
        return torch.arange(len(self._prompt_rows), device=self._device), self.places[2]

    def mask(self, prompt_capacity: int, reply_capacity: int, window: int | None) -> Tensor:
        """[replies * kv_heads, 1, prompt_capacity + reply_capacity]: 0 for a key that is seen, and else -inf."""
        if window not in self._masks:
            in_prompt, in_reply = (torch.arange(end, device=self._device) for end in (prompt_capacity, reply_capacity))
            _, prompt_lengths, newest = self.places[:, :, None]
            unseen = torch.cat([in_prompt >= prompt_lengths, in_reply > newest], dim=1)
            if window:
                unseen |= torch.cat([prompt_lengths + newest - in_prompt, newest - in_reply], dim=1) >= window
            mask = torch.zeros_like(unseen, dtype=self._dtype).masked_fill_(unseen, -torch.inf)
            self._masks[window] = mask.repeat_interleave(self._kv_heads, dim=0).unsqueeze(1)
        return self._masks[window]

    def times_prompt(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[replies * kv_heads, group, a] times each one's own prompt in [prompts * kv_heads, a, b]."""
        slots, per_prompt = self._slots
        by_prompt = rows.new_zeros((len(matrices) * per_prompt, *rows.shape[1:]))
        by_prompt.index_copy_(0, slots, rows)
        product = by_prompt.view(len(matrices), -1, rows.shape[2]) @ matrices
        return product.view(len(by_prompt), rows.shape[1], -1).index_select(0, slots)

    @cached_property
    def _slots(self) -> tuple[Tensor, int]:
        """The queries of one prompt's replies get neighbouring slots, to meet its keys in a single product."""
        siblings: Counter[int] = Counter()
        ranks = []
        for row in self._prompt_rows:
            ranks.append(siblings[row])
            siblings[row] += 1
        per_prompt = max(siblings.values())
        heads = np.array(self._prompt_rows)[:, None] * self._kv_heads + np.arange(self._kv_heads)
        return on_device((heads * per_prompt + np.array(ranks)[:, None]).ravel(), self._device), per_prompt


def attend_cached(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    prompts: Tensor,
    replies: Tensor,
    plan: DecodePlan,
    scoring: Scoring,
    sinks: Tensor | None = None,
) -> Tensor:
    """Adds each reply's newest key and value to its row of `replies`, and attends to that row and to its prompt's.

    `query` and the result are [replies, heads, head_dim], and `key` and `value` [replies, kv_heads, head_dim]. The
    caches are [2, rows, kv_heads, capacity, head_dim], and hold finite numbers also where they are not in use. Where
    the keys are also the values, the caches have one part in place of two.
    """
    count, kv_heads, head_dim = key.shape
    prompts, replies = prompts[:, : plan.prompt_count], replies[:, :count]
    replies[:, plan.newest[0], :, plan.newest[1]] = torch.stack([key, value][: len(replies)], dim=1)
    prompt_keys, prompt_values, reply_keys, reply_values = (
        cache[part].flatten(0, 1) for cache in (prompts, replies) for part in (0, -1)
    )
    rows, capacities = query.reshape(count * kv_heads, -1, head_dim), [prompts.shape[3], replies.shape[3]]
    scores = torch.cat([plan.times_prompt(rows, prompt_keys.mT), rows @ reply_keys.mT], dim=-1)
    mask = plan.mask(capacities[0], capacities[1], scoring.window)
    if scoring.cap:
        scores = capped(scores * scoring.scale, scoring.cap) + mask
    else:
        scores = torch.add(mask, scores, alpha=scoring.scale)
    by_row = None if sinks is None else sinks.repeat(count).view(len(rows), -1, 1)
    on_prompt, on_reply = softmax_with_sinks(scores, by_row).split(capacities, dim=-1)
    return (plan.times_prompt(on_prompt, prompt_values) + on_reply @ reply_values).view(query.shape)
