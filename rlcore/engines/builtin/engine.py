"""The built-in engine: a queue in front of a batch that sequences join and leave at any token."""

from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rlcore.core.engine import Completion, Request
from rlcore.core.errors import RunError
from rlcore.engines.builtin.any_decoder import TransformersDecoder
from rlcore.engines.builtin.batch import Batch
from rlcore.engines.builtin.decoder import Decoder
from rlcore.engines.builtin.lone_batch import LoneBatch
from rlcore.engines.builtin.sampling import sample_tokens
from rlcore.engines.generation import Detokenize, Generation
from rlcore.families.any_decoder.architecture import AnyDecoder
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import Slice, SliceMap
from rlcore.weights.streams import Needs


def decoder_for(
    model: Architecture, usable_vocab: int, dtype: torch.dtype, device: torch.device, records_routes: bool = False
) -> Decoder:
    if isinstance(model, AnyDecoder):
        return TransformersDecoder(model, usable_vocab, dtype, device)
    return Decoder(model, usable_vocab, dtype, device, records_routes)


def _empty_batch(decoder: Decoder) -> Batch | LoneBatch:
    if isinstance(decoder, TransformersDecoder) and not decoder.model.shares_prefixes:
        return LoneBatch(decoder)
    return Batch(decoder)


class BuiltinEngine:
    """Implements `rlcore.engines.generation.Engine`."""

    def __init__(self, decoder: Decoder, detokenize: Detokenize, max_batch_size: int, cache_bytes: int) -> None:
        self._decoder, self._detokenize = decoder, detokenize
        self.needs = Needs.everything(SliceMap.of(decoder.model))
        self._max_batch_size = max_batch_size
        self._max_cache_tokens = cache_bytes // decoder.model.kv_bytes(decoder.dtype.itemsize)
        self._batch = _empty_batch(decoder)
        self._waiting: deque[Generation] = deque()
        self._version: int | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._batch.running)

    @property
    def has_weights(self) -> bool:
        return self._version is not None

    def sleep(self) -> None:
        for sequence in reversed(self._batch.running):
            sequence.restart()
            self._waiting.appendleft(sequence)
        self._batch, self._version = _empty_batch(self._decoder), None
        self._decoder.unload()

    def peak_gpu_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self._decoder.device)

    def close(self) -> None:
        self.sleep()

    @torch.inference_mode()
    def load_weights(self, stream: Iterable[tuple[Slice, Tensor]], version: int) -> None:
        self.sleep()  # nothing computed with the old weights survives
        self._decoder.load(stream)
        self._batch, self._version = _empty_batch(self._decoder), version  # the load may have found the cache's shapes

    def submit(self, requests: Sequence[Request]) -> None:
        self._waiting.extend(map(Generation, requests))

    @torch.inference_mode()
    def abort(self, request_ids: Sequence[int]) -> None:
        wanted = set(request_ids)
        self._waiting = deque(sequence for sequence in self._waiting if sequence.request.id not in wanted)
        self._remove(wanted)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """One more token for every running sequence, and the first for each that has room to join."""
        if self._version is None:
            raise RunError("the engine was asked to generate before a complete weight sync")
        joining = self._batch.admissible(iter(self._waiting), self._max_batch_size, self._max_cache_tokens)
        logits = self._batch.advance([self._waiting.popleft() for _ in range(joining)])
        running = self._batch.running
        tokens = sample_tokens(
            logits, [sequence.request.sampling for sequence in running], [sequence.generator for sequence in running]
        )
        completions = []
        for sequence, token in zip(running, tokens, strict=True):
            if reason := sequence.append(token, self._version, self._detokenize):
                completions.append(sequence.completion(reason))
        self._remove({completion.request_id for completion in completions})
        return completions

    def _remove(self, request_ids: set[int]) -> None:
        if request_ids:
            next_up = self._waiting[0] if self._waiting else None
            self._batch.remove(lambda sequence: sequence.request.id in request_ids, next_up)
