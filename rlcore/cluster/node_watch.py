"""Noticing that another torchrun node has stopped.

torchrun ends the ranks of one node together, but tells the other nodes nothing. A rank 0 that is making a process
group, or is inside NCCL, would then wait until its timeout. The other nodes do notice when node 0 stops.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from rlcore.cluster.hang_watch import exit_from_thread

_GRACE_SECONDS = 10  # for the main thread to fail by itself, and clean up


@contextmanager
def watching_other_nodes(ranks_per_node: int) -> Iterator[None]:
    """Every rank enters this. The first rank of each node says goodbye to rank 0 if it leaves without an error."""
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
