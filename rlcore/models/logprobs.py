"""Log-probs and entropy without whole logits.

The vocabulary is cut over TP ranks, and each rank's part again into chunks. A piece of the vocabulary is summed
up by three numbers per token, and pieces combine in the same way whether they are chunks or ranks.

A log-prob within a support needs only the logits of that support. They are picked out of each chunk as it passes.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.compat.megatron import gradient_placeholder
from rlcore.core.devices import on_device
from rlcore.core.support import Candidates
from rlcore.core.tiles import KEPT_LOGITS, LOGITS_ALIGNMENT, chunk_width
from rlcore.kernels.logit_scaling import LogitScaling
from rlcore.kernels.passes import passes_for
from rlcore.kernels.plain import LogitChunk


@dataclass(frozen=True)
class VocabShard:
    start: int  # the id of this rank's first row
    usable: int  # ids from here on, padding included, are outside the distribution
    temperature: float
    group: dist.ProcessGroup
    gives_placeholder: bool = True  # the backward pass tells DDP that the weight's gradient is complete
    scaling: LogitScaling = field(default_factory=LogitScaling)


def logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    shard: VocabShard,
    *,
    bias: Tensor | None = None,
    recomputes: bool = False,
    candidates: Candidates | None = None,
) -> tuple[Tensor, ...]:
    """From hidden [tokens, hidden], this rank's weight [rows, hidden] and targets [tokens], two fp32 [tokens].

    With `candidates`, a target that has some gets its log-prob among them, and a third result has every target's
    log-prob over the whole vocabulary. The entropy is always over the whole vocabulary.

    The gradient of `hidden` is this rank's part only; the caller sums it over TP. That of `weight` is added to its
    `main_grad`, chunk by chunk. Unless it `recomputes`, some logits are kept for the backward pass.
    """
    kept = KEPT_LOGITS[hidden.device.type] if torch.is_grad_enabled() and not recomputes else 0
    picks = _Picks(candidates, hidden.device) if candidates else None
    logprobs, entropy, logits = _LogProbs.apply(hidden, weight, bias, targets, shard, kept, picks)
    return (_among(picks, logits, targets, logprobs), entropy, logprobs) if picks else (logprobs, entropy)


class _Picks:
    """The candidates on the device. They are sorted on the host, so that those of a chunk are one known slice."""

    def __init__(self, candidates: Candidates, device: torch.device) -> None:
        order = np.argsort(candidates.ids)
        self._sorted_ids = candidates.ids[order]
        self.tokens, self.ids = on_device(np.stack([candidates.tokens[order], self._sorted_ids]), device)

    def in_chunk(self, chunk: LogitChunk) -> tuple[slice, tuple[Tensor, Tensor]]:
        """Which of them it holds, and their index into its logits."""
        own = slice(*np.searchsorted(self._sorted_ids, [chunk.first_id, chunk.first_id + chunk.usable]).tolist())
        return own, (self.tokens[own], self.ids[own] - chunk.first_id)


def _among(picks: _Picks, logits: Tensor, targets: Tensor, without_support: Tensor) -> Tensor:
    """Each target's log-prob among its candidates, whose `logits` are given."""
    zeros, tokens = torch.zeros_like(without_support), picks.tokens
    logits = logits - zeros.scatter_reduce(0, tokens, logits.detach(), "amax", include_self=False)[tokens]
    masses = zeros.index_add(0, tokens, logits.exp())
    drawn, has_none = zeros.index_add(0, tokens, logits * (picks.ids == targets[tokens])), masses == 0
    return torch.where(has_none, without_support, drawn - (masses + has_none).log())


