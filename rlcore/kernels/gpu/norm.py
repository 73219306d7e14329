"""The residual sum and RMSNorm in one pass. A program takes whole rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlcore.kernels.cases import Norming
from rlcore.kernels.gpu.sizes import parts, power_of_two, summing_programs


def norm(hidden: Tensor, update: Tensor | None, weight: Tensor, norming: Norming) -> tuple[Tensor, Tensor]:
    hidden, rows, block = hidden.contiguous(), hidden.numel() // len(weight), _block(len(weight))
    normed, summed = torch.empty_like(hidden), None if update is None else torch.empty_like(hidden)
    update = None if update is None else update.contiguous()
    _norm[(parts(rows, block["ROWS"]),)](hidden, update, weight, summed, normed, rows, *norming, **block)
    return hidden if summed is None else summed, normed


def norm_backward(
    grad_summed: Tensor | None, grad_normed: Tensor, summed: Tensor, weight: Tensor, norming: Norming
) -> tuple[Tensor, Tensor]:
    summed, rows, block = summed.contiguous(), summed.numel() // len(weight), _block(len(weight))
    programs = summing_programs(parts(rows, block["ROWS"]))
    grad, grad_weights = torch.empty_like(summed), summed.new_empty((programs, len(weight)), dtype=torch.float32)
    grads = None if grad_summed is None else grad_summed.contiguous(), grad_normed.contiguous()
    _norm_backward[(programs,)](*grads, summed, weight, grad, grad_weights, rows, *norming, **block)
    return grad, grad_weights.sum(0)


def _block(width: int) -> dict[str, int]:
    padded = power_of_two(width)
    return {"WIDTH": width, "PADDED": padded, "ROWS": max(1, 2048 // padded), "num_warps": 4 if padded <= 2048 else 16}


@triton.jit(do_not_specialize=["rows"])
def _norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    places, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(hidden + places, inside, 0).to(tl.float32)
    if update is not None:  # the norm takes the rounded sum, which is all that the backward pass has
        rounded = (values + tl.load(update + places, inside, 0).to(tl.float32)).to(summed.dtype.element_ty)
        tl.store(summed + places, rounded, inside)
        values = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    weights = tl.load(weight + column, column < WIDTH, 0).to(tl.float32) + offset
    tl.store(normed + places, values * scale * weights, inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    grad_summed: tl.tensor,
    grad_normed: tl.tensor,
    summed: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    grad_weights: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)[None, :]
    weights = tl.load(weight + column, column < WIDTH, 0).to(tl.float32) + offset
    grad_weight = tl.zeros((ROWS, PADDED), tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        places, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        values = tl.load(summed + places, inside, 0).to(tl.float32)
        grad = tl.load(grad_normed + places, inside, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
        unit = tl.where(inside, values * scale, 0)
        grad_weight += grad * unit
        grad *= weights
        grad = (grad - unit * (tl.sum(grad * unit, 1)[:, None] / WIDTH)) * scale
        if grad_summed is not None:
            grad += tl.load(grad_summed + places, inside, 0).to(tl.float32)
        tl.store(result + places, grad, inside)
    tl.store(grad_weights + tl.program_id(0) * WIDTH + column, tl.sum(grad_weight, 0)[None, :], column < WIDTH)
