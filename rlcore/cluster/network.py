"""Making process groups on the network that connects the job's nodes."""

import os
import socket
from ipaddress import ip_address
from typing import Any

import psutil
import torch
import torch.distributed as dist

from rlcore.compat.process_settings import prepare_cuda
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


def can_reach(own: str, other: str) -> bool:
    """Node 0 may know itself only by a loopback address, which on another node would lead elsewhere."""
    return ip_address(own).is_loopback == ip_address(other).is_loopback


def listen_on(address: str) -> socket.socket:
    """On a port that the kernel picks, so that two runs never collide."""
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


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
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT, **rendezvous)


def join_bridge(device: torch.device, store: dist.Store, rank: int, size: int) -> Any:
    """A group across worlds. `new_group` only makes parts of one world, so this is a bare back end."""
    if device.type == "cuda":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = COLLECTIVE_TIMEOUT
        return dist.ProcessGroupNCCL(store, rank, size, options)
    return dist.ProcessGroupGloo(store, rank, size, COLLECTIVE_TIMEOUT)
