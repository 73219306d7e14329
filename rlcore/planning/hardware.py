"""The GPUs of a plan, and every speed that its estimates of time assume. None was measured with rlcore."""

from dataclasses import dataclass
from typing import NamedTuple

from rlcore.cluster.placement import Devices
from rlcore.core.errors import UserError

GIB = 2**30


class Gpu(NamedTuple):
    """From the data sheets of the SXM boards and their usual servers. Links count one direction, for one GPU."""

    bf16_flops: float
    fp32_flops: float
    memory: float  # bytes per second, like the rest
    nvlink: float
    network: float
    pcie: float


GPUS = {
    "A100": Gpu(312e12, 19.5e12, 2.0e12, 300e9, 25e9, 32e9),
    "H100": Gpu(989e12, 67e12, 3.35e12, 450e9, 50e9, 64e9),
    "H200": Gpu(989e12, 67e12, 4.8e12, 450e9, 50e9, 64e9),
    "H20": Gpu(148e12, 44e12, 4.0e12, 450e9, 50e9, 64e9),
    "B200": Gpu(2250e12, 75e12, 8.0e12, 900e9, 50e9, 64e9),
}

# The shares of those peaks that a run reaches.
_IN_PRODUCTS = 0.6
_IN_ATTENTION = 0.28
_OF_MEMORY = 0.7
_OF_LINKS = 0.7
_OF_PCIE = 0.4  # the GPUs of a node share switches, and the host's memory

# Seconds that do not depend on any size.
DECODE_LAYER = 30e-6  # the short kernels of one layer, in a CUDA graph
DECODE_EXPERTS = 50e-6  # more for a layer that routes
DECODE_REPLY = 10e-6  # sampling one reply's token, and the scheduler's work for it
_ALL_REDUCE_IN_A_NODE = 10e-6
_ALL_REDUCE_OVER_NODES = 60e-6
TRAINING_LAYER = 0.5e-3  # the host launches one layer's forward pass
TRAINING_EXPERTS = 1e-3  # more for a layer that routes, for which the host also waits
LOADING_A_TENSOR = 80e-6  # in an engine. Fitted to the times that miles has published


def gpu_named(name: str) -> Gpu:
    if name.upper() not in GPUS:
        raise UserError(
            f"--gpu={name} is not a GPU whose speeds rlcore knows; name the most similar of {', '.join(GPUS)}"
        )
    return GPUS[name.upper()]


def usable_bytes(gpu_bytes: float) -> float:
    """What a planned peak may reach. The rest is for CUDA's context, NCCL, vLLM's activations and fragmentation."""
    return max(0.0, 0.9 * gpu_bytes - GIB)


@dataclass(frozen=True)
class Hardware:
    """Its methods return seconds, for the work of one GPU."""

    count: int
    memory_gib: float
    per_node: int = 8
    gpu: Gpu = GPUS["H100"]
    host_memory_gib: float | None = None  # of a node; None is enough for any layout

    @property
    def devices(self) -> Devices:
        nodes, rest = divmod(self.count, self.per_node)
        return Devices("cuda", (self.per_node,) * nodes + ((rest,) if rest else ()))

    @property
    def room(self) -> float:
        return usable_bytes(self.memory_gib * GIB)

    def products(self, flops: float, itemsize: int) -> float:
        return flops / (_IN_PRODUCTS * self._peak(itemsize))

    def attention(self, flops: float, itemsize: int) -> float:
        return flops / (_IN_ATTENTION * self._peak(itemsize))

    def reading(self, size: float) -> float:
        """Or writing, in the GPU's own memory."""
        return size / (_OF_MEMORY * self.gpu.memory)

    def over_pcie(self, size: float) -> float:
        return size / (_OF_PCIE * self.gpu.pcie)

    def sending(self, size: float) -> float:
        """To any other GPU of the job."""
        return size / (_OF_LINKS * (self.gpu.network if self.count > self.per_node else self.gpu.nvlink))

    def gathering(self, size: float, ranks: int, stride: int = 1) -> float:
        """An all-gather or a reduce-scatter of `size` bytes in all, among ranks that lie `stride` apart.

        Its rings leave a node through the network cards of all its members there.
        """
        in_a_node = max(1, self.per_node // stride)
        speed = self.gpu.nvlink if ranks <= in_a_node else min(self.gpu.nvlink, in_a_node * self.gpu.network)
        return size * (1 - 1 / ranks) / (_OF_LINKS * speed)

    def all_reduce(self, size: float, ranks: int) -> float:
        latency = _ALL_REDUCE_IN_A_NODE if ranks <= self.per_node else _ALL_REDUCE_OVER_NODES
        return latency + 2 * self.gathering(size, ranks) if ranks > 1 else 0

    def all_to_all(self, size: float, ranks: int) -> float:
        """Each rank deals `size` bytes out to all."""
        near, far = 1 - 1 / ranks, 1 - self.per_node / ranks
        return size * max(near / self.gpu.nvlink, far / self.gpu.network) / _OF_LINKS

    def _peak(self, itemsize: int) -> float:
        return self.gpu.fp32_flops if itemsize == 4 else self.gpu.bf16_flops
