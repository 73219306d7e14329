"""Reading a model's weights from disk a slice at a time: the interface of all formats, and Hugging Face folders."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from rlcore.core.errors import UserError
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import Slice, SliceMap
from rlcore.formats.hf_folder import INDEX_FILE, WEIGHTS_FILE, weight_files
from rlcore.formats.quantized import dequantized
from rlcore.formats.stacks import Part, stacked_parts
from rlcore.formats.tensor_files import FLOAT_TYPES, FileCache, FileTensor, Header, read_headers
from rlcore.layers.tensors import Shape

_SAMPLED_SLICES = 32

Found = TypeVar("Found", bound=FileTensor)
Read = Callable[[Slice], Tensor]  # a part of a model's weights


class StoredTensor(NamedTuple):
    """A tensor's name and dtype in the Hugging Face folder."""

    name: str
    dtype: torch.dtype
    part: Part | None = None  # if `name` is a stack of several tensors
    is_fixed: bool = False  # it is not trained, and a model holds it in fp32
    is_scalar: bool = False  # it is stored without an axis; the slice map gives it one

    def dtype_in(self, dtype: torch.dtype | None) -> torch.dtype:
        """Its dtype in a model of that dtype. None is the stored one."""
        if dtype is None:
            return self.dtype
        return torch.float32 if self.is_fixed else dtype


