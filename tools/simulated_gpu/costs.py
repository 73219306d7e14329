"""What a kernel reads, writes and multiplies, and how long an H100 might take for it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch._ops import OpOverload

from tools.simulated_gpu.values import Values

PEAK_FLOPS = {2: 989e12, 4: 67e12}  # of an H100 SXM, by the bytes of a number
_SHORTEST_KERNEL = 2e-6  # seconds

_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm")
_ATTENTION_PRODUCTS = {"attention_forward": 2, "attention_backward_queries": 3, "attention_backward_keys": 4}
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


def kernel_of(op: OpOverload, args: Any, kwargs: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Kernel:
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
    return Kernel(name, moved)


def triton_kernel(name: str, arguments: dict[str, Any], values: Values) -> Kernel:
    """It reads or writes each of its tensors once, and one that it changes in place twice."""
    moved = sum(_bytes(each) for each in arguments.values() if isinstance(each, Tensor))
    if name == "_logit_sums_backward":
        moved += _bytes(arguments["logits"])
    if name not in _ATTENTION_PRODUCTS:
        return Kernel(name, moved)
    query, table = arguments["query"], values.of(arguments["table"])
    assert table is not None
    pairs = int((table[3, : len(query)] + 1).clamp(max=arguments["window"] or arguments["tokens"]).sum())
    return Kernel(name, moved, 2 * _ATTENTION_PRODUCTS[name] * pairs * math.prod(query.shape[1:]), query.itemsize)


def _bytes(tensor: Tensor) -> int:
    """An expanded axis is read once."""
    return math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step) * tensor.itemsize