def _chunks(hidden: Tensor, weight: Tensor, shard: VocabShard) -> list[slice]:
    """The rows of the weight for each."""
    width = chunk_width(hidden.device.type, len(hidden))
    usable = min(len(weight), shard.usable - shard.start)
    end = min(len(weight), usable + -usable % LOGITS_ALIGNMENT)
    return [slice(start, min(start + width, end)) for start in range(0, usable, width)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice, shard: VocabShard) -> LogitChunk:
    """The last factor of the head's scaling joins the temperature, which the passes apply in fp32."""
    usable = min(rows.stop, shard.usable - shard.start) - rows.start
    logits = passes_for(hidden).linear(hidden, weight[rows])
    if bias is not None:
        logits += bias[rows]
    scale, cap = shard.scaling
    if cap:
        logits.mul_(scale / cap).tanh_()
    return LogitChunk(logits, shard.start + rows.start, usable, shard.temperature / (cap or scale))


def _combine(pieces: list[Tensor]) -> Tensor:
    """Each is [3, tokens], as the result is. The three are the log-sum-exp, the expected logit and the target's."""
    log_sums, expected, target = torch.stack(pieces, 1)
    return torch.stack([log_sums.logsumexp(0), (log_sums.softmax(0) * expected).sum(0), target.sum(0)])


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shard: VocabShard,
        most_kept: int,
        picks: _Picks | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Start from an empty piece, which is all that a rank with only padded rows has.
        pieces = [hidden.new_zeros((3, len(hidden)), dtype=torch.float32)]
        pieces[0][0] = torch.finfo(torch.float32).min
        ctx.kept, picked = {}, pieces[0].new_zeros(len(picks.ids) if picks else 0)
        for rows in _chunks(hidden, weight, shard):
            chunk = _logits(hidden, weight, bias, rows, shard)
            pieces.append(passes_for(hidden).logit_sums(chunk, targets))
            if picks:
                own, index = picks.in_chunk(chunk)
                picked[own] = chunk.logits[index].float() / chunk.temperature
            if len(hidden) * rows.stop <= most_kept:
                ctx.kept[rows.start] = chunk
            del chunk  # before the next one is made
        sums = _combine(pieces)
        if shard.group.size() > 1:
            pieces = [torch.empty_like(sums) for _ in range(shard.group.size())]
            dist.all_gather(pieces, sums, group=shard.group)
            sums = _combine(pieces)
            if len(picked):
                dist.all_reduce(picked, group=shard.group)
        log_sum, expected, target = sums
        ctx.shard, ctx.weight, ctx.picks = shard, weight, picks
        ctx.save_for_backward(hidden, bias, targets, sums)
        ctx.set_materialize_grads(False)
        return target - log_sum, log_sum - expected, picked

    @staticmethod
    def backward(
        ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, grad_picked: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (hidden, bias, targets, sums), weight, shard = ctx.saved_tensors, ctx.weight, ctx.shard
        passes, is_trained = passes_for(hidden), ctx.needs_input_grad[1]  # LoRA freezes the weight
        pull = torch.zeros_like(sums[0]) if grad_logprobs is None else grad_logprobs
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_bias, (scale, cap) = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None, shard.scaling
        for rows in _chunks(hidden, weight, shard):
            chunk = ctx.kept.pop(rows.start, None) or _logits(hidden, weight, bias, rows, shard)
            slope = chunk.logits.square().neg_().add_(1).mul_(scale / cap) if cap else None  # of the tanh
            grad_logits = passes.logit_sums_backward(pull, grad_entropy, chunk, targets, sums)
            if grad_picked is not None:
                own, index = ctx.picks.in_chunk(chunk)
                grad_logits[index] += grad_picked[own] / chunk.temperature
            if slope is not None:
                grad_logits *= slope
            if grad_bias is not None:
                grad_bias[rows] = grad_logits.sum(0)
            passes.add_product(grad_hidden, grad_logits, weight[rows])
            if is_trained:
                passes.add_product(weight.main_grad[rows], grad_logits.T, hidden)
            del chunk, slope, grad_logits
        grad_weight = gradient_placeholder(weight) if is_trained and shard.gives_placeholder else None
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, None, None, None, None
