"""What Ray and torchrun have in common."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from rlcore.core.errors import RunError, UserError
from rlcore.core.workers import Worker, WorkerGroup

WorkerFactory = Callable[[torch.device], Worker]

COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_LOST_PEER_SIGNS = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "ncclRemoteError")


class Launcher(Protocol):
    """Entered as a context by the controller's process. Leaving it ends every process that it started."""

    name: str

    def data_parallel_size(self, wanted: int | None, ranks_per_replica: int) -> int:
        """`parallel.dp`, filled in if it is unset. Refuses a layout that the devices cannot hold."""

    def start(self, factory: WorkerFactory, size: int, threads: int | None) -> WorkerGroup:
        """Build a worker on every rank."""


def join_world(device: torch.device, *, one_machine: bool, **rendezvous: Any) -> None:
    if one_machine:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT, **rendezvous)


class PeerLost(RunError):
    """A collective failed only because another rank did."""


@contextmanager
def failures_named_after(rank: int) -> Iterator[None]:
    """Turn a crash into an error that can cross processes, with its traceback as text."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        if isinstance(error, RuntimeError) and any(sign in str(error) for sign in _LOST_PEER_SIGNS):
            raise PeerLost(f"rank {rank} is stopping, because another rank has failed") from None
        raise RunError(f"rank {rank} failed:\n{traceback.format_exc().rstrip()}") from None
