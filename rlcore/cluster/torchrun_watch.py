"""Ending a torchrun job that would otherwise hang.

Under torchrun the controller shares rank 0's main thread, so it hangs with that rank, and only another thread can end
the wait. torchrun itself notices only processes that exit, and only on its own node. `watchdog.py` covers the one case
that no thread can: a process that is frozen.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from rlcore.cluster.deadlines import REPLY_SECONDS, Contact, Deadline, Reply, ask_for_stack, describe_hang
from rlcore.core import torchrun
from rlcore.core.workers import TICK_SECONDS, SilentRanks

_KEY = "rlcore/given_up"


def announce_no_restart() -> None:
    """Tell the other nodes that this one will not restart. Otherwise they would, and would wait for it in vain."""
    if _concerns_other_nodes():
        with suppress(RuntimeError):
            _store().set(_KEY, "")


def follow_no_restart() -> None:
    """Do not restart if another node has announced that, or if node 0, which holds the job's store, is gone."""
    if _concerns_other_nodes():
        with suppress(RuntimeError):
            if not _store().check([_KEY]):
                return
        torchrun.prevent_restart()


def _concerns_other_nodes() -> bool:
    return torchrun.max_restarts() > 0 and int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1


def _store() -> dist.TCPStore:
    """A connection of its own: another thread may be waiting on the job's."""
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=3))


@dataclass
class _Wait:
    deadline: Deadline
    silent_ranks: SilentRanks | None
    seconds: float = 0.0


class DeadlineWatch:
    """Rank 0 watches every call. Rank 1 watches rank 0, whose own threads cannot run if it hangs with the GIL."""

    def __init__(self, rank: int, contacts: list[Contact], first: Deadline) -> None:
        self._contacts, self._closed = dict(enumerate(contacts)), threading.Event()
        self._call: _Wait | None = None
        self._last = first
        if rank < 2:
            threading.Thread(target=self._watch_rank_0 if rank else self._watch_calls, daemon=True).start()

    @contextmanager
    def call(self, deadline: Deadline, silent_ranks: SilentRanks | None = None) -> Iterator[None]:
        self._call, self._last = _Wait(deadline, silent_ranks), deadline
        try:
            yield
        finally:
            self._call = None

    def close(self) -> None:
        self._closed.set()

    def _watch_calls(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            if call := self._call:
                silent = call.silent_ranks() if call.silent_ranks else list(self._contacts)
                if silent and call.seconds >= call.deadline.seconds:
                    exit_from_thread(describe_hang(call.deadline, {rank: self._contacts[rank] for rank in silent}))
                call.seconds = call.seconds + TICK_SECONDS if silent else 0.0

    def _watch_rank_0(self) -> None:
        seconds = 0.0
        while not self._closed.wait(TICK_SECONDS):
            is_mute = ask_for_stack(self._contacts[0]) == Reply(True, None)
            seconds = seconds + TICK_SECONDS + REPLY_SECONDS if is_mute else 0.0
            if seconds >= self._last.seconds:
                exit_from_thread(describe_hang(self._last, self._contacts))


def exit_from_thread(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr, flush=True)
    follow_no_restart()
    os._exit(1)


_GRACE_SECONDS = 10  # for the main thread to fail by itself, and clean up


@contextmanager
def watching_other_nodes(ranks_per_node: int) -> Iterator[None]:
    """Every rank enters this. Rank 0 exits if another node stops, instead of waiting for it inside NCCL.

    The first rank of each node tells rank 0 when it leaves without an error. If its connection closes before that,
    the node has stopped. The other nodes need no such watch: they notice by themselves when node 0 stops.
    """
    rank, others = dist.get_rank(), range(ranks_per_node, dist.get_world_size(), ranks_per_node)
    if not others:
        yield
        return
    group = dist.new_group(backend="gloo", timeout=timedelta(days=365))
    watchers = [threading.Thread(target=_watch, args=(peer, group), daemon=True) for peer in others if rank == 0]
    for watcher in watchers:
        watcher.start()
    yield
    if rank in others:
        dist.send(torch.zeros(1), 0, group)
    for watcher in watchers:
        watcher.join()


def _watch(peer: int, group: dist.ProcessGroup) -> None:
    with suppress(RuntimeError):
        dist.recv(torch.zeros(1), peer, group)
        return
    time.sleep(_GRACE_SECONDS)
    exit_from_thread(f"the node of rank {peer} has stopped; its own output says why")
