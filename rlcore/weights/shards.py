"""Where a rank's parameters lie in Megatron's global tensors, as its sharded state dict says.

`LocalShards` finds the slice map's regions in the parameters. `Shard` goes the other way, for checkpoints: the
distributed optimizer gives each DP rank a range of a flattened parameter, which may begin and end inside a row. Cut
into rectangular blocks, that range is saved and loaded without any collective.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from rlcore.families.slice_map import Region, Slice
from rlcore.formats.torch_dist import CHUNK_NUMEL, Place
from rlcore.layers.tensors import EMBEDDING, OUTPUT, Index, Shape
from rlcore.models.sharding import is_sharded

Select = Callable[[torch.nn.Parameter], Tensor]


class FlatRange(NamedTuple):
    """Values for a flattened parameter, from `start` on: its own, its master weights, or others in their place."""

    parameter: Tensor
    start: int
    values: Tensor


def whole_ranges(parameters: Iterable[Tensor]) -> list[FlatRange]:
    return [FlatRange(each, 0, each.detach().view(-1)) for each in parameters]


def _shape_only(parameter: Tensor) -> Tensor:
    return torch.empty_like(parameter, device="meta")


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
    """Views into the parameters as they are placed now. `select` can pick a same-shaped tensor, such as a gradient.

    A sharded parameter's views have no values.
    """

    def __init__(self, chunks: torch.nn.ModuleList, select: Select = Tensor.detach) -> None:
        self._shards: dict[tuple[str, Index], list[tuple[Tensor, ShardedTensor]]] = defaultdict(list)
        for parameter, shard in shards_of(chunks, lambda each: _shape_only(each) if is_sharded(each) else select(each)):
            self._shards[shard.key, shard.global_offset[: shard.prepend_axis_num]].append((parameter, shard))

    def view(self, piece: Slice) -> Tensor:
        return self.find(piece)[1]

    def locate(self, piece: Slice) -> tuple[Tensor, int]:
        """The parameter that holds the piece, and where the piece begins in it, when it is flattened."""
        parameter, view = self.find(piece)
        return parameter, int(view.storage_offset() - (0 if view.is_meta else parameter.storage_offset()))

    def find(self, piece: Slice) -> tuple[Tensor, Tensor]:
        """The parameter that holds the piece, and the view."""
        for parameter, shard in self._shards[piece.key, piece.index]:
            offsets = shard.global_offset[shard.prepend_axis_num :]
            axes = zip(piece.region, offsets, strict=True)
            index = tuple(slice(axis.start - offset, axis.stop - offset) for axis, offset in axes)
            if all(part.start >= 0 and part.stop <= size for part, size in zip(index, shard.local_shape, strict=True)):
                return parameter, shard.data[index]
        raise LookupError(f"the slice map gives this rank {piece}, but Megatron does not")


@dataclass(frozen=True)
class Shard:
    """Whole rows of a parameter that also follow each other in the global tensor."""

    place: Place
    start: int  # in the flattened parameter
    replica: tuple[int, ...]  # this rank's number among the PP, TP and DP ranks that hold the same

    def blocks(self, values: Tensor, start: int = 0) -> Iterator[tuple[Place, Tensor]]:
        """Views of those `values` that lie in this shard. They are the flattened parameter's, from `start` on."""
        shape, offset = tuple(map(len, self.place.region)), self.start - start
        position, stop = max(0, -offset), min(math.prod(shape), values.numel() - offset)
        while position < stop:
            region = next_block(shape, position, stop)
            numel = math.prod(map(len, region))
            own = tuple(axis[part.start : part.stop] for axis, part in zip(self.place.region, region, strict=True))
            block = values.view(-1)[offset + position : offset + position + numel]
            yield self.place._replace(region=own), block.view([len(axis) for axis in region])
            position += numel


def find_shards(chunks: torch.nn.ModuleList, vocab: int) -> dict[Tensor, list[Shard]]:
    """By parameter. Padded vocabulary rows are left out, because their number depends on TP."""
    found: dict[Tensor, list[Shard]] = {}
    for parameter, entry in shards_of(chunks, _shape_only):
        found.setdefault(parameter, []).append(_shard(entry, vocab))
    return found


def _shard(entry: Any, vocab: int) -> Shard:
    index, offsets = entry.global_offset[: entry.prepend_axis_num], entry.global_offset[entry.prepend_axis_num :]
    region = tuple(range(start, start + size) for start, size in zip(offsets, entry.local_shape, strict=True))
    whole = tuple(entry.global_shape)
    if entry.key in (EMBEDDING, OUTPUT):
        region, whole = (range(region[0].start, min(region[0].stop, vocab)), region[1]), (vocab, whole[1])
    return Shard(Place(entry.key, tuple(index), region, whole), entry.data.storage_offset(), entry.replica_id)


def next_block(shape: Shape, start: int, stop: int) -> Region:
    """The first block of the flat range from `start` to `stop`: whole rows, or else a part of one."""
    width = math.prod(shape[1:])
    row, column = divmod(start, width)
    if column or stop - start < width:
        return (range(row, row + 1), *next_block(shape[1:], column, min(width, column + stop - start)))
    rows = min((stop - start) // width, max(1, CHUNK_NUMEL // width))
    return (range(row, row + rows), *map(range, shape[1:]))
