"""Matrix products, where PyTorch's own are slow on CPUs: with few tokens, and in bf16 without its instructions."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.kernels import plain
from rlcore.kernels.cpu import library

# By the lanes of a vector. With more tokens it pays to lay the weight out anew, as PyTorch's libraries do. The first
# limit is measured, and the second is cautious. With narrow vectors, the kernel would leave most registers unused.
_MOST_TOKENS = {8: 1024, 16: 128}
_TILE_ROWS = 6  # as in tiles.h


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _goes_to_onednn(weight.dtype):
        return functional.linear(hidden, weight, bias)
    tokens, (outputs, inputs), lanes = hidden.shape[0], weight.shape, library.INSTRUCTIONS.lanes
    bias = None if bias is None else bias.float()
    if not 0 < tokens <= _MOST_TOKENS.get(lanes, 0) or outputs < _TILE_ROWS:
        return functional.linear(hidden.float(), weight.float(), bias).to(hidden.dtype)
    assert hidden.shape == (tokens, inputs) and hidden.dtype == weight.dtype
    output = hidden.new_empty((tokens, outputs))
    panels = hidden.new_empty((tokens + -tokens % (2 * lanes), inputs), dtype=torch.float32)
    tensors = hidden.contiguous(), weight.contiguous(), bias, panels
    with torch._C._profiler._RecordFunctionFast("rlcore::linear", (hidden, weight)):  # so that a trace shows it
        library.call("linear", hidden.dtype, output, *tensors, tokens, inputs, outputs)
    return output


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if _goes_to_onednn(left.dtype):
        return plain.add_product(total, left, right)
    return total.addmm_(left.float(), right.float())


@functools.cache
def _goes_to_onednn(dtype: torch.dtype) -> bool:
    """Whether it is bf16, and oneDNN takes it. Without oneDNN, widening the inputs is many times faster."""
    has_library = dtype == torch.bfloat16 and torch.backends.mkldnn.is_available()
    return has_library and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
