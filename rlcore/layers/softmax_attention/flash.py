"""Attention for a whole pack in one call of the flash kernel, which takes sequences of any lengths.

Each segment is one sequence: its queries stay where they are, and its keys are its prefix's followed by its own.
The kernel aligns the causal mask with the last key, so a response sees all of its prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlcore.core.devices import on_device
from rlcore.layers.kind import Segment
from rlcore.layers.softmax_attention.kernels import Scoring


@dataclass(frozen=True)
class VarlenPlan:
    query_ends: Tensor  # int32 [segments + 1], from 0
    key_ends: Tensor
    most_queries: int
    most_keys: int
    key_tokens: Tensor | None  # the pack's token for each key; None if nothing is shared


def has_flash_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    if device.type != "cuda" or dtype != torch.bfloat16 or head_dim % 8 or head_dim > 256:
        return False
    major, minor = torch.cuda.get_device_capability(device)
    # Cards with less shared memory than an A100 have a backward pass for heads 256 wide, but none for 200 to 224.
    lacks_backward = 192 < head_dim <= 224 and (major, minor) != (8, 0) and major not in (9, 10)
    return major >= 8 and not lacks_backward


def plan_varlen(segments: Sequence[Segment], device: torch.device) -> VarlenPlan:
    """The segments cover the pack, in its order."""
    segments = [segment for segment in segments if segment.tokens]
    queries, keys = [len(own) for own, _ in segments], [len(own) + len(prefix) for own, prefix in segments]
    query_ends, key_ends = (on_device(np.cumsum([0, *each], dtype=np.int32), device) for each in (queries, keys))
    runs = [np.arange(run.start, run.stop) for own, prefix in segments for run in (prefix, own)]
    key_tokens = on_device(np.concatenate(runs), device) if keys != queries else None
    return VarlenPlan(query_ends, key_ends, max(queries), max(keys), key_tokens)


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan, scoring: Scoring) -> Tensor:
    """`query` and the result are [tokens, heads, head_dim]; `key` and `value` are [tokens, kv_heads, head_dim]."""
    if (tokens := plan.key_tokens) is None:
        return flash(query, key, value.contiguous(), plan, scoring)

    def with_copied_prompts(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return flash(query, _Gather.apply(key, tokens), _Gather.apply(value, tokens), plan, scoring)

    # Kept for the backward pass, those copies would grow with prompts x siblings.
    return checkpoint(with_copied_prompts, query, key, value, use_reentrant=False, preserve_rng_state=False)


def flash(query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan, scoring: Scoring) -> Tensor:
    """PyTorch's public wrapper may choose another kernel, which aligns the mask with the first key."""
    sizes = plan.query_ends, plan.key_ends, plan.most_queries, plan.most_keys
    window = {"window_size_left": scoring.window - 1, "window_size_right": 0} if scoring.window else {}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query, key, value, *sizes, 0.0, True, False, scale=scoring.scale, **window
    )[0]
    return output


class _Gather(torch.autograd.Function):
    """It sums the siblings' gradients in fp32: bf16 would round after each of them."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = rows.shape
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        summed = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.saved_tensors[0], grad.float())
        return summed.to(grad.dtype), None
