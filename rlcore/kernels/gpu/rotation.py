"""The split of a projection into queries, keys and values, their norms and RoPE, in one pass.

A row is one token's KV head. It has a slot for each of its queries, one for its key and one for its value. A program
takes one slot of several rows, as two halves of a head.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlcore.kernels.gpu.sizes import parts, power_of_two, summing_programs
from rlcore.kernels.plain import HeadNorms


def rotate(qkv: Tensor, turns: Tensor, norms: HeadNorms | None) -> tuple[Tensor, Tensor, Tensor]:
    tokens, kv_heads, slots, head_dim = qkv.shape
    query, key, value = (qkv.new_empty((tokens, kv_heads * count, head_dim)) for count in (slots - 2, 1, 1))
    rows, block = tokens * kv_heads, _block(qkv.shape, turns)
    grid = (parts(rows, block["ROWS"]) * slots,)
    _rotate[grid](qkv.contiguous(), turns.contiguous(), query, key, value, rows, *_arguments(norms), **block)
    return query, key, value


def rotate_backward(
    grad_query: Tensor, grad_key: Tensor, grad_value: Tensor, qkv: Tensor | None, turns: Tensor, norms: HeadNorms | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    tokens, kv_heads, head_dim = grad_key.shape
    slots = grad_query.shape[1] // kv_heads + 2
    result = grad_key.new_empty((tokens, kv_heads, slots, head_dim))
    rows, block = tokens * kv_heads, _block(result.shape, turns)
    programs = summing_programs(parts(rows, block["ROWS"]))
    grad_weights = result.new_empty((slots - 1, programs, head_dim), dtype=torch.float32) if norms else None
    grads = (each.contiguous() for each in (grad_query, grad_key, grad_value))
    inputs = None if qkv is None else qkv.contiguous(), turns.contiguous()
    block |= {"maxnreg": 168}  # left to itself, the assembler stops at 96 registers and spills
    _rotate_backward[(programs * slots,)](*grads, *inputs, result, grad_weights, rows, *_arguments(norms), **block)
    if grad_weights is None:
        return result, None, None
    return result, grad_weights[:-1].sum((0, 1)), grad_weights[-1].sum(0)


def _block(shape: torch.Size, turns: Tensor) -> dict[str, int]:
    _, kv_heads, slots, head_dim = shape
    half, padded = head_dim // 2, power_of_two(head_dim // 2)
    sizes = {"KV_HEADS": kv_heads, "GROUP": slots - 2, "HALF": half, "PAIRS": turns.shape[-1]}
    return sizes | {"PADDED": padded, "ROWS": max(1, 1024 // padded)}


def _arguments(norms: HeadNorms | None) -> tuple[Any, ...]:
    return (norms.query, norms.key, *norms.norming) if norms else (None, None, 0.0, 0.0)


@triton.jit
def _pairs(column: tl.tensor, HALF: tl.constexpr, PAIRS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each column's first channel, and the distance to its second. The unturned channels pair up after the others."""
    if PAIRS == HALF:
        return column, HALF
    else:
        return column + tl.where(column < PAIRS, 0, PAIRS), tl.where(column < PAIRS, PAIRS, HALF - PAIRS)


