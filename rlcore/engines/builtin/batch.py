"""The running sequences and their prompts, kept in step with the rows of the KV cache."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from rlcore.core.devices import on_device
from rlcore.engines.builtin.decoder import Decoder
from rlcore.engines.builtin.kv_cache import CacheRows, KVCache, Shape
from rlcore.engines.builtin.prompts import Prompt, prefill
from rlcore.engines.generation import Generation
from rlcore.layers.decoding import Decode

Row = TypeVar("Row")
Reply = list[Generation]  # sequences with the same prompt and the same tokens so far; they are computed as one


class Batch:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.cache = KVCache(*(CacheRows(decoder.cache_shapes, decoder.dtype, decoder.device) for _ in range(2)))
        self._prompts: list[Prompt] = []
        self._replies: list[Reply] = []
        # A row's recurrent state takes as much of the cache as this many tokens.
        self._state_tokens = math.ceil(decoder.model.recurrent_bytes() / decoder.model.kv_bytes(decoder.dtype.itemsize))

    @property
    def running(self) -> list[Generation]:
        return [sequence for reply in self._replies for sequence in reply]

    def admissible(self, waiting: Iterator[Generation], max_sequences: int, max_tokens: int) -> int:
        """How many of the first waiting sequences can join. Room for their longest reply is set aside now."""
        keys = {prompt.key for prompt in self._prompts}
        prompt_length = max((len(prompt.ids) for prompt in self._prompts), default=0)
        running = self.running
        own_length, sequences = max((sequence.most_cached for sequence in running), default=0), len(running)
        for candidate in waiting:
            keys.add(candidate.context_key)
            prompt_length = max(prompt_length, len(candidate.context))
            own_length = max(own_length, candidate.most_cached)
            tokens = Shape(len(keys), prompt_length).tokens + Shape(sequences + 1, own_length).tokens
            tokens += (len(keys) + sequences + 1) * self._state_tokens
            if sequences and (sequences == max_sequences or tokens > max_tokens):
                break
            sequences += 1
        return sequences - len(running)

    def advance(self, joining: list[Generation]) -> Tensor:
        """Add sequences, and return the logits [running, vocabulary] of everyone's next token."""
        known = {prompt.key for prompt in self._prompts}
        new = {sequence.context_key: sequence.context for sequence in joining if sequence.context_key not in known}
        lengths = [len(prompt.ids) for prompt in self._prompts] + [len(ids) for ids in new.values()]
        longest_reply = max((_cached_length(reply) for reply in self._replies), default=0) + 1
        self.cache.fit(Shape(len(lengths), max(lengths)), Shape(len(self.running) + len(joining), longest_reply))

        self._branch_out()
        hidden = [self._decode()] if self._replies else []
        self._prompts += prefill(self._decoder, self.cache, self._prompts, new.values())
        prompts = {prompt.key: prompt for prompt in self._prompts}
        for reply in _grouped(joining, lambda sequence: sequence.context_key):
            self._replies.append(reply)
            hidden.append((prompt := prompts[reply[0].context_key]).last_hidden[None])
            if prompt.experts is not None:
                for sequence in reply:
                    sequence.add_routes(0, prompt.experts)
        logits = self._decoder.logits(torch.cat(hidden))
        rows = np.repeat(np.arange(len(logits)), [len(reply) for reply in self._replies])
        return logits if len(rows) == len(logits) else logits.index_select(0, on_device(rows, logits.device))

    def remove(self, leaves: Callable[[Generation], bool], next_up: Generation | None) -> None:
        """A prompt stays while a sequence needs it, even `next_up` in the queue, so it is prefilled only once."""
        self._replies = [[sequence for sequence in reply if not leaves(sequence)] for reply in self._replies]
        _compact(self._replies, lambda reply: not reply, self.cache.responses)
        needed = {sequence.context_key for sequence in [*self.running, next_up] if sequence}
        _compact(self._prompts, lambda prompt: prompt.key not in needed, self.cache.prompts)
        if not self._prompts:
            self.cache.fit(Shape(0, 0), Shape(0, 0))  # an idle engine leaves the memory to the trainer

    def _branch_out(self) -> None:
        """Sequences that have just drawn another token than the rest of their reply go on in a copy of its row."""
        sources, destinations = [], []
        for row in range(len(self._replies)):
            self._replies[row], *branches = _grouped(self._replies[row], lambda sequence: sequence.ids[-1])
            for branch in branches:
                if _cached_length(branch):
                    sources.append(row)
                    destinations.append(len(self._replies))
                self._replies.append(branch)
        self.cache.responses.move(sources, destinations)

    def _decode(self) -> Tensor:
        rows = {prompt.key: row for row, prompt in enumerate(self._prompts)}
        newest = [[reply[0].ids[-1] for reply in self._replies], [reply[0].position for reply in self._replies]]
        ids, positions = on_device(np.array(newest), self._decoder.device)
        step = Decode(
            positions=positions,
            prompts=self.cache.prompts.layers,
            replies=self.cache.responses.layers,
            prompt_lengths=[len(prompt.ids) for prompt in self._prompts],
            prompt_rows=[rows[reply[0].context_key] for reply in self._replies],
            reply_lengths=[_cached_length(reply) for reply in self._replies],
            experts=[] if self._decoder.records_routes else None,
        )
        hidden = self._decoder.hidden_states(ids, step)
        if step.experts:
            for reply, experts in zip(self._replies, self._decoder.chosen_experts(step), strict=True):
                for sequence in reply:
                    sequence.add_routes(sequence.position, experts[None])
        return hidden


def _cached_length(reply: Reply) -> int:
    """Its newest token is not in the cache yet."""
    return reply[0].position - len(reply[0].context)


def _grouped(sequences: Iterable[Generation], key: Callable[[Generation], Hashable]) -> list[Reply]:
    groups: dict[Hashable, Reply] = defaultdict(list)
    for sequence in sequences:
        groups[key(sequence)].append(sequence)
    return list(groups.values())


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
