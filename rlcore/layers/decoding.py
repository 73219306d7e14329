"""What the built-in engine gives to a layer: its weights when they arrive, and the step in each forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rlcore.core.forest import Forest, Indices
from rlcore.kernels.cases import Norming
from rlcore.kernels.passes import PLAIN, passes_for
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
    """One forward pass. Each prompt is cached once, and each reply caches its own tokens beside it."""

    positions: Tensor  # [tokens]
    prompts: Sequence[LayerCache]  # by layer
    replies: Sequence[LayerCache]
    experts: list[Tensor] | None = None  # if it is a list, each router adds its choice [tokens, experts per token]


@dataclass(kw_only=True)
class Prefill(Step):
    """New prompts, as the paths of a forest. A mixer fills their `rows` of `prompts`.

    The step's tokens are those of the forest that are not cached yet. In a model with recurrent states, that is all.
    """

    forest: Forest
    rows: range
    cached_in: Indices  # for each of the forest's tokens, an earlier row that has it at its position; or else -1


@dataclass(kw_only=True)
class Decode(Step):
    """Token i is the newest of reply i. A mixer adds it to row i of `replies`.

    If `reply_lengths[i]` is 0, the reply has just begun, and a recurrent state starts as a copy of its prompt's.
    """

    prompt_lengths: list[int]  # by row of `prompts`
    prompt_rows: list[int]  # by reply
    reply_lengths: list[int]  # by reply: its tokens that are in the cache


Forward = Callable[[Tensor, Prefill | Decode], Tensor]  # from normed hidden states [tokens, hidden] to a new tensor


class RMSNorm(NamedTuple):
    weight: Tensor
    norming: Norming

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.of_sum(hidden, None)[1]

    def of_sum(self, hidden: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """The new residual stream, and its norm."""
        return passes_for(hidden).norm(hidden, update, self.weight, self.norming)


@dataclass(frozen=True)
class Weights:
    """The engine's tensors, with the keys and the layout that Megatron has on a single rank.

    Each tensor is handed out once and then forgotten, so that a repacked copy does not double the memory.
    """

    tensors: dict[tuple[str, Index], Tensor]
    norming: Norming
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

    def norm(self, key: str) -> RMSNorm:
        return RMSNorm(self.take(key), self.norming)


def linear(weight: Tensor, bias: Tensor | None = None) -> Function:
    if not _is_worth_packing(weight):
        return lambda hidden: passes_for(weight).linear(hidden, weight, bias)
    # With few rows, laying a weight out for oneDNN takes as long as the product, so it is done once.
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return lambda hidden: torch.ops.mkldnn._linear_pointwise(hidden, packed, bias, "none", [], "")


def _is_worth_packing(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if passes_for(weight).linear is not PLAIN.linear:  # the fused form is faster still
        return False
    return weight.numel() >= _LEAST_PACKED and torch.backends.mkl.is_available()
