"""A LoRA policy's weights with the adapter added, from a running trainer or from its checkpoint."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlcore.config.schema.models import LoraConfig
from rlcore.core.errors import UserError, blamed_on
from rlcore.core.files import read_json
from rlcore.families.architecture import Architecture
from rlcore.families.lora import Lora, lora_for
from rlcore.families.slice_map import Region, Slice, SliceMap
from rlcore.formats import hf_folder
from rlcore.formats.hub import Repository, recorded_in
from rlcore.formats.megatron_weights import ORIGIN_FILE, open_megatron_weights
from rlcore.formats.stored_weights import OpenWeights, Read, StoredWeights
from rlcore.formats.tensor_files import FLOAT_TYPES
from rlcore.layers.tensors import Index, TensorRule

_DROPPED_BITS = 0xFFFF  # bf16 is the upper half of fp32
_STRIDES = (49_471, 37_345)  # 2**16 over the plastic number and its square, which spread a grid's points evenly


class MergedWeights:
    """Reads slices of the base with the adapter added. The base is never written to.

    It needs no collective: a rank that holds a part of a weight also holds the parts of A and B that change it.
    """

    def __init__(self, read: Read, lora: Lora) -> None:
        self._read, self._lora, self._slice_map = read, lora, lora.slice_map
        self._factors: dict[str, tuple[TensorRule, TensorRule, Index, bool]] = {}  # A, B, and whether it is transposed
        for target in lora.targets:
            rule, (a, b) = target.fused, target.factors(lora.rank)
            for index in rule.indices():
                self._factors[rule.hf_name(f"{target.module}.weight", index)] = a, b, index, rule.linear == "transposed"

    def __call__(self, piece: Slice) -> Tensor:
        base = self._read(piece)
        if piece.hf_name not in self._factors:
            return base
        (a_rule, b_rule, index, is_transposed), rank = self._factors[piece.hf_name], range(self._lora.rank)
        outputs, inputs = piece.hf_region[:: -1 if is_transposed else 1]
        a, b = self._factor(a_rule, index, rank, inputs), self._factor(b_rule, index, outputs, rank)
        merged = torch.addmm(base.float(), *((a.T, b.T) if is_transposed else (b, a)), alpha=self._lora.scale)
        return dithered_to_bfloat16(merged, piece.hf_region) if base.dtype == torch.bfloat16 else merged

    def _factor(self, rule: TensorRule, index: Index, rows: range, columns: range) -> Tensor:
        name, run, place = next(each[1:] for each in rule.runs() if rows.start in each[2])
        own = place[rows.start - run.start : rows.stop - run.start]
        piece = Slice(
            rule.hf_name(name, index), (rows, columns), *self._slice_map.stored_as(rule, index), (own, columns)
        )
        return self._read(piece).float()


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


@dataclass(frozen=True)
class AdaptedWeights(StoredWeights):
    """The policy in a LoRA run's checkpoint, which holds the adapter and only names the base model."""

    base: StoredWeights
    base_path: str
    base_revision: str | None
    adapter: StoredWeights
    lora: Lora

    def read(self, pieces: Iterable[Slice]) -> Iterator[tuple[Slice, Tensor]]:
        merged = MergedWeights(self._read_one, self.lora)
        return ((piece, merged(piece)) for piece in pieces)

    def read_exact(self, pieces: Iterable[Slice]) -> Iterator[tuple[Slice, Tensor]]:
        merged = MergedWeights(lambda piece: self._read_one(piece, is_exact=True).float(), self.lora)
        return ((piece, merged(piece)) for piece in pieces)

    def _read_one(self, piece: Slice, is_exact: bool = False) -> Tensor:
        if piece.hf_name in self.adapter.tensors:
            return next((self.adapter.read_exact if is_exact else self.adapter.read)([piece]))[1]
        dtype = self.tensors[piece.hf_name].dtype
        return next(self.base.read_for(dtype, [piece]))[1].to(dtype)  # as the run held it


def describe_adapter(lora: Lora, base_path: str, fingerprint: str) -> dict[str, Any]:
    """What a LoRA run's checkpoint adds to its `ORIGIN_FILE`."""
    settings = {"rank": lora.rank, "alpha": lora.alpha, "targets": lora.names}
    return {"adapter": {"lora": settings, "base": base_path, "fingerprint": fingerprint}}


def holds_adapter(folder: Path) -> bool:
    return (folder / ORIGIN_FILE).exists() and "adapter" in read_json(folder / ORIGIN_FILE)


def open_adapted_weights(
    folder: Path, model: Architecture, open_base: OpenWeights, base_path: str | None
) -> AdaptedWeights:
    """`base_path` stands in for the path that the run had."""
    origin = read_json(folder / ORIGIN_FILE)
    lora = lora_for(LoraConfig(**origin["adapter"]["lora"]), model)
    assert lora
    adapter = open_megatron_weights(folder, lora.slice_map)
    base_path = hf_folder.resolve_path(base_path or origin["adapter"]["base"])
    commits, asked, _ = recorded_in(folder)
    revision = Repository(base_path, asked).commit_in(commits)  # None for a folder, or for a name that the run had not
    with blamed_on(
        f"{folder} holds only an adapter, and its base model cannot be used (if the base has moved, name it with "
        "`rlcore convert --base`)"
    ):
        base = open_base(hf_folder.fetch(base_path, revision, weights=True), model)
        if base.fingerprint(SliceMap.of(model)) != origin["adapter"]["fingerprint"]:
            raise UserError(f"{base_path} has other weights than those that the adapter was trained on")
    tensors = {own: each._replace(dtype=FLOAT_TYPES[origin["tensors"][own][1]]) for own, each in base.tensors.items()}
    return AdaptedWeights(tensors, base.tied_copy, base.unused, base, base_path, revision, adapter, lora)
