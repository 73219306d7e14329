"""The plan of a weight sync: which rank sends which slices to which, and in which round. It needs no process group.

A *route* is all that one rank sends to another. It is cut into buckets, and each bucket gets a round in which
neither rank has another to send or to receive. Every rank works out the size and the rounds of all routes, which is
little work, and lists the slices only for its own.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import torch

from rlcore.core.bins import runs_within
from rlcore.core.layout import Layout
from rlcore.families.slice_map import Region, Slice, SliceMap, numel_of, overlap
from rlcore.weights.streams import Needs

_SLICES_PER_BUCKET = 8  # larger slices are cut, so that all buckets of a route can be about equally full


class Bucket(NamedTuple):
    sender: int
    receiver: int  # the sender itself, for what a colocated rank already holds
    pieces: list[Slice]


class Round(NamedTuple):
    """One rank's part in it."""

    outgoing: Bucket | None = None
    incoming: Bucket | None = None


class Traffic(NamedTuple):
    """By rank. The bytes include what a colocated rank hands to itself, and the transfers do not."""

    sent: Counter[int]
    received: Counter[int]
    transfers: Counter[int]  # that it receives


class _Lot(NamedTuple):
    """Slices that the same ranks hold, and that reach each replica from one of those."""

    pieces: list[Slice]
    holders: frozenset[int]
    senders: list[int]  # by replica


@dataclass(slots=True)
class _Route:
    sender: int
    receiver: int
    lots: list[_Lot] = field(default_factory=list)
    nbytes: int = 0
    rounds: list[int] = field(default_factory=list)  # of its buckets


