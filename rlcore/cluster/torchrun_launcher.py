"""Ranks as torchrun's processes. Rank 0 also hosts the controller, and runs its worker in the same thread."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from rlcore.cluster import hardware
from rlcore.cluster.call_phases import Deadline, in_its_phase
from rlcore.cluster.giving_up import announce_giving_up, give_up_with_other_nodes
from rlcore.cluster.hang_watch import HangWatch
from rlcore.cluster.hosted_worker import HOSTED
from rlcore.cluster.launcher import PeerLost, WorkerFactory, failures_named_after
from rlcore.cluster.network import can_reach
from rlcore.cluster.node_watch import watching_other_nodes
from rlcore.cluster.placement import Devices
from rlcore.cluster.roll_call import Presence
from rlcore.cluster.watchdog import Hub, Watchdog, watched_rank
from rlcore.cluster.world import joined_world
from rlcore.config.schema.running import DeadlineConfig
from rlcore.core.errors import RankFailure, RunError, UserError
from rlcore.core.layout import Placement
from rlcore.core.seat import Seat
from rlcore.core.stop import Stopped, StopRequest
from rlcore.core.workers import COLLECTIVE_TIMEOUT, Call, Worker, WorkerGroup

_Order = tuple[Call, Deadline] | None  # None ends the run


class TorchrunLauncher(WorkerGroup):
    name = "torchrun"
    restarts_ranks = False

    def __init__(
        self, device: torch.device, ranks_on_machine: int, address: str, deadlines: DeadlineConfig, stop: StopRequest
    ) -> None:
        self.size, self._rank = dist.get_world_size(), dist.get_rank()
        self._device, self._ranks_on_machine, self._deadlines, self._stop = device, ranks_on_machine, deadlines, stop
        per_node = (ranks_on_machine,) * (self.size // ranks_on_machine) if self.size % ranks_on_machine == 0 else None
        self.devices = Devices(device.type, per_node or (self.size,), are_processes=True)
        self.machine = hardware.this_machine(device.type)
        self.control = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._worker: Worker | None = None
        self._presence = Presence(address)
        contacts: list[Any] = [None] * self.size
        dist.all_gather_object(contacts, self._presence.contact, group=self.control)
        self._watch = HangWatch(self._rank, contacts, Deadline.of("start", deadlines))

    def start(self, factory: WorkerFactory, placement: Placement, threads: int | None) -> WorkerGroup:
        gpus = torch.cuda.device_count() if self._device.type == "cuda" else 0
        if gpus > self._ranks_on_machine:
            print(f"warning: only {self._ranks_on_machine} of this node's {gpus} GPUs are used", file=sys.stderr)
        self.dispatch([Call("start", (factory, threads), {})] * self.size)
        return self

    def subset(self, ranks: range) -> WorkerGroup:
        assert len(ranks) == self.size, "under torchrun, every rank has every role"
        return self

    def dispatch(self, calls: Sequence[Call]) -> Future[list[Any]]:
        deadline = Deadline.of(calls[0].method, self._deadlines)
        with self._watch.call(deadline):
            order = self._exchange([(call, deadline) for call in calls])
            assert order
            answers = self._answer(order[0])
        # A signal to any node stops the whole job.
        self._stop.status = self._stop.status or next(filter(None, (status for _, status in answers)), None)
        future: Future[list[Any]] = Future()
        future.set_result([result for result, _ in answers])
        return future

    def serve(self) -> None:
        """What the ranks other than 0 do, until the controller is finished."""
        with ExitStack() as after_start:
            while (order := self._exchange(None)) is not None:
                with self._watch.call(order[1]):
                    self._answer(order[0])
                if order[0].method == "start":  # from now on the controller may need this rank to save
                    after_start.enter_context(self._stop.deferring_signals())

    def dismiss(self) -> None:
        self._exchange([None] * self.size)

    def close(self) -> None:
        self._watch.close()
        self._presence.close()

    def _exchange(self, orders: list[_Order] | None) -> _Order:
        received: list[_Order] = [None]
        dist.scatter_object_list(received, orders, src=0, group=self.control)
        return received[0]

    def _answer(self, call: Call) -> list[Any]:
        with self._presence.busy(), in_its_phase(self._rank, call.method):
            result = self._start(*call.args) if call.method == "start" else call.run(self._worker)
        answers: list[Any] = [None] * self.size
        dist.gather_object((result, self._stop.status), answers if self._rank == 0 else None, dst=0, group=self.control)
        return answers

    def _start(self, factory: WorkerFactory, threads: int | None) -> Any:
        # torchrun sets OMP_NUM_THREADS=1 whatever the number of cores.
        torch.set_num_threads(threads or hardware.threads_per_rank(self._ranks_on_machine))
        self._worker = HOSTED.replace(factory, Seat(self._device, self._rank))


def _link_watchdogs(own: Watchdog, address: str, group: dist.ProcessGroup) -> None:
    is_first = dist.get_rank() == 0
    hubs: list[Hub | None] = [own.listen(address) if is_first else None]
    dist.broadcast_object_list(hubs, src=0, group=group)
    if (hub := hubs[0]) and not is_first and can_reach(address, hub.address):
        own.connect(hub)


@contextmanager
def torchrun_launcher(
    deadlines: DeadlineConfig | None = None, stop: StopRequest | None = None
) -> Iterator[TorchrunLauncher]:
    """Every rank enters this. Without torchrun, the calling process is the only rank.

    Leaving it releases the last worker. A rank that fails just exits: that breaks its peers' collectives, and torchrun
    ends whoever is left.
    """
    with watched_rank() as watchdog, joined_world() as (device, ranks_on_machine, local_rank, address):
        rank, size, stopped = dist.get_rank(), dist.get_world_size(), None
        try:
            # A lone rank's errors stay untouched, for a debugger.
            with failures_named_after(rank) if size > 1 else nullcontext(), watching_other_nodes(ranks_on_machine):
                settings = deadlines or DeadlineConfig(), stop or StopRequest()
                with closing(TorchrunLauncher(device, ranks_on_machine, address, *settings)) as launcher:
                    if watchdog and size > 1:
                        _link_watchdogs(watchdog, address, launcher.control)
                    try:
                        yield launcher
                    except Stopped as error:  # between two calls, so the other ranks can leave in good order
                        stopped = error
                    if rank == 0:
                        launcher.dismiss()
                    HOSTED.release()
        except RankFailure as failure:
            give_up_with_other_nodes()
            if isinstance(failure, PeerLost) and local_rank > 0:
                raise SystemExit(1) from None  # one such line per machine, so that the real error stays in sight
            raise
        except (UserError, RunError):
            announce_giving_up()
            raise
        dist.destroy_process_group(launcher.control)
    if stopped:
        raise stopped
