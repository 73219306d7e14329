"""Which rank sends which slice, in which bucket. Plain data, the same on every rank."""

from collections import defaultdict
from dataclasses import dataclass

from rlcore.core.layout import Coordinates, Layout
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import Slice, slices_of


@dataclass(frozen=True)
class Transfer:
    piece: Slice
    sender: int


Bucket = list[Transfer]


def plan_sync(model: Architecture, layout: Layout, bucket_numel: int) -> list[Bucket]:
    """Cover every element once. The slices of a Hugging Face tensor follow each other, so it can be put together."""
    holders: dict[Slice, list[int]] = defaultdict(list)
    for stage in range(layout.pp):
        for tp_rank in range(layout.tp):
            replicas = [layout.rank(Coordinates(tp_rank, stage, dp_rank)) for dp_rank in range(layout.dp)]
            for piece in slices_of(model, layout, tp_rank, stage):
                holders[piece] += replicas
    order = {name: place for place, name in enumerate(model.hf_shapes())}
    buckets: list[Bucket] = []
    room, sent = 0, [0] * layout.world_size
    for whole in sorted(holders, key=lambda piece: order[piece.hf_name]):
        for piece in whole.split(bucket_numel):
            if piece.numel > room:
                buckets.append([])
                room = bucket_numel
            sender = min(holders[whole], key=sent.__getitem__)  # spreads the work over the replicas
            buckets[-1].append(Transfer(piece, sender))
            sent[sender] += piece.numel
            room -= piece.numel
    return buckets