@triton.jit
def _halves(heads: tl.tensor, inside: tl.tensor, gap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(heads, inside, 0).to(tl.float32), tl.load(heads + gap, inside, 0).to(tl.float32)


@triton.jit
def _turns(
    turns: tl.tensor, token: tl.tensor, column: tl.tensor, inside: tl.tensor, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The cosines and the sines. Beyond the turned pairs, they are those of the angle 0."""
    cosines, is_turned = turns + token * 2 * PAIRS + column, inside & (column < PAIRS)
    return tl.load(cosines, is_turned, 1), tl.load(cosines + PAIRS, is_turned, 0)


@triton.jit
def _apart(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, slot: tl.tensor, GROUP: tl.constexpr, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a slot's first head is among the separate tensors, and the distance from one row to the next."""
    if slot < GROUP:
        start = query + slot * 2 * HALF
    elif slot == GROUP:
        start = key
    else:
        start = value
    return start, tl.where(slot < GROUP, GROUP, 1) * 2 * HALF


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    qkv: tl.tensor,
    turns: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    rows: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    slot, column = tl.program_id(0) % (GROUP + 2), tl.arange(0, PADDED)[None, :]
    channel, gap = _pairs(column, HALF, PAIRS)
    row = (tl.program_id(0) // (GROUP + 2)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (row < rows) & (column < HALF)
    first, second = _halves(qkv + (row * (GROUP + 2) + slot) * 2 * HALF + channel, inside, gap)
    if slot <= GROUP:
        if query_weight is not None:
            weight = query_weight if slot < GROUP else key_weight
            first_weight, second_weight = _halves(weight + channel, column < HALF, gap)
            scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + eps)
            first, second = first * scale * (first_weight + offset), second * scale * (second_weight + offset)
        cos, sin = _turns(turns, row // KV_HEADS, column, inside, PAIRS)
        first, second = first * cos - second * sin, second * cos + first * sin
    start, stride = _apart(query, key, value, slot, GROUP, HALF)
    tl.store(start + row * stride + channel, first, inside)
    tl.store(start + row * stride + channel + gap, second, inside)


@triton.jit(do_not_specialize=["rows"])
def _rotate_backward(
    grad_query: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    qkv: tl.tensor,
    turns: tl.tensor,
    result: tl.tensor,
    grad_weights: tl.tensor,
    rows: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    slot, column = tl.program_id(0) % (GROUP + 2), tl.arange(0, PADDED)[None, :]
    channel, gap = _pairs(column, HALF, PAIRS)
    program, programs = tl.program_id(0) // (GROUP + 2), tl.num_programs(0) // (GROUP + 2)
    start, stride = _apart(grad_query, grad_key, grad_value, slot, GROUP, HALF)
    if query_weight is not None:
        weight = query_weight if slot < GROUP else key_weight
        first_weight, second_weight = _halves(weight + channel, column < HALF, gap)
        first_sum, second_sum = tl.zeros((ROWS, PADDED), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
    for first_row in range(program * ROWS, rows, programs * ROWS):
        row = (first_row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        places, inside = (row * (GROUP + 2) + slot) * 2 * HALF + channel, (row < rows) & (column < HALF)
        first, second = _halves(start + row * stride + channel, inside, gap)
        if slot <= GROUP:
            cos, sin = _turns(turns, row // KV_HEADS, column, inside, PAIRS)
            first, second = first * cos + second * sin, second * cos - first * sin
            if query_weight is not None:
                first_unit, second_unit = _halves(qkv + places, inside, gap)
                squares = tl.sum(first_unit * first_unit + second_unit * second_unit, 1)[:, None]
                scale = tl.where(row < rows, tl.rsqrt(squares / (2 * HALF) + eps), 0)
                first_unit, second_unit = first_unit * scale, second_unit * scale
                first_sum, second_sum = first_sum + first * first_unit, second_sum + second * second_unit
                first, second = first * (first_weight + offset), second * (second_weight + offset)
                along = tl.sum(first * first_unit + second * second_unit, 1)[:, None] / (2 * HALF)
                first, second = (first - first_unit * along) * scale, (second - second_unit * along) * scale
        tl.store(result + places, first, inside)
        tl.store(result + places + gap, second, inside)
    if query_weight is not None:
        own, is_normed = grad_weights + (slot * programs + program) * 2 * HALF + channel, slot <= GROUP
        tl.store(own, tl.sum(first_sum, 0)[None, :], is_normed & (column < HALF))
        tl.store(own + gap, tl.sum(second_sum, 0)[None, :], is_normed & (column < HALF))
