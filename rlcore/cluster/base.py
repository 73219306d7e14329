"""What every kind of rank has."""

import gc
import os
import resource
from functools import cached_property
from pathlib import Path

import torch

from rlcore.cluster.worker import WorkerSetup
from rlcore.core.seat import Seat
from rlcore.families.slice_map import SliceMap
from rlcore.trainer.peak_flops import peak_flops
from rlcore.weights.sharding_manager import ShardingManager


class Rank:
    def __init__(self, setup: WorkerSetup, seat: Seat) -> None:
        self._setup, self._device, self._bridge = setup, seat.device, seat.bridge
        self._rank = seat.rank
        self._slice_map = SliceMap.of(setup.source.architecture)  # the policy's

    @cached_property
    def _manager(self) -> ShardingManager:
        return self._manager_of(self._slice_map)

    def _manager_of(self, slice_map: SliceMap) -> ShardingManager:
        setup, bucket_bytes = self._setup, int(self._setup.recipe.rollout.sync_bucket_mib * 2**20)
        return ShardingManager(slice_map, setup.layout, setup.dtype, self._device, bucket_bytes)

    def start_trace(self) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would announce each start
        self._trace = torch.profiler.profile(record_shapes=True)
        self._trace.start()

    def save_trace(self, folder: Path) -> None:
        self._trace.stop()
        self._trace.export_chrome_trace(str(folder / f"rank_{self._rank}.json.gz"))
        del self._trace

    def peak_flops(self) -> float:
        return peak_flops(self._device, self._setup.dtype, torch.get_num_threads())

    def peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def close(self) -> None:
        vars(self).clear()  # a caller or a traceback may still hold the worker, but no longer its models
        gc.collect()  # Megatron's models are full of reference cycles
