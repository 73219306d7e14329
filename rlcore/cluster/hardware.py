"""What this machine offers."""

import os
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch

from rlcore.cluster.kernels import kernel_obstacles
from rlcore.core.machine import Machine


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota. More threads only get in the way."""
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 2**16)
    limit = Path("/sys/fs/cgroup/cpu.max")
    if limit.exists():
        quota, period = limit.read_text().split()
        if quota != "max":
            cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def threads_per_rank(ranks_on_machine: int) -> int:
    return max(1, usable_cores() // ranks_on_machine)


def device_type() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def this_machine(device_kind: str) -> Machine:
    return Machine(device_kind, has_fast_bfloat16(device_kind), _installed("vllm"), kernel_obstacles(device_kind))


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def has_fast_bfloat16(device_kind: str) -> bool:
    """Without hardware support, bf16 is several times slower than fp32."""
    if device_kind == "cuda":  # the controller of a GPU cluster may have none to ask
        return not torch.cuda.is_available() or torch.cuda.get_device_properties(0).major >= 8
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
