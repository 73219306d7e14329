"""Attention over a forest, and over the built-in engine's cache."""

import math
from typing import Any

import torch
from torch import Tensor

from rlcore.core.forest import Forest
from rlcore.kernels.cases import Scoring
from rlcore.kernels.cpu.library import call
from rlcore.kernels.plain_decoding import DecodePlan

_MOST_PARTS = 8  # of the backward pass; each takes the memory of the keys' and values' gradients
_NO_WINDOW = 2**31 - 1


def attend(query: Tensor, key: Tensor, value: Tensor, forest: Forest, scoring: Scoring) -> Tensor:
    assert (len(query), len(key)) == (len(forest.queries), len(forest))
    output: Tensor = _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), forest, scoring)
    return output


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, forest: Forest, scoring: Scoring) -> Tensor:
        output, log_sums = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        tables = map(torch.from_numpy, (forest.positions, forest.subtree_ends, forest.queries))
        ctx.arguments = *tables, len(query), *_sizes(query, key, scoring)
        call("attend", query.dtype, output, log_sums, query, key, value, *ctx.arguments)
        ctx.save_for_backward(output, log_sums, query, key, value)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output, log_sums, query, key, value = ctx.saved_tensors
        threads = torch.get_num_threads()
        parts = min(_MOST_PARTS, threads // math.gcd(threads, key.shape[1]))  # so that each thread gets as many
        grad_query, grad_pairs = torch.empty_like(query), log_sums.new_zeros((parts, 2, *key.shape))
        inputs = grad.contiguous(), output, log_sums, query, key, value
        call("attend_backward", query.dtype, grad_query, grad_pairs, parts, *inputs, *ctx.arguments)
        grad_key, grad_value = (grad_pairs.sum(0) if parts > 1 else grad_pairs[0]).to(key.dtype)
        return grad_query, grad_key, grad_value, None, None


def attend_cached(
    query: Tensor, key: Tensor, value: Tensor, prompts: Tensor, replies: Tensor, plan: DecodePlan, scoring: Scoring
) -> Tensor:
    query, output = query.contiguous(), query.new_empty(query.shape)
    caches = prompts[0], prompts[-1], prompts.shape[3], replies[0], replies[-1], replies.shape[3]
    inputs = query, key.contiguous(), value.contiguous(), *caches, plan.places
    call("attend_cached", query.dtype, output, *inputs, *_sizes(query, key, scoring))
    return output


def _sizes(query: Tensor, key: Tensor, scoring: Scoring) -> tuple[float, ...]:
    tokens, kv_heads, head_dim = key.shape
    return tokens, kv_heads, query.shape[1] // kv_heads, head_dim, scoring.window or _NO_WINDOW, float(scoring.scale)
