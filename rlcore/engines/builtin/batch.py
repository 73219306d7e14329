"""The running sequences and their prompts, kept in step with the rows of the KV cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from rlcore.core.bins import runs_within
from rlcore.core.trajectory import TokenIds
from rlcore.engines.builtin.decoder import Decoder
from rlcore.engines.builtin.kv_cache import CacheRows, KVCache, Shape
from rlcore.engines.generation import Generation
from rlcore.layers.decoding import Decode, Prefill

PREFILL_TOKENS = 2048  # per forward pass, to bound its activations; a longer prompt goes alone

Row = TypeVar("Row")


@dataclass(frozen=True)
class _Prompt:
    key: bytes
    length: int
    last_hidden: Tensor  # [hidden]: every sibling draws its first token from it


class Batch:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.cache = KVCache(*(CacheRows(decoder.model, decoder.dtype, decoder.device) for _ in range(2)))
        self.running: list[Generation] = []
        self._prompts: list[_Prompt] = []
        # A row's recurrent state takes as much of the cache as this many tokens.
        self._state_tokens = math.ceil(decoder.model.recurrent_bytes() / decoder.model.kv_bytes(decoder.dtype.itemsize))

    def admissible(self, waiting: Iterator[Generation], max_sequences: int, max_tokens: int) -> int:
        """How many of the first waiting sequences can join. Room for their longest reply is set aside now."""
        keys = {prompt.key for prompt in self._prompts}
        prompt_length = max((prompt.length for prompt in self._prompts), default=0)
        own_length = max((sequence.most_cached for sequence in self.running), default=0)
        sequences = len(self.running)
        for candidate in waiting:
            keys.add(candidate.context_key)
            prompt_length = max(prompt_length, len(candidate.context))
            own_length = max(own_length, candidate.most_cached)
            tokens = Shape(len(keys), prompt_length).tokens + Shape(sequences + 1, own_length).tokens
            tokens += (len(keys) + sequences + 1) * self._state_tokens
            if sequences and (sequences == max_sequences or tokens > max_tokens):
                break
            sequences += 1
        return sequences - len(self.running)

    def advance(self, joining: list[Generation]) -> Tensor:
        """Add sequences, and return the hidden states [running, hidden] that predict everyone's next token."""
        known = {prompt.key for prompt in self._prompts}
        new = {sequence.context_key: sequence.context for sequence in joining if sequence.context_key not in known}
        lengths = [prompt.length for prompt in self._prompts] + [len(ids) for ids in new.values()]
        cached = [sequence.position - len(sequence.context) for sequence in self.running]
        self.cache.fit(Shape(len(lengths), max(lengths)), Shape(len(cached) + len(joining), max([0, *cached]) + 1))

        hidden = [self._decode(cached)] if self.running else []
        for contexts in runs_within(PREFILL_TOKENS, list(new.values()), len):
            self._prefill(contexts)
        last_hidden = {prompt.key: prompt.last_hidden for prompt in self._prompts}
        self.running += joining
        return torch.cat(hidden + [last_hidden[sequence.context_key][None] for sequence in joining])

    def remove(self, leaves: Callable[[Generation], bool], next_up: Generation | None) -> None:
        """A prompt stays while a sequence needs it, even `next_up` in the queue, so it is prefilled only once."""
        _compact(self.running, leaves, self.cache.responses)
        needed = {sequence.context_key for sequence in [*self.running, next_up] if sequence}
        _compact(self._prompts, lambda prompt: prompt.key not in needed, self.cache.prompts)
        if not self._prompts:
            self.cache.fit(Shape(0, 0), Shape(0, 0))  # an idle engine leaves the memory to the trainer

    def _decode(self, cached: list[int]) -> Tensor:
        rows = {prompt.key: row for row, prompt in enumerate(self._prompts)}
        newest = [(sequence.ids[-1], sequence.position) for sequence in self.running]
        ids, positions = torch.tensor(newest, device=self._decoder.device).T
        step = Decode(
            positions=positions,
            prompts=self.cache.prompts.layers,
            replies=self.cache.responses.layers,
            prompt_lengths=[prompt.length for prompt in self._prompts],
            prompt_rows=[rows[sequence.context_key] for sequence in self.running],
            reply_lengths=cached,
        )
        return self._decoder.hidden_states(ids, step)

    def _prefill(self, contexts: list[TokenIds]) -> None:
        lengths = [len(ids) for ids in contexts]
        flat = np.stack([np.concatenate(contexts), np.concatenate([np.arange(length) for length in lengths])])
        ids, positions = torch.from_numpy(flat).to(self._decoder.device)
        step = Prefill(
            positions=positions,
            prompts=self.cache.prompts.layers,
            replies=self.cache.responses.layers,
            rows=range(len(self._prompts), len(self._prompts) + len(contexts)),
            lengths=lengths,
        )
        last = self._decoder.hidden_states(ids, step)[(np.cumsum(lengths) - 1).tolist()]
        self._prompts += [_Prompt(ids.tobytes(), len(ids), row) for ids, row in zip(contexts, last, strict=True)]


def _compact(rows: list[Row], leaves: Callable[[Row], bool], cache: CacheRows) -> None:
    """Fill the holes from the end, in the list and in the cache alike."""
    gone = [leaves(row) for row in rows]
    remaining = gone.count(False)
    holes = [index for index in range(remaining) if gone[index]]
    movers = [index for index in range(remaining, len(rows)) if not gone[index]]
    for hole, mover in zip(holes, movers, strict=True):
        rows[hole] = rows[mover]
    del rows[remaining:]
    cache.move(movers, holes)
