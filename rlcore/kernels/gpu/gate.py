"""The gated activation of an MLP in one pass. SiLU and GELU's tanh form are both x * sigmoid(some function of x)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlcore.kernels.cases import Activation
from rlcore.kernels.gpu.sizes import parts

_ROWS, _COLUMNS = 8, 256  # of a program


def gate(gate_and_up: Tensor, activation: Activation) -> Tensor:
    result = gate_and_up.new_empty((*gate_and_up.shape[:-1], gate_and_up.shape[-1] // 2))
    _launch(None, gate_and_up, result, activation)
    return result


def gate_backward(grad: Tensor, gate_and_up: Tensor, activation: Activation) -> Tensor:
    result = torch.empty_like(gate_and_up, memory_format=torch.contiguous_format)
    _launch(grad.contiguous(), gate_and_up, result, activation)
    return result


def _launch(grad: Tensor | None, gate_and_up: Tensor, result: Tensor, activation: Activation) -> None:
    ffn, rows = gate_and_up.shape[-1] // 2, gate_and_up.numel() // gate_and_up.shape[-1]
    if rows:  # an expert may get no token
        grid = (parts(rows, _ROWS) * parts(ffn, _COLUMNS),)
        _gate[grid](grad, gate_and_up.contiguous(), result, rows, ffn, activation == "gelu_tanh", _ROWS, _COLUMNS)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    grad: tl.tensor,
    gate_and_up: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    FFN: tl.constexpr,
    IS_GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The forward pass if `grad` is None, and else the backward pass."""
    across: tl.constexpr = (FFN + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    narrow, wide, inside = row * FFN + column, row * 2 * FFN + column, (row < rows) & (column < FFN)
    gates = tl.load(gate_and_up + wide, inside, 0).to(tl.float32)
    up = tl.load(gate_and_up + wide + FFN, inside, 0).to(tl.float32)
    if IS_GELU:  # 1.5957... is twice the root of 2 / pi
        inner = 1.5957691216057308 * gates * (1 + 0.044715 * gates * gates)
        slope = 1.5957691216057308 * (1 + 3 * 0.044715 * gates * gates)
    else:
        inner, slope = gates, 1.0
    opening = tl.sigmoid(inner)
    if grad is None:
        tl.store(result + narrow, gates * opening * up, inside)
    else:
        pull = tl.load(grad + narrow, inside, 0).to(tl.float32)
        tl.store(result + wide, pull * up * opening * (1 + gates * (1 - opening) * slope), inside)
        tl.store(result + wide + FFN, pull * gates * opening, inside)
