"""What the process of a rank does under either launcher: it hosts one worker at a time, and runs calls on it."""

import gc
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from rlcore.cluster.deadlines import MEMORY_ADVICE, StackServer, phase_of
from rlcore.compat.torch_errors import is_lost_peer, is_out_of_memory
from rlcore.core import imports
from rlcore.core.errors import RankFailure, RunError, UserError, first_line
from rlcore.core.workers import Call, RankInfo, Worker, WorkerFactory


class PeerLost(RankFailure):
    """A collective failed only because another rank did."""


class HostedWorker:
    """Megatron and vLLM keep their groups in global variables, so a worker belongs to the process, not to a launcher.

    One that an error has left behind stays for a debugger, until the next one is built.
    """

    def __init__(self) -> None:
        self.worker: Worker | None = None
        self._freezes = 0

    def replace(self, factory: WorkerFactory, info: RankInfo) -> None:
        """The old worker goes first, because the device may not have room for both."""
        self.release()
        self.worker = factory(info)
        self._freezes = imports.freezes

    def release(self) -> None:
        worker, self.worker = self.worker, None
        if worker is None:
            return
        if imports.freezes > self._freezes:
            gc.unfreeze()  # a later `heavy_imports` has hidden the worker's objects from the collector
        worker.close()
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()  # vLLM and NCCL allocate past PyTorch's cache
            torch.cuda.reset_peak_memory_stats()


HOSTED = HostedWorker()


def run_call(call: Call, info: RankInfo, stacks: StackServer) -> Any:
    """Names the call in a trace, and says what helps if it runs out of memory."""
    phase, arguments = phase_of(call.method), call.arguments
    is_traced = torch.autograd._profiler_enabled() and call.method != "save_trace"
    try:
        with stacks.busy(), torch.profiler.record_function(f"{phase}: {call.method}") if is_traced else nullcontext():
            if call.method == "build":
                return HOSTED.replace(arguments[0], info)
            if call.method == "apply":
                return arguments[0](HOSTED.worker, *arguments[1:])
            if call.method == "map":
                with ThreadPoolExecutor() as threads:
                    return list(threads.map(*arguments))
            return getattr(HOSTED.worker, call.method)(*arguments)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            f"rank {info.rank} ran out of memory in the {phase} phase; {MEMORY_ADVICE[phase]}.\n{first_line(error)}"
        ) from None


@contextmanager
def failures_named_after(rank: int) -> Iterator[None]:
    """Turn a crash into an error that can cross processes, with its traceback as text."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        if is_lost_peer(error):
            raise PeerLost(f"rank {rank} is stopping, because another rank has failed") from None
        raise RankFailure(f"rank {rank} failed:\n{traceback.format_exc().rstrip()}") from None
