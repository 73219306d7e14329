"""A rank that generates."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rlcore.cluster.base import Rank
from rlcore.cluster.worker import WorkerSetup
from rlcore.core.engine import Completion, Request
from rlcore.core.seat import Seat
from rlcore.engines.builtin.decoder import Decoder
from rlcore.engines.builtin.engine import BuiltinEngine
from rlcore.engines.hosted import HostedEngine
from rlcore.engines.vllm.engine import VllmEngine
from rlcore.weights.streams import WeightStream, checked_for_completeness


class EngineRank(Rank):
    def __init__(self, setup: WorkerSetup, seat: Seat) -> None:
        super().__init__(setup, seat)
        self._engine = _build_engine(setup, seat.device)
        if setup.placement.colocated:
            self._engine.sleep()

    def sync_weights(self, version: int) -> None:
        self._load(self._manager.receive(self._bridge), version)

    def submit(self, requests: Sequence[Request]) -> None:
        self._engine.submit(requests)

    def poll(self) -> list[Completion]:
        return self._engine.poll()

    def abort(self, request_ids: Sequence[int]) -> None:
        self._engine.abort(request_ids)

    def pause(self) -> None:
        self._engine.pause()

    def resume(self) -> None:
        self._engine.resume()

    def peak_memory(self) -> int:
        return self._engine.peak_gpu_memory() if self._device.type == "cuda" else super().peak_memory()

    def close(self) -> None:
        """The engine goes last: vLLM must wake to shut down, and needs the memory of a trainer beside it for that."""
        engine = self._engine
        super().close()
        engine.close()

    def _load(self, stream: WeightStream, version: int) -> None:
        self._engine.load_weights(checked_for_completeness(stream, self._slice_map), version)


def _build_engine(setup: WorkerSetup, device: torch.device) -> HostedEngine:
    rollout, source = setup.recipe.rollout, setup.source
    detokenize = functools.partial(_detokenize, source.folder, setup.recipe.model.trust_remote_code)
    if rollout.engine == "vllm":
        return VllmEngine(setup.recipe, source, setup.longest_sequence, device, detokenize)
    assert rollout.kv_cache_gib
    decoder = Decoder(source.architecture, source.usable_vocab, setup.dtype, device)
    return BuiltinEngine(decoder, detokenize, rollout.max_batch_size, int(rollout.kv_cache_gib * 2**30))


@functools.cache
def _tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer  # slow to import, and only stop strings need it

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _detokenize(folder: Path, trust_remote_code: bool, ids: list[int]) -> str:
    return str(_tokenizer(folder, trust_remote_code).decode(ids, clean_up_tokenization_spaces=False))
