"""Where a stretch of a rank's flattened parameter lies in Megatron's global tensors.

The distributed optimizer gives each DP rank such a stretch, which may begin and end inside a row. Cut into blocks,
it is saved and loaded without any collective.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlcore.families.slice_map import Region
from rlcore.families.tensors import EMBEDDING, OUTPUT, Shape
from rlcore.formats.torch_dist import Place
from rlcore.formats.torch_dist_writer import CHUNK_NUMEL
from rlcore.weights.local_shards import shards_of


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
            region = _next_block(shape, position, stop)
            numel = math.prod(map(len, region))
            own = tuple(axis[part.start : part.stop] for axis, part in zip(self.place.region, region, strict=True))
            block = values.view(-1)[offset + position : offset + position + numel]
            yield self.place._replace(region=own), block.view([len(axis) for axis in region])
            position += numel


def find_shards(chunks: torch.nn.ModuleList, vocab: int) -> dict[Tensor, list[Shard]]:
    """By parameter. Padded vocabulary rows are left out, because their number depends on TP."""
    found: dict[Tensor, list[Shard]] = {}
    for parameter, entry in shards_of(chunks, lambda parameter: torch.empty_like(parameter, device="meta")):
        found.setdefault(parameter, []).append(_shard(entry, vocab))
    return found


def _shard(entry: Any, vocab: int) -> Shard:
    index, offsets = entry.global_offset[: entry.prepend_axis_num], entry.global_offset[entry.prepend_axis_num :]
    region = tuple(range(start, start + size) for start, size in zip(offsets, entry.local_shape, strict=True))
    whole = tuple(entry.global_shape)
    if entry.key in (EMBEDDING, OUTPUT):
        region, whole = (range(region[0].start, min(region[0].stop, vocab)), region[1]), (vocab, whole[1])
    return Shard(Place(entry.key, tuple(index), region, whole), entry.data.storage_offset(), entry.replica_id)


def _next_block(shape: Shape, start: int, stop: int) -> Region:
    """The first block of the flat stretch from `start` to `stop`: whole rows, or else a part of one."""
    width = math.prod(shape[1:])
    row, column = divmod(start, width)
    if column or stop - start < width:
        return (range(row, row + 1), *_next_block(shape[1:], column, min(width, column + stop - start)))
    rows = min((stop - start) // width, max(1, CHUNK_NUMEL // width))
    return (range(row, row + rows), *map(range, shape[1:]))
