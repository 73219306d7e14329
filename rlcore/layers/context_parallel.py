"""Context parallelism: several ranks share the tokens of one pack.

Most of a model treats each token alone, and so runs on a rank's own tokens unchanged. A mixer needs the others too:

- Attention gathers the keys and values of the whole pack, and computes only the rank's own queries. That works for any
  number of heads. The gathered tensors are freed at once, and gathered again for the backward pass.
- A recurrent layer trades its own tokens of all heads for all tokens of some heads, and trades back afterwards.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.core.devices import on_device
from rlcore.core.forest import Forest, Indices
from rlcore.kernels.cases import Scoring
from rlcore.kernels.passes import Passes, passes_for

BLOCK = 128  # tokens that stay together: the largest tile of the attention's kernels


def deal_tokens(forest: Forest, ranks: int) -> Indices:
    """[ranks, tokens]: each rank's places in the pack, in rising order. `ranks` must divide the pack's length.

    A token's attention costs more the later it comes in its sequence. So the pack is dealt out in rounds of one block
    for each rank, and the costliest block of a round goes to the rank with the least work so far.
    """
    each = len(forest) // ranks
    block, work, rounds = min(BLOCK, -(-each // 2)), np.zeros(ranks, np.int64), []
    for start in range(0, len(forest), block * ranks):
        blocks = np.arange(start, min(start + block * ranks, len(forest))).reshape(ranks, -1)
        costs = forest.positions[blocks].sum(1)
        chosen = np.argsort(-costs, kind="stable")[np.argsort(np.argsort(work, kind="stable"))]
        work += costs[chosen]
        rounds.append(blocks[chosen])
    return np.hstack(rounds)


class ContextSplit:
    """Which tokens of a pack this rank has, and its exchanges with the ranks that have the others.

    Every method must be called by all ranks of the group. Without a group, the rank has the whole pack.
    """

    def __init__(self, forest: Forest, device: torch.device, group: Any = None) -> None:
        self._group, self._forest = group, forest
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        if self.size > 1:
            dealt = deal_tokens(forest, self.size)
            self._forest = forest.with_queries(dealt[self.rank])
            self._by_rank = on_device(dealt.ravel(), device)
            self._in_pack_order = on_device(np.argsort(dealt.ravel()), device)

    @property
    def places(self) -> Indices:
        """Those of this rank's tokens in the pack."""
        return self._forest.queries

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, passes: Passes | None = None
    ) -> Tensor:
        """Each of this rank's tokens attends to its ancestors, wherever they are. All tensors have its own tokens."""
        attend = (passes or passes_for(query)).attend
        if self.size == 1:
            return attend(query, key, value, self._forest, scoring)
        whole = _Gather.apply(key, self), _Gather.apply(value, self)
        output: Tensor = _GatherAgain.apply(attend(query, *whole, self._forest, scoring), self, key, value, *whole)
        for each in whole:
            each.untyped_storage().resize_(0)
        return output

    def split_channels(self, own: Tensor) -> Tensor:
        """From [own tokens, ..., channels] to [all tokens, ..., this rank's part of the channels]."""
        if self.size == 1:
            return own
        parts = _Exchange.apply(own.unflatten(-1, (self.size, -1)).movedim(-2, 0), self._group)
        return parts.flatten(0, 1).index_select(0, self._in_pack_order)

    def split_tokens(self, part: Tensor) -> Tensor:
        """The inverse of `split_channels`."""
        if self.size == 1:
            return part
        return self._to_owners(part).movedim(0, -2).flatten(-2)

    def own_rows(self, weight: Tensor) -> Tensor:
        """The part of a weight, along its first axis, that goes with this rank's part of the channels."""
        return weight if self.size == 1 else weight.chunk(self.size)[self.rank]

    @torch.no_grad()
    def gathered(self, own: Tensor, out: Tensor | None = None) -> Tensor:
        """From [own tokens, ...] to [all tokens, ...], without a gradient."""
        if self.size == 1:
            return own
        by_rank = own.new_empty((self.size * len(own), *own.shape[1:]))
        dist.all_gather_into_tensor(by_rank, own.contiguous(), group=self._group)
        return torch.index_select(by_rank, 0, self._in_pack_order, out=out)

    def summed(self, own: Tensor) -> Tensor:
        """The sum over the ranks, for a result from which each of them then computes the same loss."""
        return own if self.size == 1 else _Sum.apply(own, self._group)

    def _to_owners(self, whole: Tensor) -> Tensor:
        """From [all tokens, ...] to [ranks, own tokens, ...]: what each rank had for this rank's tokens."""
        return _Exchange.apply(whole.index_select(0, self._by_rank).unflatten(0, (self.size, -1)), self._group)


class _Exchange(torch.autograd.Function):
    """Rank i's part j becomes rank j's part i."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group, received = group, parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grad, ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        dist.all_reduce(total := own.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, split: ContextSplit) -> Tensor:
        ctx.split = split
        return split.gathered(own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # A reduce-scatter would send as much, and round a bf16 sum once for each rank.
        return ctx.split._to_owners(grad).sum(0), None


class _GatherAgain(torch.autograd.Function):
    """It follows the attention, so its backward pass comes first. That refills the tensors which the attention kept."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, split: ContextSplit, *own_and_whole: Tensor) -> Tensor:
        ctx.split = split
        ctx.save_for_backward(*own_and_whole)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        key, value, *wholes = ctx.saved_tensors
        for own, whole in zip((key, value), wholes, strict=True):
            whole.untyped_storage().resize_(whole.nbytes)
            ctx.split.gathered(own, whole.data)  # through `data`, autograd does not take this for a change
        return grad, *[None] * 5
