"""From one stored format to another, in one process and with little memory."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from rlcore.core.errors import UserError
from rlcore.core.files import new_folder
from rlcore.families.slice_map import Slice, SliceMap
from rlcore.formats.hub import Repository
from rlcore.formats.lora_weights import AdaptedWeights
from rlcore.formats.pretrained import Pretrained
from rlcore.formats.torch_dist import CHUNK_NUMEL
from rlcore.weights.saver import (
    SHARD_BYTES,
    write_hf_weights,
    write_megatron_weights,
    write_peft_adapter,
    write_small_files,
)
from rlcore.weights.streams import WeightStream, whole_tensors


@dataclass(frozen=True)
class Conversion:
    source: Pretrained
    dtype: torch.dtype | None = None  # None keeps each tensor's
    shard_bytes: int = SHARD_BYTES
    advance: Callable[[int], None] = lambda numel: None

    def to_hf(self, folder: Path) -> None:
        slice_map = SliceMap.of(self.source.architecture)
        with new_folder(folder) as partial:
            tensors = whole_tensors(self._read(self._pieces()), slice_map)
            write_hf_weights(tensors, self.source, partial, self.shard_bytes)
            if isinstance(weights := self.source.weights, AdaptedWeights):
                factors = weights.lora.slice_map
                adapter = whole_tensors(weights.adapter.read_for(self.dtype, factors.whole()), factors)
                base = Repository(weights.base_path, weights.base_revision)
                write_peft_adapter(adapter, weights.lora, weights.base, base, partial / "adapter")
            write_small_files(self.source, self.dtype, partial)

    def to_megatron(self, folder: Path) -> None:
        pieces = self._pieces()
        with new_folder(folder) as partial:
            write_megatron_weights(pieces, self._read(pieces), self.source, self.dtype, partial, self.shard_bytes)
            write_small_files(self.source, self.dtype, partial)

    def _pieces(self) -> list[Slice]:
        return [part for piece in SliceMap.of(self.source.architecture).whole() for part in piece.split(CHUNK_NUMEL)]

    def _read(self, pieces: list[Slice]) -> WeightStream:
        weights = self.source.weights
        for piece, stored in weights.read_for(self.dtype, pieces):
            # A copy: saving a view would write all of the tensor behind it.
            values = stored.to(weights.tensors[piece.hf_name].dtype_in(self.dtype), copy=True)
            if values.dtype != stored.dtype and (values.isinf() & stored.isfinite()).any():
                raise UserError(f"{piece.hf_name} has values too large for {self.dtype}; choose another dtype")
            self.advance(piece.numel)
            yield piece, values
