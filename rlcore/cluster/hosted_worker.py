"""The one worker of a process that outlives its workers, as torchrun's processes do.

Megatron and vLLM keep their groups in global variables, so a worker belongs to the process and not to one launcher.
One that an error has left behind stays for a debugger, until the next one is built.
"""

import gc

import torch

from rlcore.cluster.launcher import WorkerFactory
from rlcore.core.seat import Seat
from rlcore.core.workers import Worker


class HostedWorker:
    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._frozen_objects = 0

    def replace(self, factory: WorkerFactory, seat: Seat) -> Worker:
        """The old worker goes first, because the device may not have room for both."""
        self.release()
        self._worker = factory(seat)
        self._frozen_objects = gc.get_freeze_count()
        return self._worker

    def release(self) -> None:
        worker, self._worker = self._worker, None
        if worker is None:
            return
        if gc.get_freeze_count() > self._frozen_objects:
            gc.unfreeze()  # a later `heavy_imports` has hidden the worker's objects from the collector
        worker.close()
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()  # vLLM and NCCL allocate past PyTorch's cache
            torch.cuda.reset_peak_memory_stats()


HOSTED = HostedWorker()
