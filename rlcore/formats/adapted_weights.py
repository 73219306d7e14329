"""The policy in a LoRA run's checkpoint, which holds the adapter and only names the base model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from rlcore.config.schema.models import LoraConfig
from rlcore.core.errors import UserError, blamed_on
from rlcore.core.files import read_json
from rlcore.families.architecture import Architecture
from rlcore.families.lora import Lora, lora_for
from rlcore.families.slice_map import Slice, SliceMap
from rlcore.formats import hf_folder
from rlcore.formats.hub import Repository, recorded_in
from rlcore.formats.megatron_weights import ORIGIN_FILE, open_megatron_weights
from rlcore.formats.merged import MergedWeights
from rlcore.formats.stored_weights import FLOAT_TYPES, OpenWeights, StoredTensor, StoredWeights


@dataclass(frozen=True)
class AdaptedWeights(StoredWeights):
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
    """The further entry of such a checkpoint's `ORIGIN_FILE`."""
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
    with blamed_on(f"{folder} holds only an adapter, whose base `rlcore convert --base` can name"):
        base = open_base(hf_folder.fetch(base_path, revision, weights=True), model)
        if base.fingerprint(SliceMap.of(model)) != origin["adapter"]["fingerprint"]:
            raise UserError(f"{base_path} has other weights than those that it was trained on")
    tensors = {
        own: StoredTensor(each.name, FLOAT_TYPES[origin["tensors"][own][1]]) for own, each in base.tensors.items()
    }
    return AdaptedWeights(tensors, base.tied_copy, base.unused, base, base_path, revision, adapter, lora)
