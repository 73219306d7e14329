"""Reading a LoRA policy's weights with the adapter added. The base is never written to."""

import torch
from torch import Tensor

from rlcore.families.lora import Lora
from rlcore.families.slice_map import Region, Slice
from rlcore.families.tensors import Index, TensorRule, hf_name
from rlcore.weights.sharding_manager import Read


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
        return torch.addmm(base.float(), *factors, alpha=self._lora.scale).to(base.dtype)  # rounded once

    def _factor(self, rule: TensorRule, index: Index, region: Region) -> Tensor:
        (name,) = rule.sources
        return self._read(Slice(hf_name(name, index), region, *self._slice_map.stored_as(rule, index), region)).float()
