"""Moving the trainer's memory off its device while a colocated engine generates."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage

# PyTorch rounds every pinned allocation up to a power of two, so a tensor of 4.1 GiB would lock 8 GiB of the host's
# memory. Slabs have such sizes to begin with, and a tensor may run on from one into the next.
LARGEST_SLAB, SMALLEST_SLAB = 2**28, 2**16
_ALIGNMENT = 16  # bytes; enough to view a copy as any dtype


class Offload:
    """It empties the storages and leaves the tensors, so every view into them is valid again after `restore`."""

    def __init__(self) -> None:
        self._offloaded: dict[UntypedStorage, tuple[Tensor, int | None]] = {}  # its bytes, and their copy's address
        self._host = _HostMemory()

    def move(self, tensors: Iterable[Tensor], *, keep_values: bool = True) -> None:
        # An empty storage has been moved before.
        by_storage = {each.untyped_storage(): each for each in tensors if each.untyped_storage().nbytes()}
        wholes = list(map(_all_bytes, by_storage.values()))
        addresses = self._copy_to_host(wholes) if keep_values and wholes else [None] * len(wholes)
        for storage, whole, address in zip(by_storage, wholes, addresses, strict=True):
            self._offloaded[storage] = whole, address
            storage.resize_(0)

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor's values, wherever they are now. They are valid until the next `restore`."""
        _, address = self._offloaded.get(tensor.untyped_storage(), (None, None))
        if address is None:
            return tensor.detach()
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start = address + int(tensor.storage_offset()) * tensor.itemsize
        parts = [part for _, part in self._host.parts(start, span * tensor.itemsize if tensor.numel() else 0)]
        whole = parts[0] if len(parts) == 1 else torch.cat([torch.empty(0, dtype=torch.uint8), *parts])
        return whole.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def restore(self) -> None:
        """The host does not wait: whatever uses the tensors, or overwrites their copies, is queued behind this."""
        while self._offloaded:
            storage, (whole, address) = self._offloaded.popitem()
            storage.resize_(len(whole))
            if address is not None:
                for place, part in self._host.parts(address, len(whole)):
                    whole[place].copy_(part, non_blocking=True)
        self._host.release()

    def _copy_to_host(self, sources: list[Tensor]) -> list[int]:
        device = sources[0].device
        addresses = self._host.reserve([len(each) for each in sources], pinned=device.type == "cuda")
        for source, address in zip(sources, addresses, strict=True):
            for place, part in self._host.parts(address, len(source)):
                part.copy_(source[place], non_blocking=True)
        if device.type == "cuda":  # the host may now read the copies, and any stream may reuse the device's memory
            torch.cuda.current_stream(device).synchronize()
        return addresses


class _HostMemory:
    """One range of addresses over many slabs. It keeps them, because pinning memory is slower than copying into it."""

    def __init__(self) -> None:
        self._slabs: list[Tensor] = []
        self._starts = [0]  # each slab's first address, and then the end of the last
        self._used = 0

    def reserve(self, sizes: list[int], *, pinned: bool) -> list[int]:
        addresses = []
        for size in sizes:
            addresses.append(self._used)
            self._used += size + -size % _ALIGNMENT
        while (missing := self._used - self._starts[-1]) > 0:
            size = min(LARGEST_SLAB, max(SMALLEST_SLAB, 1 << (missing.bit_length() - 1)))
            self._slabs.append(torch.empty(size, dtype=torch.uint8, pin_memory=pinned))
            self._starts.append(self._starts[-1] + size)
        return addresses

    def release(self) -> None:
        self._used = 0

    def parts(self, address: int, size: int) -> Iterator[tuple[slice, Tensor]]:
        """The pieces of slabs that hold those bytes, each with its place among them."""
        done = 0
        while done < size:
            index = bisect_right(self._starts, address + done) - 1
            part = self._slabs[index][address + done - self._starts[index] :][: size - done]
            yield slice(done, done + len(part)), part
            done += len(part)


def _all_bytes(view: Tensor) -> Tensor:
    """The whole storage behind a tensor."""
    count = view.untyped_storage().nbytes() // view.itemsize
    return view.detach().as_strided((count,), (1,), 0).view(torch.uint8)
