"""Weights in a Megatron-Core distributed checkpoint, checked against the model's config. See docs/convert.md."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlcore.core.errors import UserError
from rlcore.core.files import read_json
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import Slice, SliceMap
from rlcore.formats.stacks import stacked_parts
from rlcore.formats.stored_weights import StoredTensor, StoredWeights, some_tensors
from rlcore.formats.tensor_files import FLOAT_TYPES, FileTensor, read_headers
from rlcore.formats.torch_dist import METADATA_FILE, GlobalTensor, StoredTensors
from rlcore.layers.tensors import EMBEDDING, OUTPUT, Shape

# Format 1 names no implementation, stacks or scalars, and has its unused tensors in one file.
FORMAT_VERSION = 2
ORIGIN_FILE = "rlcore.json"  # how the tensors were named and typed in the Hugging Face folder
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


def _recorded_sizes(model: Architecture) -> dict[str, int]:
    """The sizes that a checkpoint records, because the shapes of fused and padded tensors do not show them."""
    return {"num_attention_heads": model.heads, "num_key_value_heads": model.kv_heads, "vocab_size": model.vocab}


def is_megatron_checkpoint(folder: Path) -> bool:
    return (folder / METADATA_FILE).exists() or (folder / ORIGIN_FILE).exists() or any(folder.glob("*.distcp"))


def open_megatron_weights(folder: Path, slice_map: SliceMap) -> MegatronWeights:
    """It may have been saved at any layout, and by Megatron itself."""
    model = slice_map.model
    origin = _read_origin(folder, model)
    stored, pieces = StoredTensors(folder), slice_map.whole()
    _check_keys(folder, stored.tensors, slice_map.stored_shapes(), model)
    for piece in pieces:
        if not stored.holds(piece):
            raise UserError(f"{folder} lacks the part of {piece.key} that is {piece.hf_name}")
    dtypes = {piece.hf_name: stored.tensors[piece.key].dtype for piece in pieces}
    fixed = slice_map.fixed_names
    tensors = {
        name: origin.tensors.get(name, StoredTensor(name, dtype))._replace(is_fixed=name in fixed)
        for name, dtype in dtypes.items()
    }
    unused: dict[str, FileTensor] = {each.name: each for file in origin.unused_files for each in read_headers(file)}
    return MegatronWeights(tensors, origin.tied_copy, unused, stored)


def describe_origin(
    weights: StoredWeights, model: Architecture, dtype: torch.dtype | None, unused_files: Iterable[str]
) -> dict[str, Any]:
    """The content of `ORIGIN_FILE`, for those weights in that dtype."""
    codes = {dtype: code for code, dtype in FLOAT_TYPES.items()}
    return {
        "format": FORMAT_VERSION,
        "implementation": model.implementation,
        "sizes": _recorded_sizes(model),
        "tied_copy": weights.tied_copy,
        "unused_files": list(unused_files),
        "stacks": list(dict.fromkeys(each.part.stack for each in weights.tensors.values() if each.part)),
        "scalars": [own for own, each in weights.tensors.items() if each.is_scalar],
        "tensors": {own: [each.name, codes[each.dtype_in(dtype)]] for own, each in weights.tensors.items()},
    }


class _Origin(NamedTuple):
    tensors: dict[str, StoredTensor]
    tied_copy: str | None
    unused_files: list[Path]


def _read_origin(folder: Path, model: Architecture) -> _Origin:
    file = folder / ORIGIN_FILE
    if not file.exists() and not model.text_config:  # Megatron itself writes none
        _check_implementation(folder, "family", model)
        return _Origin({}, None, [])
    origin = read_json(file)
    if origin.get("format") not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{file} has format {origin.get('format')}, and this rlcore reads up to {FORMAT_VERSION}; upgrade rlcore"
        )
    try:
        if origin["format"] == 1:
            unused_files = ["unused.safetensors"] if origin["has_unused"] else []
            origin |= {"implementation": "family", "stacks": [], "scalars": [], "unused_files": unused_files}
        _check_implementation(folder, origin["implementation"], model)
        for name, size in _recorded_sizes(model).items():
            if origin["sizes"][name] != size:
                raise UserError(f"{folder} was written with {name}={origin['sizes'][name]}, but its config has {size}")
        stacks, scalars = set(origin["stacks"]), set(origin["scalars"])
        parts = {own: part for own, part in stacked_parts(SliceMap.of(model)).items() if part.stack in stacks}
        if lost := stacks - {part.stack for part in parts.values()}:
            raise UserError(
                f"{folder} holds {some_tensors(sorted(lost))}, which the model in its config.json does not have"
            )
        tensors = {
            own: StoredTensor(name, FLOAT_TYPES[dtype], parts.get(own), is_scalar=own in scalars)
            for own, (name, dtype) in origin["tensors"].items()
        }
        return _Origin(tensors, origin["tied_copy"], [folder / Path(name).name for name in origin["unused_files"]])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{file} is damaged: {error!r}") from None


def _check_implementation(folder: Path, written_by: str, model: Architecture) -> None:
    """The two have other keys, and fuse other tensors."""
    if written_by != model.implementation:
        raise UserError(
            f"{folder} holds the tensors of model.implementation={written_by}, not of {model.implementation}; add "
            f"model.implementation={written_by}. To switch implementations, run `rlcore convert megatron-to-hf` with "
            "that setting, and use the converted model"
        )


def _check_keys(folder: Path, stored: dict[str, GlobalTensor], expected: dict[str, Shape], model: Architecture) -> None:
    if missing := [key for key in expected if key not in stored]:
        raise UserError(f"{folder} lacks {some_tensors(missing)}")
    excused: tuple[str, ...] = ("optimizer.", "chained_")
    if model.scalar:  # a critic leaves the language model's head behind
        excused += (OUTPUT, *(rule.key for rule in replace(model, head="logits").tensor_rules()))
    if extra := [key for key in stored if key not in expected and not key.startswith(excused)]:
        raise UserError(f"{folder} holds {some_tensors(extra)}, which the model in its config.json does not have")
    for key, shape in expected.items():
        actual = stored[key].shape
        is_padded = key in (EMBEDDING, OUTPUT) and actual[1:] == shape[1:] and actual[0] > shape[0]
        if actual != shape and not is_padded:
            raise UserError(f"{folder}: {key} has shape {list(actual)}, but config.json implies {list(shape)}")
        if stored[key].dtype not in FLOAT_TYPES.values():
            raise UserError(f"{folder}: {key} is stored as {stored[key].dtype}; quantized weights are not supported")
