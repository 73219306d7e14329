"""Reading slices of sharded parameters or of their gradients, from the ranks that hold their parts."""

import math
import operator
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.families.slice_map import Slice
from rlcore.layers.tensors import Shape
from rlcore.trainer.sharded_parameters import ShardedParameters, Unit
from rlcore.weights.fetching import Fetch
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


class _Exchange(NamedTuple):
    """One all-to-all, in which each rank gets the parts of its slices from their holders."""

    group: Any
    blocks: list[Tensor]  # views of what this rank sends, peer after peer
    sent: list[int]  # elements, by peer
    received: list[int]
    arriving: list[tuple[Slice, int]]  # the slice and the size of each part, holder after holder

    def run(self, like: Tensor) -> dict[Slice, Tensor]:
        outgoing = torch.cat([like[:0], *(block.flatten() for block in self.blocks)])
        incoming = like.new_empty(sum(self.received))
        dist.all_to_all_single(incoming, outgoing, self.received, self.sent, group=self.group)
        parts = defaultdict(list)
        for (piece, _), part in zip(self.arriving, incoming.split([size for _, size in self.arriving]), strict=True):
            parts[piece].append(part)
        return {piece: (torch.cat(own) if len(own) > 1 else own[0]).view(piece.shape) for piece, own in parts.items()}


class ShardedSlices:
    """A rank receives only the slices that it asks for, straight from their holders' memory. No layer is gathered."""

    def __init__(self, sharded: ShardedParameters, shards: LocalShards, select: Callable[[Unit], Tensor]) -> None:
        self._sharded, self._shards = sharded, shards
        self._own = [select(unit) for unit in sharded.units]
        self._numbers = {unit: number for number, unit in enumerate(sharded.units)}
        self._fetched: dict[Slice, Tensor] = {}

    def plan_fetch(self, pieces: Sequence[Slice]) -> Fetch:
        """Every rank calls this, and then the result. Its pieces take the place of those that it fetched before."""
        spans = {piece: span for piece in pieces if (span := self._span(piece))}
        exchanges = [
            self._plan_exchange(group, {piece: span for piece, span in spans.items() if self._group_of(span) is group})
            for group in dict.fromkeys(unit.group for unit in self._sharded.units if unit.is_spread)
        ]

        def fetch() -> None:
            self._fetched = {}
            for exchange in exchanges:
                self._fetched |= exchange.run(self._own[0])

        return fetch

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

    def _plan_exchange(self, group: Any, spans: dict[Slice, _Span]) -> _Exchange:
        """A holder learns only of the parts that it must send, so no rank's work grows with the group."""
        wanted: list[list[tuple[_Span, slice]]] = [[] for _ in range(group.size())]
        owners: list[list[Slice]] = [[] for _ in wanted]
        for piece, span in spans.items():
            for holder, place in self._parts(span):
                wanted[holder].append((span, place))
                owners[holder].append(piece)
        asked = _objects_exchanged(wanted, group, self._own[0].device)
        blocks = [block for own in asked for part in own for block in self._own_blocks(*part, group.rank())]
        sent, received = ([[place.stop - place.start for _, place in own] for own in each] for each in (asked, wanted))
        arriving = list(zip(chain(*owners), chain(*received), strict=True))
        return _Exchange(group, blocks, list(map(sum, sent)), list(map(sum, received)), arriving)

    def _parts(self, span: _Span) -> Iterator[tuple[int, slice]]:
        """Each rank that holds some of the span, and its part's place in the flattened slice."""
        size, last = len(self._own[span.unit]), span.position(length - 1 for length in span.shape)
        for holder in range(span.start // size, last // size + 1):
            start, stop = span.count_before(holder * size), span.count_before((holder + 1) * size)
            if start < stop:
                yield holder, slice(start, stop)

    def _own_blocks(self, span: _Span, place: slice, rank: int) -> Iterator[Tensor]:
        """Views of this rank's part of the span, which may begin and end inside a row."""
        own, done = self._own[span.unit], place.start
        while done < place.stop:
            block = next_block(span.shape, done, place.stop)
            start = span.position(axis.start for axis in block) - rank * len(own)
            yield own[start:].as_strided([len(axis) for axis in block], span.strides)
            done += math.prod(map(len, block))


def _objects_exchanged(by_peer: list[Any], group: Any, device: torch.device) -> list[Any]:
    """An all-to-all of Python objects, which PyTorch lacks."""
    pickles = [pickle.dumps(each) for each in by_peer]
    sizes = [len(each) for each in pickles]
    counts = torch.tensor([sizes, sizes], device=device)
    dist.all_to_all_single(counts[1], counts[0], group=group)
    arriving = counts[1].tolist()
    sent = torch.frombuffer(bytearray().join(pickles), dtype=torch.uint8).to(device)
    dist.all_to_all_single(received := sent.new_empty(sum(arriving)), sent, arriving, sizes, group=group)
    return [pickle.loads(each.numpy().data) for each in received.cpu().split(arriving)]
