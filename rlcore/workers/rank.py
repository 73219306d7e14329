"""One rank: its shard of the policy and of the reference, and an engine replica."""

import functools
import resource
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rlcore.algorithms.registry import algorithm_for
from rlcore.compat.glibc import keep_freed_memory
from rlcore.config.schema import Recipe
from rlcore.core.batch import Share
from rlcore.core.engine import Completion, Request
from rlcore.core.layout import Layout
from rlcore.core.trajectory import TokenValues
from rlcore.core.workers import Role
from rlcore.families.pretrained import Pretrained
from rlcore.models.gpt import PackedGPT, build_gpt
from rlcore.models.parallel import initialize_megatron
from rlcore.rollout.builtin.decoder import Decoder
from rlcore.rollout.builtin.engine import BuiltinEngine
from rlcore.trainer.optimizer import Optimizer
from rlcore.trainer.pipeline import Pipeline
from rlcore.trainer.policy import compute_policy_gradients
from rlcore.weights.loader import load_pretrained
from rlcore.weights.local_shards import LocalShards
from rlcore.weights.saver import save_pretrained
from rlcore.weights.sharding_manager import ShardingManager, whole_tensors


class RankWorker:
    """Implements `rlcore.core.workers.Worker`."""

    def __init__(
        self, recipe: Recipe, source: Pretrained, layout: Layout, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._recipe, self._source, self._dtype, self._device = recipe, source, dtype, device
        rollout, architecture = recipe.rollout, source.architecture
        at = initialize_megatron(layout, device)
        self._pipeline = Pipeline(source, layout, at, dtype, device, rollout.temperature)
        self.models: dict[Role, PackedGPT] = {}
        for role in algorithm_for(recipe.algorithm).roles:
            trained = role == "policy"
            self.models[role] = build_gpt(
                architecture, layout, at.pp, dtype, device, trained and recipe.train.recompute
            )
            load_pretrained(self.models[role], source, layout, at)
        self._optimizer = Optimizer(self.models["policy"], recipe.optim, device)
        self._shards = LocalShards(self.models["policy"])  # only now: DDP has moved the parameters into its buffer
        self._manager = ShardingManager(architecture, layout, dtype, device, int(rollout.sync_bucket_mib * 2**20))
        self._engine = BuiltinEngine(
            Decoder(architecture, source.usable_vocab, dtype, device),
            functools.partial(_detokenize, source.folder),
            rollout.max_batch_size,
            int(rollout.kv_cache_gib * 2**30),
        )
        if device.type == "cpu":
            keep_freed_memory()

    def sync_weights(self, version: int) -> None:
        self._engine.load_weights(self._manager.stream(self._shards), version)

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

    def logprobs(self, share: Share, role: Role) -> dict[int, TokenValues]:
        self._engine.sleep()
        return self._pipeline.logprobs(self.models[role], share)

    def compute_gradients(self, share: Share) -> dict[str, float]:
        self._engine.sleep()
        return compute_policy_gradients(self._pipeline, self._optimizer, share, self._recipe.algorithm)

    def apply_gradients(self, lr: float) -> float:
        return self._optimizer.step(lr)

    def save_policy(self, folder: Path) -> None:
        stream = self._manager.stream(self._shards)
        if torch.distributed.get_rank() == 0:
            tensors = whole_tensors(stream, self._source.architecture, self._dtype)
            save_pretrained(tensors, self._source, self._dtype, folder)
        else:
            deque(stream, maxlen=0)

    def peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@functools.cache
def _tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer  # slow to import, and only stop strings need it

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _detokenize(folder: Path, ids: list[int]) -> str:
    return str(_tokenizer(folder).decode(ids, clean_up_tokenization_spaces=False))
