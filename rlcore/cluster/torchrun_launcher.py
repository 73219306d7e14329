"""Ranks as torchrun's processes. Rank 0 also hosts the controller, and runs its worker in the same thread."""

import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch
import torch.distributed as dist

from rlcore.cluster import hardware, network
from rlcore.cluster.launcher import PeerLost, WorkerFactory, failures_named_after
from rlcore.cluster.node_watch import watching_other_nodes
from rlcore.cluster.placement import Devices
from rlcore.core.errors import UserError
from rlcore.core.layout import Placement
from rlcore.core.seat import Seat
from rlcore.core.torchrun import started_by_torchrun
from rlcore.core.workers import Call, Worker, WorkerGroup

# Ranks wait here through downloads, rewards and a slow peer's rollout. A dead peer ends the wait at once.
_CONTROL_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class _Start:
    factory: WorkerFactory
    threads: int | None


_Order = _Start | Call | None  # None ends the run


class TorchrunLauncher(WorkerGroup):
    name = "torchrun"

    def __init__(self, device: torch.device, ranks_on_machine: int) -> None:
        self.size, self._rank = dist.get_world_size(), dist.get_rank()
        self._device, self._ranks_on_machine = device, ranks_on_machine
        per_node = (ranks_on_machine,) * (self.size // ranks_on_machine) if self.size % ranks_on_machine == 0 else None
        self.devices = Devices(device.type, per_node or (self.size,), are_processes=True)
        self.control = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
        self._worker: Worker | None = None

    def start(self, factory: WorkerFactory, placement: Placement, threads: int | None) -> WorkerGroup:
        gpus = torch.cuda.device_count() if self._device.type == "cuda" else 0
        if gpus > self._ranks_on_machine:
            print(f"warning: only {self._ranks_on_machine} of this node's {gpus} GPUs are used", file=sys.stderr)
        self._answer(self._exchange([_Start(factory, threads)] * self.size))
        return self

    def subset(self, ranks: range) -> WorkerGroup:
        assert len(ranks) == self.size, "under torchrun, every rank has every role"
        return self

    def dispatch(self, calls: Sequence[Call]) -> Future[list[Any]]:
        future: Future[list[Any]] = Future()
        future.set_result(self._answer(self._exchange(list(calls))))
        return future

    def serve(self) -> None:
        """What the ranks other than 0 do, until the controller is finished."""
        while (order := self._exchange(None)) is not None:
            self._answer(order)

    def dismiss(self) -> None:
        self._exchange([None] * self.size)

    def _exchange(self, orders: list[_Order] | None) -> _Order:
        received: list[_Order] = [None]
        dist.scatter_object_list(received, orders, src=0, group=self.control)
        return received[0]

    def _answer(self, order: _Order) -> list[Any]:
        result = None
        if isinstance(order, _Start):
            # torchrun sets OMP_NUM_THREADS=1 whatever the number of cores.
            torch.set_num_threads(order.threads or hardware.threads_per_rank(self._ranks_on_machine))
            self._worker = order.factory(Seat(self._device, self._rank))
        elif order:
            result = order.run(self._worker)
        results: list[Any] = [None] * self.size
        dist.gather_object(result, results if self._rank == 0 else None, dst=0, group=self.control)
        return results


@contextmanager
def torchrun_launcher() -> Iterator[TorchrunLauncher]:
    """Every rank enters this. Without torchrun, the calling process is the only rank.

    A rank that fails just exits: that breaks its peers' collectives, and torchrun ends whoever is left.
    """
    ranks_on_machine, local_rank = 1, 0
    rendezvous: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    if started_by_torchrun():
        ranks_on_machine, local_rank = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), int(os.environ["LOCAL_RANK"])
        rendezvous = {"world_size": int(os.environ["WORLD_SIZE"]), "rank": int(os.environ["RANK"])}
    device = torch.device("cuda", local_rank) if hardware.device_type() == "cuda" else torch.device("cpu")
    if device.type == "cuda" and ranks_on_machine > torch.cuda.device_count():
        raise UserError(
            f"torchrun started {ranks_on_machine} processes on a machine with {torch.cuda.device_count()} GPUs; "
            'lower --nproc-per-node, or try the layout on CPUs with CUDA_VISIBLE_DEVICES=""'
        )
    owns_world = not dist.is_initialized()
    if owns_world:
        if ranks_on_machine == rendezvous["world_size"]:
            network.use_network_of(network.LOOPBACK)
        elif not ip_address(address := network.own_address_towards(os.environ["MASTER_ADDR"])).is_loopback:
            network.use_network_of(address)
        network.join_world(device, **rendezvous)
    rank = dist.get_rank()
    try:
        # A lone rank's errors stay untouched, for a debugger.
        with (
            failures_named_after(rank) if dist.get_world_size() > 1 else nullcontext(),
            watching_other_nodes(ranks_on_machine),
        ):
            launcher = TorchrunLauncher(device, ranks_on_machine)
            yield launcher
            if rank == 0:
                launcher.dismiss()
    except PeerLost:
        if local_rank > 0:
            raise SystemExit(1) from None  # one such line per machine, so that the real error stays in sight
        raise
    dist.destroy_process_group(None if owns_world else launcher.control)
