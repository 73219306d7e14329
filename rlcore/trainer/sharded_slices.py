"""Reading slices of sharded parameters or of their gradients, from the ranks that hold their parts."""

import math
import operator
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    """Each rank gets the parts of its slices in one message from each of their holders."""

    group: Any
    outgoing: list[tuple[list[Tensor], list[int]]]  # views of a message's blocks, and all peers that want just those
    incoming: dict[int, list[tuple[Slice, int]]]  # by holder: the slice and the size of each part

    def run(self, like: Tensor) -> dict[Slice, Tensor]:
        group, rank, transfers, messages = self.group, self.group.rank(), [], {}
        for blocks, peers in self.outgoing:
            message = _joined([block.flatten() for block in blocks]).contiguous()
            transfers += [dist.P2POp(dist.isend, message, group=group, group_peer=to) for to in peers if to != rank]
            if rank in peers:
                messages[rank] = message
        for holder in (holder for holder in self.incoming if holder != rank):
            messages[holder] = like.new_empty(sum(size for _, size in self.incoming[holder]))
            transfers.append(dist.P2POp(dist.irecv, messages[holder], group=group, group_peer=holder))
        for work in dist.batch_isend_irecv(transfers) if transfers else []:
            work.wait()
        parts = defaultdict(list)
        for holder, own in sorted(self.incoming.items()):
            for (piece, _), part in zip(own, messages[holder].split([size for _, size in own]), strict=True):
                parts[piece].append(part)
        return {piece: _joined(own).view(piece.shape) for piece, own in parts.items()}


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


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
        wanted: list[list[tuple[_Span, range]]] = [[] for _ in range(group.size())]
        incoming, peers_by_wish = defaultdict(list), defaultdict(list)
        for piece, span in spans.items():
            for holder, place in self._parts(span):
                wanted[holder].append((span, place))
                incoming[holder].append((piece, len(place)))
        for peer, wish in enumerate(objects_exchanged(wanted, group, self._own[0].device)):
            peers_by_wish[tuple(wish)].append(peer)  # the ranks of different replicas often want the same
        outgoing = [
            ([block for span, place in wish for block in self._own_blocks(span, place, group.rank())], peers)
            for wish, peers in peers_by_wish.items()
            if wish
        ]
        return _Exchange(group, outgoing, dict(incoming))

    def _parts(self, span: _Span) -> Iterator[tuple[int, range]]:
        """Each rank that holds some of the span, and its part's place in the flattened slice."""
        size, last = len(self._own[span.unit]), span.position(length - 1 for length in span.shape)
        for holder in range(span.start // size, last // size + 1):
            start, stop = span.count_before(holder * size), span.count_before((holder + 1) * size)
            if start < stop:
                yield holder, range(start, stop)

    def _own_blocks(self, span: _Span, place: range, rank: int) -> Iterator[Tensor]:
        """Views of this rank's part of the span, which may begin and end inside a row."""
        own, done = self._own[span.unit], place.start
        while done < place.stop:
            block = next_block(span.shape, done, place.stop)
            start = span.position(axis.start for axis in block) - rank * len(own)
            yield own[start:].as_strided([len(axis) for axis in block], span.strides)
            done += math.prod(map(len, block))


def objects_exchanged(by_peer: list[Any], group: Any, device: torch.device) -> list[Any]:
    """An all-to-all of Python objects, which PyTorch lacks."""
    pickles = [pickle.dumps(each) for each in by_peer]
    sizes = [len(each) for each in pickles]
    counts = torch.tensor([sizes, sizes], device=device)
    dist.all_to_all_single(counts[1], counts[0], group=group)
    arriving = counts[1].tolist()
    sent = torch.frombuffer(bytearray().join(pickles), dtype=torch.uint8).to(device)
    dist.all_to_all_single(received := sent.new_empty(sum(arriving)), sent, arriving, sizes, group=group)
    return [pickle.loads(each.numpy().data) for each in received.cpu().split(arriving)]
