"""What a kernel reads, writes and multiplies, and how long an H100 might take for it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from tools.simulated_gpu.values import Values

PEAK_FLOPS = {2: 989e12, 4: 67e12}  # of an H100 SXM, by the bytes of a number
_SHORTEST_KERNEL = 2e-6  # seconds

_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm")
_GATHERS = ("index_select", "gather", "embedding", "index")  # they read only as much as they write
_SCATTERS = ("scatter_", "scatter_add_", "index_add_", "index_put_")  # they touch only the places of their source
_FILLS = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_")


class Kernel(NamedTuple):
    name: str
    moved: int  # bytes, to and from the GPU's memory
    flops: int = 0
    itemsize: int = 2


class Speeds(NamedTuple):
    """Assumptions. The first two are shares of the peak."""

    products: float
    attention: float
    bytes_per_second: float

    def seconds(self, kernel: Kernel) -> float:
        share = self.attention if "attention" in kernel.name else self.products
        computing = kernel.flops / share / PEAK_FLOPS[kernel.itemsize] if kernel.flops else 0
        return max(computing, kernel.moved / self.bytes_per_second, _SHORTEST_KERNEL)


SLOW, FAST = Speeds(0.55, 0.26, 2.0e12), Speeds(0.66, 0.30, 2.7e12)


def kernel_of(
    op: OpOverload, args: Any, kwargs: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], values: Values
) -> Kernel:
    name, written = op._opname, sum(map(_bytes, outputs))
    if name in _GATHERS:
        return Kernel(name, 2 * written)
    if name in _SCATTERS:
        return Kernel(name, 3 * _bytes(inputs[-1]))
    if name in _FILLS:
        return Kernel(name, written)
    overwritten = args[0] if name == "copy_" else kwargs.get("out", kwargs.get("grad_input"))
    moved = written + sum(_bytes(each) for each in inputs if each is not overwritten)
    if name in _PRODUCTS:
        left, right = args[1:3] if "add" in name else args[:2]
        return Kernel(name, moved, 2 * left.numel() * right.shape[-1], left.itemsize)
    if "attention" in name:
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        # The forward pass has two products. The backward pass has four, and computes the scores again.
        products, query = 5 if "backward" in name else 2, named["query"]
        return Kernel(name, moved, 2 * products * _scores(name, named, values) * query.shape[-1], query.itemsize)
    return Kernel(name, moved)


def _bytes(tensor: Tensor) -> int:
    """An expanded axis is read once."""
    return math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step) * tensor.itemsize


def _scores(name: str, named: dict[str, Any], values: Values) -> int:
    """The pairs of a query and a key that an attention call computes, over all heads."""
    query, key = named["query"], named["key"]
    if query.dim() == 3:  # sequences of any lengths, each causal from its last key
        query_ends, key_ends = values.of(named["cum_seq_q"]), values.of(named["cum_seq_k"])
        assert query_ends is not None and key_ends is not None
        lengths = zip(query_ends.diff().tolist(), key_ends.diff().tolist(), strict=True)
        left = named.get("window_size_left")
        return int(query.shape[1]) * sum(
            _causal(*each, None if left is None or left < 0 else left + 1) for each in lengths
        )
    if name.startswith("_scaled_dot_product"):  # these have the heads before the tokens
        (batch, heads, queries, _), keys = query.shape, key.shape[2]
    else:
        (batch, queries, heads, _), keys = query.shape, key.shape[1]
    is_causal = named.get("is_causal") or named.get("custom_mask_type")
    return int(batch * heads * (_causal(queries, keys, None) if is_causal else queries * keys))


def _causal(queries: int, keys: int, window: int | None) -> int:
    return int(torch.arange(keys - queries + 1, keys + 1).clamp(max=window or keys).sum())
