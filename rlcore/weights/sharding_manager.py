"""Streaming the policy's weights out of any layout, in Hugging Face's names, from rank to rank."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.core.layout import Layout
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import Slice, as_index
from rlcore.weights.local_shards import LocalShards
from rlcore.weights.sync_plan import Bucket, plan_sync


class ShardingManager:
    """Plans once. A stream only reads the trainer, and needs one bucket of extra memory."""

    def __init__(
        self, model: Architecture, layout: Layout, dtype: torch.dtype, device: torch.device, bucket_bytes: int
    ) -> None:
        self._buckets = plan_sync(model, layout, bucket_bytes // dtype.itemsize)
        self._dtype, self._device = dtype, device

    def stream(self, shards: LocalShards) -> Iterator[tuple[Slice, Tensor]]:
        """Every rank gets every slice, and must read to the end. A tensor is valid until the next is taken."""
        if dist.get_world_size() == 1:
            yield from ((sent.piece, shards.view(sent.piece)) for bucket in self._buckets for sent in bucket)
            return
        largest = max(sum(sent.piece.numel for sent in bucket) for bucket in self._buckets)
        buffer = torch.empty(largest, dtype=self._dtype, device=self._device)
        for bucket in self._buckets:
            yield from _exchange(bucket, shards, buffer)


def _exchange(bucket: Bucket, shards: LocalShards, buffer: Tensor) -> list[tuple[Slice, Tensor]]:
    """Each sender fills its own stretch of the buffer and broadcasts it."""
    by_sender: dict[int, list[Slice]] = defaultdict(list)
    for sent in bucket:
        by_sender[sent.sender].append(sent.piece)
    places, broadcasts, end = {}, [], 0
    for sender, pieces in by_sender.items():
        start = end
        for piece in pieces:
            places[piece] = buffer[end : end + piece.numel].view(piece.shape)
            end += piece.numel
            if sender == dist.get_rank():
                places[piece].copy_(shards.view(piece))
        broadcasts.append(dist.broadcast(buffer[start:end], src=sender, async_op=True))
    for broadcast in broadcasts:
        broadcast.wait()
    return [(sent.piece, places[sent.piece]) for sent in bucket]


def whole_tensors(
    stream: Iterable[tuple[Slice, Tensor]], model: Architecture, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Put a stream's slices together into Hugging Face tensors on the CPU, one at a time."""
    shapes = model.hf_shapes()
    for name, pieces in groupby(stream, key=lambda item: item[0].hf_name):
        whole = torch.empty(shapes[name], dtype=dtype)
        for piece, values in pieces:
            whole[as_index(piece.hf_region)].copy_(values)
        yield name, whole
