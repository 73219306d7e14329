"""Finding the slice map's regions in a rank's parameters, through Megatron's sharded state dict."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from rlcore.families.slice_map import Slice
from rlcore.families.tensors import Index

Select = Callable[[torch.nn.Parameter], Tensor]


def shards_of(chunks: Any, select: Select) -> Iterator[tuple[Tensor, ShardedTensor]]:
    """Each parameter with each of its shards, whose data is a view of what `select` picks."""
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    for chunk in chunks:
        entries = chunk.sharded_state_dict(metadata=metadata)
        for name, parameter in chunk.named_parameters():
            entry, data = entries[name], select(parameter)
            if isinstance(entry, ShardedTensorFactory):  # gate and up: two distant regions of the global tensor
                yield from ((parameter, shard) for shard in replace(entry, data=data).build())
            else:
                yield parameter, replace(entry, data=data, dtype=data.dtype)


class LocalShards:
    """Views into the parameters as they are placed now. `select` can pick a same-shaped tensor, such as a gradient."""

    def __init__(self, chunks: torch.nn.ModuleList, select: Select = Tensor.detach) -> None:
        self._shards: dict[tuple[str, Index], list[tuple[Tensor, ShardedTensor]]] = defaultdict(list)
        for parameter, shard in shards_of(chunks, select):
            self._shards[shard.key, shard.global_offset[: shard.prepend_axis_num]].append((parameter, shard))

    def view(self, piece: Slice) -> Tensor:
        return self.find(piece)[1]

    def find(self, piece: Slice) -> tuple[Tensor, Tensor]:
        """The parameter that holds the piece, and the view."""
        for parameter, shard in self._shards[piece.key, piece.index]:
            offsets = shard.global_offset[shard.prepend_axis_num :]
            axes = zip(piece.region, offsets, strict=True)
            index = tuple(slice(axis.start - offset, axis.stop - offset) for axis, offset in axes)
            if all(part.start >= 0 and part.stop <= size for part, size in zip(index, shard.local_shape, strict=True)):
                return parameter, shard.data[index]
        raise LookupError(f"the slice map gives this rank {piece}, but Megatron does not")
