"""The device and the package versions of a rank."""

import platform
import socket
from importlib.metadata import distributions
from typing import Any, NamedTuple

import torch

from rlcore.core.version import __version__

_PACKAGES = ("torch", "megatron-core", "transformers", "ray", "vllm", "triton", "transformer-engine", "apex")


class Installation(NamedTuple):
    host: str
    device: str
    memory_gib: float | None  # of a GPU
    versions: dict[str, str]


def installation_of(worker: Any) -> Installation:
    device = next(worker.models["policy"].chunks.parameters()).device
    versions = {"rlcore": __version__, "python": platform.python_version()}
    versions |= {name: found.version for name in _PACKAGES if (found := next(iter(distributions(name=name)), None))}
    if device.type != "cuda":
        return Installation(socket.gethostname(), f"{platform.machine()} CPU", None, versions)
    gpu = torch.cuda.get_device_properties(device)
    versions |= {"cuda": str(torch.version.cuda), "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    return Installation(socket.gethostname(), gpu.name, round(gpu.total_memory / 2**30, 1), versions)
