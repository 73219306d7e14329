"""What the log-probs and the entropy need of a chunk of logits. The forward pass reads each logit once, and the
backward pass replaces it with its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlcore.kernels.gpu.sizes import parts
from rlcore.kernels.plain import LogitChunk

_BLOCK = 2048  # columns
_VARYING = ["tokens", "first_id", "usable"]


def logit_sums(chunk: LogitChunk, targets: Tensor) -> Tensor:
    tokens, columns = chunk.logits.shape
    sums = chunk.logits.new_empty((3, tokens), dtype=torch.float32)
    if tokens:
        _logit_sums[(tokens,)](chunk.logits, targets, sums, tokens, columns, *_arguments(chunk), _BLOCK)
    return sums


def logit_sums_backward(
    grad_logprobs: Tensor, grad_entropy: Tensor | None, chunk: LogitChunk, targets: Tensor, sums: Tensor
) -> Tensor:
    tokens, columns = chunk.logits.shape
    grads = grad_logprobs.contiguous(), None if grad_entropy is None else grad_entropy.contiguous()
    if tokens:
        grid = (tokens * parts(columns, _BLOCK),)
        _logit_sums_backward[grid](*grads, chunk.logits, targets, sums, tokens, columns, *_arguments(chunk), _BLOCK)
    return chunk.logits


def _arguments(chunk: LogitChunk) -> tuple[int, int, float]:
    assert chunk.logits.is_contiguous()
    return chunk.first_id, chunk.usable, 1 / chunk.temperature


@triton.jit(do_not_specialize=_VARYING)
def _logit_sums(
    logits: tl.tensor,
    targets: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    first_id: tl.tensor,
    usable: tl.tensor,
    coldness: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The sums are kept relative to the largest logit so far, and are moved whenever that grows."""
    token = tl.program_id(0)
    logits += token.to(tl.int64) * columns
    peak = tl.load(logits).to(tl.float32) * coldness
    masses, moments = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, usable, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(logits + column, column < columns, 0).to(tl.float32) * coldness
        rise = tl.max(tl.where(column < usable, tl.maximum(values - peak, 0), 0), 0)
        peak += rise
        values = tl.where(column < usable, values - peak, 0)
        weights, fading = tl.where(column < usable, tl.exp(values), 0), tl.exp(-rise)
        moments = (moments - rise * masses) * fading + weights * values
        masses = masses * fading + weights
    mass, target = tl.sum(masses, 0), tl.load(targets + token) - first_id
    tl.store(sums + token, peak + tl.log(mass))
    tl.store(sums + tokens + token, peak + tl.sum(moments, 0) / mass)
    target_logit = tl.load(logits + target, (target >= 0) & (target < usable), 0).to(tl.float32)
    tl.store(sums + 2 * tokens + token, target_logit * coldness)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["grad_logprobs", "grad_entropy"])
def _logit_sums_backward(
    grad_logprobs: tl.tensor,
    grad_entropy: tl.tensor,
    logits: tl.tensor,
    targets: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    first_id: tl.tensor,
    usable: tl.tensor,
    coldness: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, BLOCK)
    token, column = tl.program_id(0) // across, tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    logits += token.to(tl.int64) * columns + column
    values = tl.load(logits, column < columns, 0).to(tl.float32) * coldness
    chances, pull = tl.exp(values - tl.load(sums + token)), tl.load(grad_logprobs + token)
    grad = tl.where(column == tl.load(targets + token) - first_id, pull, 0) - chances * pull
    if grad_entropy is not None:
        grad += chances * (tl.load(sums + tokens + token) - values) * tl.load(grad_entropy + token)
    tl.store(logits, tl.where(column < usable, grad * coldness, 0), column < columns)
