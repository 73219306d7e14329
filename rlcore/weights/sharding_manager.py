"""The weight sync: streaming the policy's weights out of any layout, in Hugging Face's names, from rank to rank."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.core.bins import runs_within
from rlcore.core.layout import Layout
from rlcore.families.slice_map import Slice, SliceMap
from rlcore.formats.stored_weights import Read
from rlcore.weights.fetching import prepare_to_read
from rlcore.weights.streams import WeightStream


@dataclass(frozen=True)
class Transfer:
    piece: Slice
    sender: int


Bucket = list[Transfer]


def plan_sync(slice_map: SliceMap, layout: Layout, bucket_numel: int) -> list[Bucket]:
    """Which rank sends which slice, in which bucket. Every rank makes the same plan.

    It covers each element once. The slices of a Hugging Face tensor follow each other, so it can be put together.
    """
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
    same_dtype = groupby(transfers, key=lambda transfer: transfer.piece.is_fixed)
    return [bucket for _, own in same_dtype for bucket in runs_within(bucket_numel, own, lambda sent: sent.piece.numel)]


class ShardingManager:
    """Plans once. A sync only reads the trainer, and needs one bucket of extra memory.

    Within a bucket, each sender has one span of the buffer. A rank of the receiving world fills that span and
    broadcasts it: the sender itself, or else the engine rank to which it sends over the bridge, the process
    group that spans the trainer and separate engines.
    """

    def __init__(
        self, slice_map: SliceMap, layout: Layout, dtype: torch.dtype, device: torch.device, bucket_bytes: int
    ) -> None:
        self._buckets = plan_sync(slice_map, layout, bucket_bytes // dtype.itemsize)
        self._dtype, self._device, self._trainers = dtype, device, layout.world_size

    def stream(self, read: Read) -> WeightStream:
        """Among the trainer's ranks. Each gets every slice, and must read to the end."""
        if self._trainers == 1:
            yield from ((sent.piece, read(sent.piece)) for bucket in self._buckets for sent in bucket)
            return
        for bucket, spans, places in self._laid_out():
            _fill_own(bucket, places, read)
            _wait([dist.broadcast(span, src=sender, async_op=True) for sender, span in spans.items()])
            yield from ((sent.piece, places[sent.piece]) for sent in bucket)

    def send(self, read: Read, bridge: Any) -> None:
        """On the trainer's ranks, while separate engines `receive`."""
        rank = dist.get_rank()
        relay = self._trainers + rank % (bridge.size() - self._trainers)
        for bucket, spans, places in self._laid_out():
            _fill_own(bucket, places, read)
            if rank in spans:
                bridge.send([spans[rank]], relay, 0).wait()

    def receive(self, bridge: Any) -> WeightStream:
        rank, engines = dist.get_rank(), dist.get_world_size()
        for bucket, spans, places in self._laid_out():
            _wait([bridge.recv([part], sender, 0) for sender, part in spans.items() if sender % engines == rank])
            if engines > 1:
                _wait([dist.broadcast(part, src=sender % engines, async_op=True) for sender, part in spans.items()])
            yield from ((sent.piece, places[sent.piece]) for sent in bucket)

    def _laid_out(self) -> Iterator[tuple[Bucket, dict[int, Tensor], dict[Slice, Tensor]]]:
        """Each bucket with its senders' spans and its slices' places, in one buffer that all buckets share."""
        dtypes = [bucket[0].piece.dtype_in(self._dtype) for bucket in self._buckets]
        counts = [sum(sent.piece.numel for sent in bucket) for bucket in self._buckets]
        sizes = [count * dtype.itemsize for count, dtype in zip(counts, dtypes, strict=True)]
        memory = torch.empty(max(sizes), dtype=torch.uint8, device=self._device)
        for bucket, dtype, size in zip(self._buckets, dtypes, sizes, strict=True):
            buffer = memory[:size].view(dtype)
            by_sender: dict[int, list[Slice]] = defaultdict(list)
            for sent in bucket:
                by_sender[sent.sender].append(sent.piece)
            spans, places, end = {}, {}, 0
            for sender, pieces in by_sender.items():
                start = end
                for piece in pieces:
                    places[piece] = buffer[end : end + piece.numel].view(piece.shape)
                    end += piece.numel
                spans[sender] = buffer[start:end]
            yield bucket, spans, places


def _fill_own(bucket: Bucket, places: dict[Slice, Tensor], read: Read) -> None:
    own = [sent.piece for sent in bucket if sent.sender == dist.get_rank()]
    prepare_to_read(read, own)
    for piece in own:
        places[piece].copy_(read(piece))


def _wait(transfers: list[Any]) -> None:
    for transfer in transfers:
        transfer.wait()
