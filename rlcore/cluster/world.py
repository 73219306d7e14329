"""Joining the process group of torchrun's ranks, or of this process alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rlcore.cluster import hardware, network
from rlcore.compat.process_settings import prepare_cuda
from rlcore.core.errors import UserError
from rlcore.core.torchrun import restart_count, started_by_torchrun

_WORLDS = count()  # a program may train several times


class World(NamedTuple):
    device: torch.device
    ranks_on_machine: int
    local_rank: int
    address: str


@contextmanager
def joined_world() -> Iterator[World]:
    """A world that the caller has made stays. So does one that an error has left out of step."""
    ranks_on_machine, local_rank, size = 1, 0, 1
    if started_by_torchrun():
        ranks_on_machine, local_rank = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), int(os.environ["LOCAL_RANK"])
        size = int(os.environ["WORLD_SIZE"])
    prepare_cuda()  # already the search for GPUs loads the driver
    device = torch.device("cuda", local_rank) if hardware.device_type() == "cuda" else torch.device("cpu")
    if device.type == "cuda" and ranks_on_machine > torch.cuda.device_count():
        raise UserError(
            f"torchrun started {ranks_on_machine} processes on a machine with {torch.cuda.device_count()} GPUs; "
            'lower --nproc-per-node, or try the layout on CPUs with CUDA_VISIBLE_DEVICES=""'
        )
    is_one_machine, owns_world = ranks_on_machine == size, not dist.is_initialized()
    address = network.LOOPBACK if is_one_machine else network.own_address_towards(os.environ["MASTER_ADDR"])
    if owns_world:
        if is_one_machine or not ip_address(address).is_loopback:
            network.use_network_of(address)
        network.join_world(device, **_rendezvous())
    yield World(device, ranks_on_machine, local_rank, address)
    if owns_world:
        dist.destroy_process_group()


def _rendezvous() -> dict[str, Any]:
    if not started_by_torchrun():
        return {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the addresses of the ranks that are gone.
    return {
        "store": dist.PrefixStore(f"attempt{restart_count()}.{next(_WORLDS)}", store),
        "rank": rank,
        "world_size": size,
    }
