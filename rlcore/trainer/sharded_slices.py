"""Reading slices of sharded parameters or of their gradients, from the ranks that hold their parts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from rlcore.families.slice_map import Slice
from rlcore.trainer.sharded_parameters import ShardedParameters, Unit
from rlcore.weights.shards import LocalShards


class _Span(NamedTuple):
    """Where a slice lies in a unit's flat parameter."""

    unit: int  # its number, which is the same on all ranks that share it
    start: int
    stop: int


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
            return self._own[span.unit][span.start : span.stop].view(piece.shape)
        if piece not in self._fetched:
            raise LookupError(f"{piece.hf_name} is sharded, and this rank has not fetched it")
        return self._fetched[piece]

    def _span(self, piece: Slice) -> _Span | None:
        parameter, offset = self._shards.locate(piece)
        if (unit := self._sharded.unit_of.get(parameter)) is None:
            return None
        start = unit.starts[parameter] + offset
        return _Span(self._numbers[unit], start, start + piece.numel)

    def _group_of(self, span: _Span) -> Any:
        return self._sharded.units[span.unit].group

    def _exchange(self, group: Any, spans: dict[Slice, _Span]) -> None:
        wanted: list[Any] = [None] * group.size()
        dist.all_gather_object(wanted, list(spans.values()), group=group)
        rank, transfers = group.rank(), []
        for peer in (peer for peer in range(group.size()) if peer != rank):
            parts = (part for span in wanted[peer] for holder, _, part in self._parts(span) if holder == rank)
            transfers += [dist.P2POp(dist.isend, part, group=group, group_peer=peer) for part in parts]
        for piece, span in spans.items():
            values = self._own[span.unit].new_empty(piece.numel)
            self._fetched[piece] = values.view(piece.shape)
            for holder, place, part in self._parts(span):
                if holder == rank:
                    values[place].copy_(part)
                else:
                    transfers.append(dist.P2POp(dist.irecv, values[place], group=group, group_peer=holder))
        for work in dist.batch_isend_irecv(transfers) if transfers else []:
            work.wait()

    def _parts(self, span: _Span) -> Iterator[tuple[int, slice, Tensor]]:
        """Each rank that holds some of the span, its part's place in the span, and that part if this rank is it."""
        own = self._own[span.unit]
        for holder in range(span.start // len(own), -(-span.stop // len(own))):
            first = holder * len(own)
            start, stop = max(span.start, first), min(span.stop, first + len(own))
            yield holder, slice(start - span.start, stop - span.start), own[start - first : stop - first]
