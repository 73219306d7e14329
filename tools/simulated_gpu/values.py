"""The values of small integer and boolean GPU tensors, which are computed on the CPU beside the simulation.

They decide shapes: how many tokens an expert gets, or how long the sequences of an attention call are. Floating-point
tensors have no values, so `topk` stands in for a router, and spreads the tokens evenly.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map

_MOST_BYTES = 2**25
_DTYPES = (torch.bool, torch.int16, torch.int32, torch.int64)
_READ_ONLY_SHAPES = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero_")


class Values:
    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()  # so views share them

    def of(self, tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor, FakeTensor):
            return tensor
        flat = self._by_storage.get(tensor.untyped_storage())
        if flat is None or flat.dtype != tensor.dtype:
            return None
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def write(self, tensor: Tensor, values: Tensor | None) -> None:
        """None makes the tensor's whole storage unknown."""
        storage = tensor.untyped_storage()
        if values is None or not _is_followed(tensor):
            self._by_storage.pop(storage, None)
            return
        if self.of(tensor) is None:
            self._by_storage[storage] = torch.zeros(storage.nbytes() // tensor.itemsize, dtype=tensor.dtype)
        own = self.of(tensor)
        assert own is not None
        own.copy_(values)

    def follow(
        self, op: OpOverload, args: Any, kwargs: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        """After an operation that is not a view."""
        if op._opname == "topk":
            chosen = outputs[1]
            self.write(chosen, torch.arange(chosen.numel()).view(chosen.shape) % inputs[0].shape[-1])
            return
        results: Sequence[Tensor | None] = [None] * len(outputs)
        if outputs and all(map(_is_followed, outputs)) and "empty" not in op._opname:
            if op._opname in _READ_ONLY_SHAPES:
                args = (torch.empty(outputs[0].shape, dtype=outputs[0].dtype), *args[1:])
                inputs = []
            if all(self.of(each) is not None for each in inputs):
                results = tree_leaves(self.on_cpu(op, args, kwargs))
        for output, values in zip(outputs, results, strict=True):
            self.write(output, values)

    def on_cpu(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """A tensor without values counts as zeros."""

        def real(argument: Any) -> Any:
            if isinstance(argument, FakeTensor):
                values = self.of(argument)
                return torch.zeros((), dtype=argument.dtype).expand(argument.shape) if values is None else values
            return torch.device("cpu") if isinstance(argument, torch.device) else argument

        return op(*tree_map(real, args), **tree_map(real, kwargs))


def _is_followed(tensor: Tensor) -> bool:
    return tensor.dtype in _DTYPES and tensor.untyped_storage().nbytes() <= _MOST_BYTES
