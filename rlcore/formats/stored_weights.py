"""Reading a model's weights from disk a slice at a time: the interface of all formats, and safetensors files."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rlcore.core.errors import UserError, first_line
from rlcore.core.files import read_json
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import Slice, SliceMap, as_index
from rlcore.formats.hf_folder import INDEX_FILE, WEIGHTS_FILE
from rlcore.layers.tensors import Shape

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SAMPLED_SLICES = 32

Read = Callable[[Slice], Tensor]  # a part of a model's weights


class StoredTensor(NamedTuple):
    """A tensor's name and dtype in the Hugging Face folder."""

    name: str
    dtype: torch.dtype


@dataclass(frozen=True)
class StoredWeights(ABC):
    tensors: dict[str, StoredTensor]  # by the slice map's name
    # A folder that is written from this one gets these back:
    tied_copy: str | None  # the name of a head that only repeats the embedding
    unused: dict[str, Path]  # the safetensors file of each tensor that training leaves alone, such as a vision tower's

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
        return any(tensor.dtype != torch.bfloat16 for tensor in self.tensors.values())

    def fingerprint(self, slice_map: SliceMap) -> str:
        """A hash of the first rows of some tensors, enough to tell two trainings apart. Checkpoints store it."""
        first = {piece.hf_name: piece for piece in slice_map.whole() if not any(a.start for a in piece.hf_region)}
        names = sorted(first)
        sample = [names[turn * len(names) // _SAMPLED_SLICES] for turn in range(_SAMPLED_SLICES)]
        rows = [next(first[name].split(1)) for name in sample]
        return hashlib.sha256(b"".join(values.float().numpy().tobytes() for _, values in self.read(rows))).hexdigest()

    def read_unused(self) -> Iterator[tuple[str, Tensor]]:
        for name, file in self.unused.items():
            with safe_open(file, framework="pt") as stored:
                yield name, stored.get_tensor(name)


OpenWeights = Callable[[Path, Architecture], StoredWeights]


def some_tensors(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class Header(NamedTuple):
    """What a safetensors file says about one of its tensors."""

    name: str
    file: Path
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class HfWeights(StoredWeights):
    """Weights in the safetensors files of a Hugging Face folder."""

    files: dict[str, Path]

    def read(self, pieces: Iterable[Slice]) -> Iterator[tuple[Slice, Tensor]]:
        for file, neighbours in groupby(pieces, key=lambda piece: self.files[piece.hf_name]):
            with safe_open(file, framework="pt") as stored:  # memory-mapped
                for piece in neighbours:
                    yield piece, stored.get_slice(self.tensors[piece.hf_name].name)[as_index(piece.hf_region)]


def open_hf_weights(folder: Path, model: Architecture) -> HfWeights:
    """Refuses a folder with a missing or misshapen tensor, or with one that the architecture does not know."""
    expected = SliceMap.of(model).hf_shapes
    headers: dict[str, Header] = {}
    for header in (header for file in _weight_files(folder) for header in read_headers(file)):
        name = model.own_name(header.name)
        if name in headers:
            raise UserError(f"{folder} holds {header.name} twice, in {headers[name].file.name} and {header.file.name}")
        if name in expected:
            _check(header, expected[name])
        headers[name] = header
    if missing := [name for name in expected if name not in headers]:
        raise UserError(f"{folder} lacks {some_tensors(missing)}")
    tied_copy = headers.pop(f"{model.names.head}.weight", None) if model.tied else None
    if tied_copy:
        _check_tied_copy(headers[f"{model.names.embedding}.weight"], tied_copy)
    unused = {name: header for name, header in headers.items() if name not in expected}
    if extra := [each.name for name, each in unused.items() if not model.is_unused(name)]:
        raise UserError(f"{folder} holds {some_tensors(extra)}, for which its config.json has no place")
    return HfWeights(
        tensors={name: StoredTensor(headers[name].name, FLOAT_TYPES[headers[name].dtype]) for name in expected},
        tied_copy=tied_copy.name if tied_copy else None,
        unused={header.name: header.file for header in unused.values()},
        files={name: headers[name].file for name in expected},
    )


def read_headers(file: Path) -> list[Header]:
    try:
        with safe_open(file, framework="pt") as stored:
            slices = {name: stored.get_slice(name) for name in stored.keys()}  # noqa: SIM118 (it is not iterable)
            return [Header(name, file, tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()]
    except (OSError, SafetensorError) as error:
        raise UserError(f"{file} is missing or damaged: {first_line(error)}") from None


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if (folder / INDEX_FILE).exists():
        files = read_json(folder / INDEX_FILE).get("weight_map")
        if not isinstance(files, dict):
            raise UserError(f"{folder / INDEX_FILE} lacks its weight_map")
        return [folder / name for name in sorted(set(map(str, files.values())))]
    raise UserError(
        f"{folder} has no {WEIGHTS_FILE} or {INDEX_FILE}. Pickled weights such as pytorch_model.bin are not read, "
        "because they can run code; if you trust them, load them in transformers and call save_pretrained"
    )


def _check(header: Header, expected: Shape) -> None:
    where = f"{header.file}: {header.name}"
    if header.dtype not in FLOAT_TYPES:
        raise UserError(f"{where} is stored as {header.dtype}; quantized weights are not supported")
    if header.shape != expected:
        raise UserError(f"{where} has shape {list(header.shape)}, but config.json implies {list(expected)}")


def _check_tied_copy(embedding: Header, head: Header) -> None:
    with safe_open(embedding.file, framework="pt") as first, safe_open(head.file, framework="pt") as second:
        if not first.get_tensor(embedding.name).equal(second.get_tensor(head.name)):
            raise UserError(
                f"config.json says tie_word_embeddings, but {head.name} in {head.file} differs from "
                f"{embedding.name}; add model.config_overrides.tie_word_embeddings=false"
            )
