"""The weight sync: streaming the policy's weights out of any layout, in Hugging Face's names, from rank to rank.

Every rank goes through the rounds of the plan in order, and in each starts at most one send and one receive. The two
ends of a transfer have it in the same round, so they need no tags and cannot deadlock.
"""

import pickle
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.core.errors import OutOfSync
from rlcore.formats.stored_weights import Read
from rlcore.weights.fetching import Fetch, plan_fetch
from rlcore.weights.messages import Message
from rlcore.weights.streams import Needs, WeightStream
from rlcore.weights.sync_plan import Bucket, SyncPlan


class _Transfer(NamedTuple):
    message: Message
    buffer: Tensor


class _Arrival(NamedTuple):
    round: int
    message: Message
    intact: Tensor


class ShardingManager:
    """Carries out one rank's part of a plan. `group` has all senders and receivers, and all of them must build this.

    A sync only reads the trainer. It needs up to four buckets of extra memory: while one is on its way in each
    direction, the rank packs the next and loads the one before.
    """

    def __init__(self, plan: SyncPlan, group: dist.ProcessGroup, dtype: torch.dtype, device: torch.device) -> None:
        def message_of(bucket: Bucket | None) -> Message | None:
            return Message(bucket, dtype) if bucket and bucket.sender != bucket.receiver else None

        rounds = plan.rounds_of(group.rank())
        self._to_read = [each.outgoing.pieces if each.outgoing else [] for each in rounds]
        self._outgoing = [message_of(each.outgoing) for each in rounds]
        self._incoming = [message_of(each.incoming) for each in rounds]
        self._group, self._device, self._syncs = group, device, 0
        self._read: Read | None = None
        self._fetches: list[Fetch] = []  # of each round, for that `Read`; the first sync plans them
        if group.size() > 1:  # NCCL makes its communicator in the group's first call, which every rank must join
            group.allreduce([torch.zeros(1, device=device)]).wait()

    def stream(self, read: Read | None) -> WeightStream:
        """The slices that this rank needs, if any. All ranks must read to the end; only the trainer's have `read`."""
        self._syncs += 1
        if read is not self._read:
            self._read, self._fetches = read, []
        arrivals: list[_Arrival] = []
        for number, incoming, own in self._rounds(read):
            yield from own
            if incoming:
                message, buffer = incoming
                intact = yield from message.unpack(buffer, self._syncs)
                arrivals.append(_Arrival(number, message, intact))
        _check(arrivals)  # only now: it waits for the device, and no peer is left waiting for this rank

    def _rounds(self, read: Read | None) -> Iterator[tuple[int, _Transfer | None, WeightStream]]:
        """Starts each round, and then gives what the round before has brought, and what this one keeps on the rank."""
        rounds = zip(self._to_read, self._with_buffers(self._outgoing), self._with_buffers(self._incoming), strict=True)
        under_way: list[Any] = []
        arriving = None
        for number, (pieces, outgoing, incoming) in enumerate([*rounds, (None, None, None)]):
            own: WeightStream = iter(())
            if read and pieces is not None:
                if number == len(self._fetches):
                    self._fetches.append(plan_fetch(read, pieces))
                self._fetches[number]()
                if outgoing:
                    outgoing.message.pack(outgoing.buffer, read, self._syncs)
                else:
                    own = ((piece, read(piece)) for piece in pieces)
            started = self._start(outgoing, incoming)
            for work in under_way:
                work.wait()
            yield number - 1, arriving, own
            under_way, arriving = started, incoming

    def _with_buffers(self, messages: Sequence[Message | None]) -> list[_Transfer | None]:
        """The messages take turns in two buffers."""
        sizes = [message.nbytes for message in messages if message]
        memory = (torch.empty(max(sizes[turn::2]), dtype=torch.uint8, device=self._device) for turn in range(2))
        buffers = cycle(memory)
        return [_Transfer(message, next(buffers)[: message.nbytes]) if message else None for message in messages]

    def _start(self, outgoing: _Transfer | None, incoming: _Transfer | None) -> list[Any]:
        """On GPUs, as one batch. NCCL would otherwise finish one before it begins the other, and PyTorch would make a
        communicator for each pair of ranks. `batch_isend_irecv` does the same, but only within one world.
        """
        group, started = self._group, []
        is_batch = self._device.type == "cuda" and bool(outgoing or incoming)
        if is_batch:
            group._start_coalescing(self._device)
        if incoming:
            started.append(group.recv([incoming.buffer], incoming.message.bucket.sender, 0))
        if outgoing:
            started.append(group.send([outgoing.buffer], outgoing.message.bucket.receiver, 0))
        return [group._end_coalescing(self._device)] if is_batch else started


def _check(arrivals: list[_Arrival]) -> None:
    flags = torch.stack([arrival.intact for arrival in arrivals]).tolist() if arrivals else []
    for (number, message, _), intact in zip(arrivals, flags, strict=True):
        if not all(intact):
            raise OutOfSync(
                f"the weight sync corrupted a bucket in transit: the checksums of round {number} "
                + message.describe_damage(intact)
            )


def announced_needs(own: Needs | None, replica: range, group: dist.ProcessGroup, device: torch.device) -> list[Needs]:
    """The ranks of one replica tell the whole group what they need."""

    def broadcast(tensor: Tensor, root: int) -> Tensor:
        group.broadcast(tensor := tensor.to(device), root).wait()
        return tensor.cpu()

    def needs_of(root: int) -> Needs:
        data = bytearray(pickle.dumps(own if root == group.rank() else None))
        size = int(broadcast(torch.tensor([len(data)]), root))
        arrived = broadcast(torch.frombuffer(data.ljust(size), dtype=torch.uint8), root)
        needs: Needs = pickle.loads(arrived.numpy().data)
        return needs

    return [needs_of(root) for root in replica]
