"""The peak memory of a GPU on which vLLM sleeps.

A sleeping vLLM gives its memory back to the driver but keeps its tensors, so PyTorch still counts them as allocated.
`torch.cuda.max_memory_allocated` would add them to the trainer's peak, and could exceed the size of the GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class PeakMemory:
    """The largest peak over the periods between one sleep or wake and the next, each without what was then asleep."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._earlier_peak, self._asleep = device, 0, 0

    @property
    def bytes(self) -> int:
        return max(self._earlier_peak, torch.cuda.max_memory_allocated(self._device) - self._asleep)

    @contextmanager
    def sleeping_or_waking(self) -> Iterator[None]:
        if self._device.type != "cuda":  # on CPUs, vLLM's sleep frees nothing
            yield
            return
        self._earlier_peak = self.bytes
        yield
        self._asleep = _bytes_asleep()
        torch.cuda.reset_peak_memory_stats(self._device)


def _bytes_asleep() -> int:
    """Of the tensors that PyTorch counts, but whose memory vLLM has given back."""
    from vllm.device_allocator.cumem import CuMemAllocator

    allocator = CuMemAllocator.get_instance()
    asleep = {address for address, allocation in allocator.pointer_to_data.items() if allocation.is_asleep}
    pools = [pool for of_one_tag in allocator.allocator_and_pools.values() for pool, _ in of_one_tag]
    sizes = {segment["address"]: segment["allocated_size"] for pool in pools for segment in pool.snapshot()}
    return sum(size for address, size in sizes.items() if address in asleep)
