"""Reading a LoRA policy's weights with the adapter added. The base is never written to."""

import torch
from torch import Tensor

from rlcore.families.lora import Lora
from rlcore.families.slice_map import Region, Slice
from rlcore.families.tensors import Index, TensorRule, hf_name
from rlcore.formats.stored_weights import Read

_DROPPED_BITS = 0xFFFF  # bf16 is the upper half of fp32
_STRIDES = (49_471, 37_345)  # 2**16 over the plastic number and its square, which spread a grid's points evenly


class MergedWeights:
    """A rank that holds a part of a weight also holds the parts of A and B that make it."""

    def __init__(self, read: Read, lora: Lora) -> None:
        self._read, self._lora, self._slice_map = read, lora, lora.slice_map
        self._factors: dict[str, tuple[TensorRule, TensorRule, Index]] = {}
        for target in lora.targets:
            a, b = target.factors(lora.rank)
            self._factors |= {hf_name(f"{target.module}.weight", index): (a, b, index) for index in a.indices()}

    def __call__(self, piece: Slice) -> Tensor:
        base = self._read(piece)
        if piece.hf_name not in self._factors:
            return base
        (a, b, index), (rows, columns), rank = self._factors[piece.hf_name], piece.hf_region, range(self._lora.rank)
        factors = self._factor(b, index, (rows, rank)), self._factor(a, index, (rank, columns))
        merged = torch.addmm(base.float(), *factors, alpha=self._lora.scale)
        return dithered_to_bfloat16(merged, piece.hf_region) if base.dtype == torch.bfloat16 else merged

    def _factor(self, rule: TensorRule, index: Index, region: Region) -> Tensor:
        (name,) = rule.sources
        return self._read(Slice(hf_name(name, index), region, *self._slice_map.stored_as(rule, index), region)).float()


def dithered_to_bfloat16(values: Tensor, region: Region) -> Tensor:
    """Round an fp32 matrix, in place, to one of each value's two neighbours, so that the errors average out.

    Most of an adapter's changes are below half a bf16 step, and rounding to the nearest would drop them all.
    The threshold depends only on an element's place in the whole tensor, so every layout and sync rounds alike.
    """
    rows, columns = (
        (torch.arange(axis.start, axis.stop, device=values.device) * stride & _DROPPED_BITS).int()
        for axis, stride in zip(region, _STRIDES, strict=True)
    )
    thresholds = (rows[:, None] + columns).bitwise_and_(_DROPPED_BITS)
    return values.view(torch.int32).add_(thresholds).bitwise_and_(~_DROPPED_BITS).view(torch.float32).bfloat16()
