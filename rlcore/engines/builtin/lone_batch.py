"""The running sequences of a model that cannot share a pack. Each is decoded by itself, with transformers' cache."""

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from rlcore.core.devices import on_device
from rlcore.engines.builtin.any_decoder import TransformersDecoder
from rlcore.engines.generation import Generation
from rlcore.families.any_decoder.forward import LoneSequence


class LoneBatch:
    """It takes the calls that a `Batch` takes."""

    def __init__(self, decoder: TransformersDecoder) -> None:
        self._decoder = decoder
        self._sequences: dict[Generation, LoneSequence] = {}

    @property
    def running(self) -> list[Generation]:
        return list(self._sequences)

    def admissible(self, waiting: Iterator[Generation], max_sequences: int, max_tokens: int) -> int:
        sequences, tokens = len(self._sequences), sum(map(_longest, self._sequences))
        for candidate in waiting:
            tokens += _longest(candidate)
            if sequences and (sequences == max_sequences or tokens > max_tokens):
                break
            sequences += 1
        return sequences - len(self._sequences)

    def advance(self, joining: list[Generation]) -> Tensor:
        """Sequences that join with the same prompt start from copies of one cache."""
        device = self._decoder.device
        if self._sequences:
            newest = on_device(np.array([[generation.ids[-1]] for generation in self._sequences]), device)
            for sequence, ids in zip(self._sequences.values(), newest, strict=True):
                sequence.extend(ids)
        prompts: dict[bytes, LoneSequence] = {}
        for generation in joining:
            if (key := generation.context_key) in prompts:
                self._sequences[generation] = prompts[key].branch()
            else:
                ids = on_device(generation.context.astype(np.int64), device)
                self._sequences[generation] = prompts[key] = self._decoder.lone_sequence(ids)
        return self._decoder.logits_of(self._sequences.values())

    def remove(self, leaves: Callable[[Generation], bool], next_up: Generation | None) -> None:
        self._sequences = {generation: own for generation, own in self._sequences.items() if not leaves(generation)}


def _longest(generation: Generation) -> int:
    return len(generation.context) + generation.most_cached
