"""The process of one rank under Ray."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rlcore.cluster import hardware, network
from rlcore.cluster.call_phases import in_its_phase
from rlcore.cluster.launcher import WorkerFactory, failures_named_after
from rlcore.cluster.roll_call import Contact, Presence
from rlcore.core.layout import Placement
from rlcore.core.seat import Seat
from rlcore.core.workers import COLLECTIVE_TIMEOUT, Call, Worker


@dataclass(frozen=True)
class Job:
    factory: WorkerFactory
    placement: Placement
    device: torch.device
    threads: int | None
    addresses: list[str]  # of each rank's node
    meeting_point: Path | int  # a file on one machine; else the port of rank 0's store


class RankActor:
    _worker: Worker

    def __init__(self, rank: int, home: str, default_variables: dict[str, str]) -> None:
        import ray

        self._rank, self._presence = rank, Presence(ray.util.get_node_ip_address())
        os.environ["HOME"] = home  # Ray may run with a temporary one
        for name, value in default_variables.items():
            os.environ.setdefault(name, value)

    def contact(self) -> Contact:
        return self._presence.contact

    def open_store(self) -> int:
        self._server = network.store_on(self._presence.contact.address)
        return self._server.port

    def start(self, job: Job) -> None:
        with self._working_on("start"):
            address, bridged = job.addresses[self._rank], job.placement.sync_ranks
            torch.set_num_threads(job.threads or hardware.threads_per_rank(job.addresses.count(address)))
            network.use_network_of(address)
            store: dist.Store
            if isinstance(job.meeting_point, Path):
                store = dist.FileStore(str(job.meeting_point), -1)
            else:
                store = dist.TCPStore(job.addresses[0], job.meeting_point)
            store.set_timeout(COLLECTIVE_TIMEOUT)
            world = next(ranks for ranks in job.placement.worlds if self._rank in ranks)
            own_store = dist.PrefixStore(f"world{world.start}", store)
            network.join_world(job.device, store=own_store, rank=world.index(self._rank), world_size=len(world))
            bridge = None
            if self._rank in bridged and not job.placement.colocated:
                bridge = network.join_bridge(job.device, dist.PrefixStore("bridge", store), self._rank, len(bridged))
            self._worker = job.factory(Seat(job.device, self._rank, bridge))

    def run(self, call: Call) -> Any:
        with self._working_on(call.method):
            return call.run(self._worker)

    @contextmanager
    def _working_on(self, method: str) -> Iterator[None]:
        with self._presence.busy(), failures_named_after(self._rank), in_its_phase(self._rank, method):
            yield
