"""Moving the trainer's memory off its device while a colocated engine generates."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """It empties the storages and leaves the tensors, so every view into them is valid again after `restore`."""

    def __init__(self) -> None:
        self._away: dict[UntypedStorage, tuple[int, Tensor | None]] = {}

    def move(self, tensors: Iterable[Tensor], *, keep_values: bool = True) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if size := storage.nbytes():  # else another view of it has come before
                copy = None
                if keep_values:
                    copy = torch.empty(size, dtype=torch.uint8, pin_memory=storage.device.type == "cuda")
                    copy.untyped_storage().copy_(storage)
                self._away[storage] = size, copy
                storage.resize_(0)

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor's values, wherever they are now."""
        _, copy = self._away.get(tensor.untyped_storage(), (0, None))
        if copy is None:
            return tensor.detach()
        return copy.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def restore(self) -> None:
        while self._away:
            storage, (size, copy) = self._away.popitem()
            storage.resize_(size)
            if copy is not None:
                storage.copy_(copy.untyped_storage())
