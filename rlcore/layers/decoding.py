"""What the built-in engine gives to a layer: its weights when they arrive, and the step in each forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.layers.kind import SharedByLayers
from rlcore.layers.tensors import OUTPUT_NORM, Index

Function = Callable[[Tensor], Tensor]

_TYPICAL_ROWS = 32
_LEAST_PACKED = 2**17  # fp32 elements; for less, MKL is done before oneDNN has chosen a kernel


class LayerCache(NamedTuple):
    """One layer's cache, in the sizes of its `CacheShape`. Rows beyond those in use may hold anything."""

    tokens: Tensor  # [parts, rows, heads, capacity, width]
    states: Tensor  # [rows, ...]


@dataclass(kw_only=True)
class Step(SharedByLayers):
    """One forward pass. Each prompt is cached once, and each running sequence caches its own reply beside it."""

    positions: Tensor  # [tokens]
    prompts: Sequence[LayerCache]  # by layer
    replies: Sequence[LayerCache]


@dataclass(kw_only=True)
class Prefill(Step):
    """The tokens are new prompts, one after the other. A mixer fills their `rows` of `prompts`."""

    rows: Sequence[int]
    lengths: list[int]


@dataclass(kw_only=True)
class Decode(Step):
    """Token i is the newest of running sequence i. A mixer adds it to row i of `replies`.

    If `reply_lengths[i]` is 0, the sequence has just joined, and a recurrent state starts as a copy of its prompt's.
    """

    prompt_lengths: list[int]  # by row of `prompts`
    prompt_rows: list[int]  # by sequence
    reply_lengths: list[int]  # by sequence: its tokens that are in the cache


Forward = Callable[[Tensor, Prefill | Decode], Tensor]  # from normed hidden states [tokens, hidden] to a new tensor


@dataclass(frozen=True)
class Weights:
    """The engine's tensors, by Megatron's keys. A rule's sources are stacked whole: all of q, then k, then v.

    Each tensor is handed out once and then forgotten, so that a repacked copy does not double the memory.
    """

    tensors: dict[tuple[str, Index], Tensor]
    norm_eps: float
    zero_centered_norms: bool
    index: Index = ()

    @property
    def layer(self) -> int:
        return self.index[0]

    def at(self, number: int) -> "Weights":
        """Of a model's weights, those of that layer. Of a layer's, those of that expert."""
        return replace(self, index=(*self.index, number))

    def take(self, key: str) -> Tensor:
        return self.tensors.pop((key, self.index))

    def linear(self, key: str) -> Function:
        """With its bias and the norm of its output, if it has them."""
        product = linear(self.take(f"{key}.weight"), self.tensors.pop((f"{key}.bias", self.index), None))
        if (key + OUTPUT_NORM, self.index) not in self.tensors:
            return product
        norm = self.norm(key + OUTPUT_NORM)
        return lambda hidden: norm(product(hidden))

    def norm(self, key: str) -> Function:
        weight, eps = self.take(key), self.norm_eps
        if not self.zero_centered_norms:
            return lambda hidden: functional.rms_norm(hidden, weight.shape, weight, eps)
        weight = weight.float() + 1  # bf16 would round the sum
        return lambda hidden: functional.rms_norm(hidden.float(), weight.shape, weight, eps).to(hidden.dtype)


def linear(weight: Tensor, bias: Tensor | None = None) -> Function:
    if not _is_worth_packing(weight):
        return partial(functional.linear, weight=weight, bias=bias)
    # With few rows, laying a weight out for oneDNN takes as long as the product, so it is done once.
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return lambda hidden: torch.ops.mkldnn._linear_pointwise(hidden, packed, bias, "none", [], "")


def _is_worth_packing(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.numel() >= _LEAST_PACKED and torch.backends.mkl.is_available()
