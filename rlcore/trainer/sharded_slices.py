"""Reading slices of sharded parameters or of their gradients, from the ranks that hold their parts."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.families.slice_map import Slice
from rlcore.layers.tensors import Shape
from rlcore.trainer.sharded_parameters import ShardedParameters, Unit
from rlcore.weights.shards import LocalShards, next_block


class _Span(NamedTuple):
    """Where a slice lies in a unit's flat parameter. An engine's rank may want only some columns, which leaves gaps."""

    unit: int  # its number, which is the same on all ranks that share it
    start: int
    shape: Shape
    strides: tuple[int, ...]

    def position(self, index: Iterable[int]) -> int:
        return self.start + sum(map(operator.mul, index, self.strides))

    def count_before(self, position: int) -> int:
        """Of the slice's elements, those that lie before this position in the flat parameter."""
        count, rest = 0, max(0, position - self.start)
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            steps, rest = divmod(rest, stride)
            count += min(steps, size) * math.prod(self.shape[axis + 1 :])
            if steps >= size:
                break
        return count


class ShardedSlices:
    """A rank receives only the slices that it asks for, straight from their holders' memory. No layer is gathered."""

    def __init__(self, sharded: ShardedParameters, shards: LocalShards, select: Callable[[Unit], Tensor]) -> None:
        self._sharded, self._shards = sharded, shards
        self._own = [select(unit) for unit in sharded.units]
        self._numbers = {unit: number for number, unit in enumerate(sharded.units)}
        self._fetched: dict[Slice, Tensor] = {}

    def fetch(self, pieces: Sequence[Slice]) -> None:
        """Every rank calls it, each with its own pieces. They take the place of those that it fetched before."""
        self._fetched = {}
        spans = {piece: span for piece in pieces if (span := self._span(piece))}
        for group in dict.fromkeys(unit.group for unit in self._sharded.units if unit.is_spread):
            self._exchange(group, {piece: span for piece, span in spans.items() if self._group_of(span) is group})

    def read(self, piece: Slice) -> Tensor:
        if (span := self._span(piece)) is None:  # of an adapter, or of a fixed tensor
            return self._shards.view(piece)
        if self._group_of(span).size() == 1:
            return self._own[span.unit][span.start :].as_strided(span.shape, span.strides)
        if piece not in self._fetched:
            raise LookupError(f"{piece.hf_name} is sharded, and this rank has not fetched it")
        return self._fetched[piece]

    def _span(self, piece: Slice) -> _Span | None:
        parameter, offset = self._shards.locate(piece)
        if (unit := self._sharded.unit_of.get(parameter)) is None:
            return None
        return _Span(
            self._numbers[unit], unit.starts[parameter] + offset, piece.shape, self._shards.view(piece).stride()
        )

    def _group_of(self, span: _Span) -> Any:
        return self._sharded.units[span.unit].group

    def _exchange(self, group: Any, spans: dict[Slice, _Span]) -> None:
        wanted: list[Any] = [None] * group.size()
        dist.all_gather_object(wanted, list(spans.values()), group=group)
        rank, transfers = group.rank(), []
        for peer in (peer for peer in range(group.size()) if peer != rank):
            places = ((span, place) for span in wanted[peer] for holder, place in self._parts(span) if holder == rank)
            parts = (self._own_part(span, place, rank) for span, place in places)
            transfers += [dist.P2POp(dist.isend, part, group=group, group_peer=peer) for part in parts]
        for piece, span in spans.items():
            values = self._own[span.unit].new_empty(piece.numel)
            self._fetched[piece] = values.view(piece.shape)
            for holder, place in self._parts(span):
                if holder == rank:
                    values[place].copy_(self._own_part(span, place, rank))
                else:
                    transfers.append(dist.P2POp(dist.irecv, values[place], group=group, group_peer=holder))
        for work in dist.batch_isend_irecv(transfers) if transfers else []:
            work.wait()

    def _parts(self, span: _Span) -> Iterator[tuple[int, slice]]:
        """Each rank that holds some of the span, and its part's place in the flattened slice."""
        size, last = len(self._own[span.unit]), span.position(length - 1 for length in span.shape)
        for holder in range(span.start // size, last // size + 1):
            start, stop = span.count_before(holder * size), span.count_before((holder + 1) * size)
            if start < stop:
                yield holder, slice(start, stop)

    def _own_part(self, span: _Span, place: slice, rank: int) -> Tensor:
        """Flat, and without gaps. It may begin and end inside a row."""
        own, blocks, done = self._own[span.unit], [], place.start
        while done < place.stop:
            block = next_block(span.shape, done, place.stop)
            start = span.position(axis.start for axis in block) - rank * len(own)
            blocks.append(own[start:].as_strided([len(axis) for axis in block], span.strides).flatten())
            done += len(blocks[-1])
        return torch.cat(blocks) if len(blocks) > 1 else blocks[0].contiguous()
