"""What Ray and torchrun have in common."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from rlcore.cluster.placement import Devices
from rlcore.core.errors import RankFailure, RunError, UserError
from rlcore.core.layout import Placement
from rlcore.core.machine import Machine
from rlcore.core.seat import Seat
from rlcore.core.workers import Worker, WorkerGroup

WorkerFactory = Callable[[Seat], Worker]

_LOST_PEER_SIGNS = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "ncclRemoteError")


class Launcher(Protocol):
    """Entered as a context by the controller's process. Leaving it ends every process that it started."""

    name: str
    devices: Devices
    machine: Machine  # of the ranks
    restarts_ranks: bool  # `start` may be called again

    def start(self, factory: WorkerFactory, placement: Placement, threads: int | None) -> WorkerGroup:
        """Build a worker on every rank, in place of any earlier ones."""


class PeerLost(RankFailure):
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
        raise RankFailure(f"rank {rank} failed:\n{traceback.format_exc().rstrip()}") from None
