"""Counting the bytes of live storages, as PyTorch's allocators would round them."""

import weakref
from collections.abc import Callable

from torch import UntypedStorage


def on_gpu(size: int) -> int:
    return -(-size // 512) * 512


def pinned(size: int) -> int:
    """See `CachingHostAllocatorImpl::allocate` in PyTorch's ATen/core/CachingHostAllocator.h."""
    return 1 << (size - 1).bit_length() if size else 0


class Memory:
    def __init__(self, rounded: Callable[[int], int]) -> None:
        self._rounded, self._sizes = rounded, dict[int, int]()
        self.now = self.peak = 0
        self.allocated = 0  # in all, whether or not it has been freed since

    def __contains__(self, storage: UntypedStorage) -> bool:
        return storage._cdata in self._sizes

    def count(self, storage: UntypedStorage) -> None:
        """A storage that is new, or that may have changed its size."""
        key, size = storage._cdata, self._rounded(storage.nbytes())
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key)
        growth, self._sizes[key] = size - self._sizes.get(key, 0), size
        self.now += growth
        self.allocated += max(0, growth)
        self.peak = max(self.peak, self.now)

    def _free(self, key: int) -> None:
        self.now -= self._sizes.pop(key)
