"""What every kind of rank has."""

import resource
from typing import Any

import torch

from rlcore.weights.sharding_manager import ShardingManager
from rlcore.workers.setup import WorkerSetup


class Rank:
    def __init__(self, setup: WorkerSetup, device: torch.device, bridge: Any) -> None:
        self._setup, self._device, self._bridge = setup, device, bridge
        bucket_bytes = int(setup.recipe.rollout.sync_bucket_mib * 2**20)
        self._manager = ShardingManager(setup.source.architecture, setup.layout, setup.dtype, device, bucket_bytes)

    def peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