@dataclass(frozen=True)
class StoredWeights(ABC):
    tensors: dict[str, StoredTensor]  # by the slice map's name
    # A folder that is written from this one gets these back:
    tied_copy: str | None  # the name of a head that only repeats the embedding
    unused: dict[str, FileTensor]  # the tensors that training leaves alone, such as a vision tower's

    @abstractmethod
    def read(self, pieces: Iterable[Slice]) -> Iterator[tuple[Slice, Tensor]]:
        """In the order given. Do not write to the tensors."""

    def read_exact(self, pieces: Iterable[Slice]) -> Iterator[tuple[Slice, Tensor]]:
        """The same, before any rounding to the stored dtype: a bf16 run's checkpoint also has fp32 master weights."""
        return self.read(pieces)

    def read_for(self, dtype: torch.dtype | None, pieces: Iterable[Slice]) -> Iterator[tuple[Slice, Tensor]]:
        """The best values for a model of that dtype. None is the stored one."""
        return self.read(pieces) if dtype in (None, torch.bfloat16) else self.read_exact(pieces)

    @property
    def is_finer_than_bfloat16(self) -> bool:
        return any(tensor.dtype != torch.bfloat16 for tensor in self.tensors.values() if not tensor.is_fixed)

    def fingerprint(self, slice_map: SliceMap) -> str:
        """A hash of the first rows of some tensors, enough to tell two trainings apart. Checkpoints store it."""
        first = {piece.hf_name: piece for piece in slice_map.whole() if not any(a.start for a in piece.hf_region)}
        names = sorted(first)
        sample = [names[turn * len(names) // _SAMPLED_SLICES] for turn in range(_SAMPLED_SLICES)]
        rows = [next(first[name].split(1)) for name in sample]
        return hashlib.sha256(b"".join(values.float().numpy().tobytes() for _, values in self.read(rows))).hexdigest()

    def read_unused(self) -> Iterator[tuple[str, Tensor]]:
        files = FileCache()
        for name, tensor in self.unused.items():
            yield name, tensor.read_whole(files)


OpenWeights = Callable[[Path, Architecture], StoredWeights]


def some_tensors(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


@dataclass(frozen=True)
class HfWeights(StoredWeights):
    """Weights in the safetensors files of a Hugging Face folder."""

    sources: dict[str, FileTensor]  # by their stored names

    def read(self, pieces: Iterable[Slice]) -> Iterator[tuple[Slice, Tensor]]:
        files = FileCache()
        for piece in pieces:
            stored = self.tensors[piece.hf_name]
            if stored.part:
                values = self.sources[stored.name].read(files, stored.part.region_of(piece.hf_region))
                yield piece, values[0] if stored.part.expert else values
            elif stored.is_scalar:
                yield piece, self.sources[stored.name].read_whole(files)[None]
            else:
                yield piece, self.sources[stored.name].read(files, piece.hf_region)


def open_hf_weights(folder: Path, model: Architecture) -> HfWeights:
    """Refuses a folder with a missing or misshapen tensor, or with one that the architecture does not know."""
    slice_map, found = SliceMap.of(model), _by_own_name(folder, model)
    parts = {name: part for name, part in stacked_parts(slice_map).items() if part.stack in found}
    if twice := next((name for name in parts if name in found), None):
        raise UserError(f"{folder} holds {found[twice].name} twice: alone, and in {found[parts[twice].stack].name}")
    expected = {name: shape for name, shape in slice_map.hf_shapes.items() if name not in parts}
    expected |= {part.stack: part.stack_shape for part in parts.values()}
    for name in (name for name in expected if name in found):
        _check(found[name], expected[name])
    if missing := [name for name in expected if name not in found]:
        raise UserError(f"{folder} lacks {some_tensors(missing)}")
    tied_copy = found.pop(f"{model.names.head}.weight", None) if model.tied else None
    if tied_copy:
        _check_tied_copy(found[f"{model.names.embedding}.weight"], tied_copy)
    unused = {name: tensor for name, tensor in found.items() if name not in expected}
    if extra := [tensor.name for name, tensor in unused.items() if not model.is_unused(name)]:
        raise UserError(f"{folder} holds {some_tensors(extra)}, which the model in its config.json does not have")
    tensors, fixed = {}, slice_map.fixed_names
    for name in slice_map.hf_shapes:
        source = found[parts[name].stack if name in parts else name]
        dtype = FLOAT_TYPES[source.dtype]
        tensors[name] = StoredTensor(source.name, dtype, parts.get(name), name in fixed, is_scalar=not source.shape)
    return HfWeights(
        tensors=tensors,
        tied_copy=tied_copy.name if tied_copy else None,
        unused={tensor.name: tensor for tensor in unused.values()},
        sources={found[name].name: found[name] for name in expected},
    )


def read_folder(folder: Path) -> list[FileTensor]:
    """The tensors of a Hugging Face folder, dequantized. Only the files' headers are read."""
    if not (files := weight_files(folder)):
        raise UserError(
            f"{folder} has no {WEIGHTS_FILE} or {INDEX_FILE}. Pickled weights such as pytorch_model.bin are not read, "
            "because they can run code; if you trust them, load them in transformers and call save_pretrained"
        )
    headers: dict[str, Header] = {}
    for header in (header for file in files for header in read_headers(file)):
        _add_once(headers, header.name, header, folder)
    return dequantized(headers.values(), folder)


def _by_own_name(folder: Path, model: Architecture) -> dict[str, FileTensor]:
    found: dict[str, FileTensor] = {}
    for tensor in read_folder(folder):
        _add_once(found, model.own_name(tensor.name), tensor, folder)
    return found


def _add_once(found: dict[str, Found], name: str, tensor: Found, folder: Path) -> None:
    if name in found:
        raise UserError(f"{folder} holds {tensor.name} twice, in {found[name].file.name} and {tensor.file.name}")
    found[name] = tensor


def _check(tensor: FileTensor, expected: Shape) -> None:
    where = f"{tensor.file}: {tensor.name}"
    if tensor.dtype not in FLOAT_TYPES:
        raise UserError(f"{where} is stored as {tensor.dtype}; of quantized weights, only FP8 and MXFP4 are read")
    if (tensor.shape or (1,)) != expected:
        raise UserError(f"{where} has shape {list(tensor.shape)}, but config.json implies {list(expected)}")


def _check_tied_copy(embedding: FileTensor, head: FileTensor) -> None:
    if not embedding.read_whole(FileCache()).equal(head.read_whole(FileCache())):
        raise UserError(
            f"config.json says tie_word_embeddings, but {head.name} in {head.file} differs from "
            f"{embedding.name}; add model.config_overrides.tie_word_embeddings=false"
        )