class SyncPlan:
    """The senders are the ranks of `layout`. The `receivers` form equal replicas, whose ranks have these `needs`."""

    def __init__(
        self,
        slice_map: SliceMap,
        layout: Layout,
        receivers: range,
        needs: Sequence[Needs],
        dtype: torch.dtype,
        bucket_bytes: int,
    ) -> None:
        self._receivers, self._needs, self._dtype = receivers, needs, dtype
        self._slice_bytes = bucket_bytes // _SLICES_PER_BUCKET
        self._routes: list[_Route] = []
        self.rounds = 0
        for lots in self._lots_by_section(slice_map, layout, bucket_bytes):
            routes = self._routes_of(lots)
            self._schedule(routes, max(1, bucket_bytes - self._slice_bytes), max(layout.world_size, len(receivers)))
            self._routes += routes

    def rounds_of(self, rank: int) -> list[Round]:
        """All ranks have the same number."""
        rounds = [Round()] * self.rounds
        for route in self._routes:
            if rank in (route.sender, route.receiver):
                for number, bucket in self._buckets(route):
                    outgoing, incoming = rounds[number]
                    rounds[number] = Round(
                        bucket if rank == route.sender else outgoing, bucket if rank == route.receiver else incoming
                    )
        return rounds

    def traffic(self) -> Traffic:
        traffic = Traffic(Counter(), Counter(), Counter())
        for route in self._routes:
            traffic.sent[route.sender] += route.nbytes
            traffic.received[route.receiver] += route.nbytes
            traffic.transfers[route.receiver] += len(route.rounds) * (route.sender != route.receiver)
        return traffic

    def _lots_by_section(self, slice_map: SliceMap, layout: Layout, bucket_bytes: int) -> list[list[_Lot]]:
        """A section ends before the next begins. The first has all tensors that no receiver must assemble."""
        assembled = frozenset[str]().union(*(own.assembled for own in self._needs))
        in_order = {name: math.prod(shape) for name, shape in slice_map.hf_shapes.items() if name in assembled}
        runs = runs_within(bucket_bytes // self._dtype.itemsize, in_order, in_order.__getitem__)
        section_of = {name: section for section, names in enumerate(runs, 1) for name in names}
        sections: list[list[_Lot]] = [[] for _ in range(len(runs) + 1)]
        for holders, pieces in _by_holders(slice_map, layout).items():
            for senders, share in _shares(pieces, holders, len(self._receivers) // len(self._needs)):
                by_section = defaultdict(list)
                for piece in share:
                    by_section[section_of.get(piece.hf_name, 0)].append(piece)
                for section, own in by_section.items():
                    sections[section].append(_Lot(own, frozenset(holders), senders))
        return sections

    def _routes_of(self, lots: list[_Lot]) -> list[_Route]:
        routes: dict[tuple[int, int], _Route] = {}
        for lot in lots:
            for place, nbytes in self._needed_bytes(lot).items():
                for receiver, holder in zip(self._receivers[place :: len(self._needs)], lot.senders, strict=True):
                    ends = receiver if receiver in lot.holders else holder, receiver
                    if not (route := routes.get(ends)):
                        route = routes[ends] = _Route(*ends)
                    route.lots.append(lot)
                    route.nbytes += nbytes
        return list(routes.values())

    def _needed_bytes(self, lot: _Lot) -> Counter[int]:
        """By a rank's place in its replica. Most slices are alike but for their names, so each case is done once."""
        regions_by_place = [own.regions for own in self._needs]
        cases = Counter(
            (piece.hf_region, self._itemsize(piece), tuple(own.get(piece.hf_name, ()) for own in regions_by_place))
            for piece in lot.pieces
        )
        nbytes = Counter[int]()
        for (held, itemsize, by_place), count in cases.items():
            for place, regions in enumerate(by_place):
                nbytes[place] += count * itemsize * sum(numel_of(overlap(held, region)) for region in regions)
        return +nbytes

    def _schedule(self, routes: list[_Route], room: int, ranks: int) -> None:
        """Each bucket takes the first round in which both its ranks are free. A bit stands for a round that is taken.

        Taking the routes by the distance between their ranks starts each receiver on another sender.
        """
        sends, receives = defaultdict[int, int](int), defaultdict[int, int](int)
        for route in sorted(routes, key=lambda route: (route.sender - route.receiver) % ranks):
            taken = before = sends[route.sender] | receives[route.receiver]
            for _ in range(-(-route.nbytes // room)):
                first_free = ~taken & (taken + 1)
                route.rounds.append(self.rounds + first_free.bit_length() - 1)
                taken |= first_free
            sends[route.sender] |= taken ^ before
            receives[route.receiver] |= taken ^ before
        self.rounds += max(sends.values(), default=0).bit_length()

    def _buckets(self, route: _Route) -> Iterator[tuple[int, Bucket]]:
        """With their rounds. A slice goes into the bucket in whose equal share of the route it begins."""
        needs = self._needs[self._receivers.index(route.receiver) % len(self._needs)]
        by_round, start = defaultdict(list), 0
        for piece in (piece for lot in route.lots for piece in lot.pieces):
            itemsize = self._itemsize(piece)
            for part in _needed_parts(piece, needs.regions.get(piece.hf_name, ()), self._slice_bytes // itemsize):
                by_round[route.rounds[start * len(route.rounds) // route.nbytes]].append(part)
                start += part.numel * itemsize
        return ((number, Bucket(route.sender, route.receiver, pieces)) for number, pieces in by_round.items())

    def _itemsize(self, piece: Slice) -> int:
        return piece.dtype_in(self._dtype).itemsize


def estimated_needs(slice_map: SliceMap, tp: int, ep: int) -> list[Needs]:
    """For planning without an engine. vLLM splits a family's layers as the trainer does, but never a KV head."""
    model, replica = slice_map.model, []
    keys_and_values = tuple(
        f"{own}.{end}" for own in (model.names.key, model.names.value) for end in ("weight", "bias")
    )
    layout, head_rows = Layout(tp, 1, (model.layers,), ep=ep, expert_tp=tp // ep), model.head_dim
    for rank in range(tp):
        regions = defaultdict[str, tuple[Region, ...]](tuple)
        for piece in slice_map.held_at(layout, layout.coordinates(rank)):
            rows, *columns = piece.hf_region
            if len(rows) < head_rows and piece.hf_name.endswith(keys_and_values):
                rows = range(first := rows.start // head_rows * head_rows, first + head_rows)
            regions[piece.hf_name] += ((rows, *columns),)
        replica.append(Needs(dict(regions)))
    return replica


def _by_holders(slice_map: SliceMap, layout: Layout) -> dict[tuple[int, ...], list[Slice]]:
    """Each slice once, under the ranks that hold it. Ranks that hold the same are asked together."""
    holders: dict[Slice, tuple[int, ...]] = {}
    for of_experts in (False, True):
        part = SliceMap(slice_map.model, [rule for rule in slice_map.rules if bool(rule.experts) == of_experts])
        alike = defaultdict[object, tuple[int, ...]](tuple)
        for rank in range(layout.world_size):
            at = layout.coordinates(rank)
            alike[at.pp, layout.expert_coordinates(at) if of_experts else at.tp] += (rank,)
        for ranks in alike.values():
            for piece in part.held_at(layout, layout.coordinates(ranks[0])):
                holders[piece] = holders.get(piece, ()) + ranks
    grouped = defaultdict(list)
    for piece in slice_map.in_order(list(holders)):
        grouped[holders[piece]].append(piece)
    return {tuple(sorted(ranks)): pieces for ranks, pieces in grouped.items()}


def _shares(pieces: list[Slice], holders: Sequence[int], replicas: int) -> Iterator[tuple[list[int], list[Slice]]]:
    """Cuts the slices into equal shares, each with its sender to each replica, so that all holders send equally much.

    The first holders serve the first replicas, which are their neighbours if the engines are colocated.
    """
    count = len(holders) // math.gcd(len(holders), replicas)
    total, start, numbered = sum(piece.numel for piece in pieces), 0, []
    for piece in pieces:
        numbered.append(((start + piece.numel // 2) * count // total, piece))
        start += piece.numel
    for share, own in groupby(numbered, key=lambda each: each[0]):
        turns = (replica * count + share for replica in range(replicas))
        yield [holders[turn * len(holders) // (replicas * count)] for turn in turns], [piece for _, piece in own]


def _needed_parts(piece: Slice, regions: Sequence[Region], max_numel: int) -> Iterator[Slice]:
    for region in regions:
        if all(common := overlap(piece.hf_region, region)):
            part = piece.narrowed(common)
            yield from part.split(max_numel) if part.numel > max_numel else [part]
