"""TP beyond the KV heads: neighbouring ranks attend with the same keys and values.

No weight is held twice. Each of a KV head's ranks has its own query heads, and an equal part of the channels of that
head's key and value. After the projection, those ranks exchange their parts. So the optimizer, the gradient's norm
and checkpoints see weights that are split like any others.

Megatron's own attention cuts the fused weight without regard to heads, and so gathers the queries too, over all of TP.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from rlcore.layers.softmax_attention.kind import SoftmaxAttention


@dataclass(frozen=True)
class ReplicatedHead:
    """This rank's KV head."""

    kind: SoftmaxAttention
    tp_group: Any

    def completed(self, projection: Tensor) -> Tensor:
        """From this rank's part of the projection to [tokens, channels]: its queries, the key and the value."""
        queries, *parts = self._widths
        query, own = projection.flatten(1).split([queries, sum(parts)], 1)
        # An all-to-all that skips the other heads' ranks needs no process group of its own.
        head = self.tp_group.rank() // self._ranks
        sizes = [int(rank // self._ranks == head) for rank in range(self.tp_group.size())]
        by_rank = tensor_parallel.all_to_all(self.tp_group, own.expand(self._ranks, -1, -1), sizes, sizes)
        key_and_value = by_rank.unflatten(2, (2, -1)).permute(1, 2, 0, 3).flatten(1)
        return torch.cat([query, key_and_value], 1)

    def sharded(self, entry: ShardedTensor) -> ShardedTensorFactory:
        """Megatron takes the projection's weight or bias for one run of the global tensor's rows, but it is three."""
        return ShardedTensorFactory(entry.key, entry.data, partial(self._shards, entry), torch.cat, entry.replica_id)

    def _shards(self, entry: ShardedTensor, key: str, data: Tensor, replica: Any, _: None) -> list[ShardedTensor]:
        head, place = divmod(self.tp_group.rank(), self._ranks)
        start, shards = head * self._ranks * len(data), []
        like = replace(entry.without_data(), key=key, dtype=data.dtype, replica_id=replica, axis_fragmentations=None)
        for rows in data.split(self._widths):
            offset = list(entry.global_offset)
            offset[entry.prepend_axis_num] = start + place * len(rows)
            shards.append(replace(like, data=rows, local_shape=tuple(rows.shape), global_offset=tuple(offset)))
            start += self._ranks * len(rows)
        return shards

    @property
    def _ranks(self) -> int:
        return int(self.tp_group.size()) // self.kind.kv_heads

    @property
    def _widths(self) -> list[int]:
        """This rank's channels of the queries, of the key and of the value."""
        kind, part = self.kind, self.kind.head_dim // self._ranks
        return [kind.heads // self.tp_group.size() * (1 + kind.gated) * kind.head_dim, part, part]
