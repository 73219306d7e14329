"""Weights in a Megatron-Core distributed checkpoint, checked against the model's config. See docs/convert.md."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rlcore.core.errors import UserError
from rlcore.core.files import read_json
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import Slice, SliceMap
from rlcore.formats.stored_weights import FLOAT_TYPES, StoredTensor, StoredWeights, read_headers, some_tensors
from rlcore.formats.torch_dist import METADATA_FILE, GlobalTensor, StoredTensors
from rlcore.layers.tensors import EMBEDDING, OUTPUT, Shape

FORMAT_VERSION = 1
ORIGIN_FILE = "rlcore.json"  # how the tensors were named and typed in the Hugging Face folder
UNUSED_FILE = "unused.safetensors"
MASTERS = "optimizer.state.param."  # before a weight's key


@dataclass(frozen=True)
class MegatronWeights(StoredWeights):
    stored: StoredTensors

    def read(self, pieces: Iterable[Slice]) -> Iterator[tuple[Slice, Tensor]]:
        read = self.stored.reader()
        for piece in pieces:
            room = torch.empty(piece.shape, dtype=self.tensors[piece.hf_name].dtype)
            yield piece, read(piece.key, piece.index, piece.region, room)

    def read_exact(self, pieces: Iterable[Slice]) -> Iterator[tuple[Slice, Tensor]]:
        read = self.stored.reader()
        for piece in pieces:
            key = MASTERS + piece.key if MASTERS + piece.key in self.stored.tensors else piece.key
            yield piece, read(key, piece.index, piece.region, torch.empty(piece.shape, dtype=torch.float32))

    @property
    def is_finer_than_bfloat16(self) -> bool:
        return any(key.startswith(MASTERS) for key in self.stored.tensors) or super().is_finer_than_bfloat16


def recorded_sizes(model: Architecture) -> dict[str, int]:
    """The sizes that a checkpoint records, because the shapes of fused and padded tensors do not show them."""
    return {"num_attention_heads": model.heads, "num_key_value_heads": model.kv_heads, "vocab_size": model.vocab}


def is_megatron_checkpoint(folder: Path) -> bool:
    return (folder / METADATA_FILE).exists() or (folder / ORIGIN_FILE).exists() or any(folder.glob("*.distcp"))


def open_megatron_weights(folder: Path, slice_map: SliceMap) -> MegatronWeights:
    """It may have been saved at any layout, and by Megatron itself."""
    model = slice_map.model
    names, tied_copy, has_unused = _read_origin(folder, model)
    stored, pieces = StoredTensors(folder), slice_map.whole()
    _check_keys(folder, stored.tensors, slice_map.stored_shapes(), model)
    for piece in pieces:
        if not stored.holds(piece):
            raise UserError(f"{folder} lacks the part of {piece.key} that is {piece.hf_name}")
    dtypes = {piece.hf_name: stored.tensors[piece.key].dtype for piece in pieces}
    tensors = {name: names.get(name) or StoredTensor(name, dtype) for name, dtype in dtypes.items()}
    unused = {header.name: header.file for header in read_headers(folder / UNUSED_FILE)} if has_unused else {}
    return MegatronWeights(tensors, tied_copy, unused, stored)


def _read_origin(folder: Path, model: Architecture) -> tuple[dict[str, StoredTensor], str | None, bool]:
    file = folder / ORIGIN_FILE
    if not file.exists() and not model.text_config:  # Megatron itself writes none
        return {}, None, False
    origin = read_json(file)
    if origin.get("format") != FORMAT_VERSION:
        raise UserError(f"{file} has format {origin.get('format')}, and this rlcore reads {FORMAT_VERSION}; upgrade it")
    try:
        names = {own: StoredTensor(name, FLOAT_TYPES[dtype]) for own, (name, dtype) in origin["tensors"].items()}
        for name, size in recorded_sizes(model).items():
            if origin["sizes"][name] != size:
                raise UserError(f"{folder} was written with {name}={origin['sizes'][name]}, but its config has {size}")
        return names, origin["tied_copy"], origin["has_unused"]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{file} is damaged: {error!r}") from None


def _check_keys(folder: Path, stored: dict[str, GlobalTensor], expected: dict[str, Shape], model: Architecture) -> None:
    if missing := [key for key in expected if key not in stored]:
        raise UserError(f"{folder} lacks {some_tensors(missing)}")
    excused = ("optimizer.", "chained_", OUTPUT) if model.scalar else ("optimizer.", "chained_")
    if extra := [key for key in stored if key not in expected and not key.startswith(excused)]:
        raise UserError(f"{folder} holds {some_tensors(extra)}, for which its config.json has no place")
    for key, shape in expected.items():
        actual = stored[key].shape
        is_padded = key in (EMBEDDING, OUTPUT) and actual[1:] == shape[1:] and actual[0] > shape[0]
        if actual != shape and not is_padded:
            raise UserError(f"{folder}: {key} has shape {list(actual)}, but config.json implies {list(shape)}")
        if stored[key].dtype not in FLOAT_TYPES.values():
            raise UserError(f"{folder}: {key} is stored as {stored[key].dtype}; quantized weights are not supported")
