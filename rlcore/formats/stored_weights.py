"""A model's weights on disk, in whichever format. Nothing is held in memory."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import Slice, SliceMap

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SAMPLED_SLICES = 32

Read = Callable[[Slice], Tensor]  # a part of a model's weights


class StoredTensor(NamedTuple):
    """As a Hugging Face folder has it."""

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
        """Of the first row of some tensors, which is enough to tell two trainings apart. Checkpoints store it."""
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
