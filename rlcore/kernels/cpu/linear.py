"""The built-in engine's linear layers, which mostly get few tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.kernels.cpu import library

_MOST_TOKENS = 512  # with more, it pays to lay the weight out anew, as PyTorch's libraries do
_TILE_ROWS = 6  # as in tiles.h


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    tokens, (outputs, inputs) = hidden.shape[0], weight.shape
    lanes = library.INSTRUCTIONS.lanes
    if outputs < _TILE_ROWS or lanes < 8:  # its tile is too small for the many registers of other CPUs
        return functional.linear(hidden, weight, bias)
    bias = None if bias is None else bias.float()
    if tokens > _MOST_TOKENS:  # bf16 comes here only where PyTorch's own bf16 product is many times slower
        return functional.linear(hidden.float(), weight.float(), bias).to(hidden.dtype)
    if not tokens:
        return hidden.new_empty((0, outputs))
    assert hidden.shape == (tokens, inputs) and hidden.dtype == weight.dtype
    output = hidden.new_empty((tokens, outputs))
    panels = hidden.new_empty((tokens + -tokens % (2 * lanes), inputs), dtype=torch.float32)
    library.call("linear", hidden.dtype, output, hidden.contiguous(), weight, bias, panels, tokens, inputs, outputs)
    return output
