"""Making process groups on the network that connects the job's nodes."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from itertools import count
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from rlcore.cluster import hardware
from rlcore.compat.gloo import use_one_thread_per_group
from rlcore.compat.process_settings import prepare_cuda
from rlcore.core.errors import UserError
from rlcore.core.sockets import listen_on
from rlcore.core.torchrun import restart_count, started_by_torchrun
from rlcore.core.workers import COLLECTIVE_TIMEOUT

LOOPBACK = "127.0.0.1"
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def use_network_of(address: str) -> None:
    """`address` is this machine's. Gloo would go by the host name, which often resolves to loopback."""
    variables = INTERFACE_VARIABLES if address == LOOPBACK else ("GLOO_SOCKET_IFNAME",)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            for variable in variables:
                os.environ.setdefault(variable, interface)


def own_address_towards(host: str) -> str:
    family, _, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # only picks a route; nothing is sent
        return str(probe.getsockname()[0])


def store_on(address: str) -> dist.TCPStore:
    """Left to itself, a store listens on every address of the machine."""
    listener = listen_on(address)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def join_world(device: torch.device, **rendezvous: Any) -> None:
    if device.type == "cuda":
        prepare_cuda()
        torch.cuda.set_device(device)
    use_one_thread_per_group()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT, **rendezvous)


def join_bridge(device: torch.device, store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    """A group across worlds. `new_group` only makes parts of one world, so this is put together from a back end."""
    backend: Any
    if device.type == "cuda":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = COLLECTIVE_TIMEOUT
        kind, backend = dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroupNCCL(store, rank, size, options)
    else:
        kind, backend = dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, size, COLLECTIVE_TIMEOUT)
    bridge = dist.ProcessGroup(store, rank, size)
    bridge._set_default_backend(kind)
    bridge._register_backend(device, kind, backend)
    return bridge


_WORLDS = count()  # a program may train several times


class World(NamedTuple):
    device: torch.device
    ranks_on_machine: int
    local_rank: int
    address: str


@contextmanager
def joined_world() -> Iterator[World]:
    """The default process group of torchrun's ranks, or of this process alone.

    It is destroyed at the end, unless it existed before or an error has left its ranks out of step.
    """
    ranks_on_machine, local_rank, size = 1, 0, 1
    if started_by_torchrun():
        ranks_on_machine, local_rank = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), int(os.environ["LOCAL_RANK"])
        size = int(os.environ["WORLD_SIZE"])
    prepare_cuda()  # already the search for GPUs loads the driver
    device = torch.device("cuda", local_rank) if hardware.device_type() == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        require_a_gpu_for_each(ranks_on_machine)
    is_one_machine, owns_world = ranks_on_machine == size, not dist.is_initialized()
    rendezvous = _rendezvous() if owns_world or not is_one_machine else {}
    address = LOOPBACK if is_one_machine else _address_in_the_job(**rendezvous)
    unset = [variable for variable in INTERFACE_VARIABLES if variable not in os.environ]
    use_one_thread_per_group()  # also in a world that the user's program has made
    if owns_world:
        if is_one_machine or not ip_address(address).is_loopback:
            use_network_of(address)
        join_world(device, **rendezvous)
    yield World(device, ranks_on_machine, local_rank, address)
    if owns_world:
        dist.destroy_process_group()
        for variable in unset:  # or a later job of this program, on several nodes, would inherit loopback
            os.environ.pop(variable, None)


def require_a_gpu_for_each(ranks_on_machine: int) -> None:
    if ranks_on_machine > torch.cuda.device_count():
        raise UserError(
            f"torchrun started {ranks_on_machine} processes on a machine with {torch.cuda.device_count()} GPUs; "
            'lower --nproc-per-node, or try the layout on CPUs with CUDA_VISIBLE_DEVICES=""'
        )


def _address_in_the_job(store: dist.Store, rank: int, world_size: int) -> str:
    """The one at which the other nodes reach this node.

    On node 0, its own name may lead to loopback. It then takes the address that leads to the last node.
    """
    address = own_address_towards(os.environ["MASTER_ADDR"])
    if rank == world_size - 1:
        store.set("last node", address)
    return own_address_towards(store.get("last node").decode()) if ip_address(address).is_loopback else address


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
