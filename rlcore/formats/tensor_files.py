"""safetensors files: what their headers say, reading a region of a tensor, and writing tensors in shards."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from rlcore.core.errors import UserError, first_line
from rlcore.families.slice_map import Region, as_index
from rlcore.layers.tensors import Shape

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class FileCache:
    """Keeps the last file mapped into memory, because opening one parses its whole header.

    The pages that were read count towards the process's memory until their file is closed, so no other stays open.
    """

    def __init__(self) -> None:
        self._last: dict[Path, Any] = {}

    def get(self, file: Path) -> Any:
        if file not in self._last:
            self._last = {file: safe_open(file, framework="pt")}
        return self._last[file]


@dataclass(frozen=True)
class FileTensor(ABC):
    """A tensor that can be read from safetensors files."""

    name: str
    file: Path
    shape: Shape
    dtype: str  # as safetensors spells it

    @abstractmethod
    def read(self, files: FileCache, region: Region) -> Tensor:
        """It touches only that region's bytes. Do not write to the result."""

    def read_whole(self, files: FileCache) -> Tensor:
        return self.read(files, tuple(map(range, self.shape)))

    @property
    def nbytes(self) -> int:
        """A type that is not a float's is counted as the widest."""
        return math.prod(self.shape) * FLOAT_TYPES.get(self.dtype, torch.int64).itemsize


@dataclass(frozen=True)
class Header(FileTensor):
    """A tensor just as its file's header describes it."""

    def read(self, files: FileCache, region: Region) -> Tensor:
        stored = files.get(self.file)
        is_whole = tuple(map(len, region)) == self.shape  # a scalar or an empty tensor cannot be sliced
        values: Tensor = stored.get_tensor(self.name) if is_whole else stored.get_slice(self.name)[as_index(region)]
        return values


def read_headers(file: Path) -> list[Header]:
    try:
        with safe_open(file, framework="pt") as stored:
            slices = {name: stored.get_slice(name) for name in stored.keys()}  # noqa: SIM118 (it is not iterable)
            return [Header(name, file, tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()]
    except (OSError, SafetensorError) as error:
        raise UserError(f"{file} is missing or damaged: {first_line(error)}") from None


def write_safetensors(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:  # it has the system's error, such as a full disk, only in its text
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
        raise OSError(first_line(error)) from None
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner reads


def in_shards(tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    """A shard is emptied when the next is taken. A tensor above `shard_bytes` gets a shard of its own."""
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    if shard:
        yield shard
