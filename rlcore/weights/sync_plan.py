"""Which rank sends which slice, in which bucket. Plain data, the same on every rank."""

from collections import defaultdict
from dataclasses import dataclass

from rlcore.core.bins import runs_within
from rlcore.core.layout import Layout
from rlcore.families.slice_map import Slice, SliceMap


@dataclass(frozen=True)
class Transfer:
    piece: Slice
    sender: int


Bucket = list[Transfer]


def plan_sync(slice_map: SliceMap, layout: Layout, bucket_numel: int) -> list[Bucket]:
    """Cover every element once. The slices of a Hugging Face tensor follow each other, so it can be put together."""
    replicas: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for rank in range(layout.world_size):
        at = layout.coordinates(rank)
        replicas[at.pp, at.tp, layout.expert_coordinates(at)].append(rank)
    holders: dict[Slice, list[int]] = defaultdict(list)
    for ranks in replicas.values():
        for piece in slice_map.held_at(layout, layout.coordinates(ranks[0])):
            holders[piece] += ranks
    transfers, sent = [], [0] * layout.world_size
    for whole in slice_map.in_order(list(holders)):
        for piece in whole.split(bucket_numel):
            sender = min(holders[whole], key=sent.__getitem__)  # spreads the work over the replicas
            transfers.append(Transfer(piece, sender))
            sent[sender] += piece.numel
    return runs_within(bucket_numel, transfers, lambda transfer: transfer.piece.numel)
