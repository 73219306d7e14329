"""Reading tensors from PyTorch's distributed checkpoint files, in which Megatron-Core stores its own."""

import functools
import io
import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import torch
from torch import Tensor

from rlcore.core.errors import UserError, first_line
from rlcore.families.slice_map import Region, Slice
from rlcore.families.tensors import Index, Shape

METADATA_FILE = ".metadata"
_RECORDS = ("torch.distributed.checkpoint.", "megatron.core.dist_checkpointing.")
_HARMLESS = {"torch.serialization._get_layout", "pathlib.PosixPath", "collections.OrderedDict", "torch.Size"}


class Place(NamedTuple):
    """A block of a global tensor."""

    key: str
    at: Index  # on the first axes, which count the layers and the experts
    region: Region  # on the remaining axes
    whole: Shape

    @property
    def global_region(self) -> Region:
        return (*(range(start, start + 1) for start in self.at), *self.region)


class Chunk(NamedTuple):
    region: Region  # of its global tensor
    file: Path
    offset: int
    length: int

    def load(self) -> Tensor:
        try:
            with self.file.open("rb") as stream:
                stream.seek(self.offset)
                stored = io.BytesIO(stream.read(self.length))
            with ZipFile(stored) as archive:  # torch.load ignores the checksums, and a writer may leave them out
                if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                    raise ValueError("its checksum does not match")
            stored.seek(0)
            values: Tensor = torch.load(stored, map_location="cpu", weights_only=True)
            return values.reshape([len(axis) for axis in self.region])
        except Exception as error:  # damage shows as whatever the zip reader or the unpickler trips over
            raise UserError(f"{self.file} is damaged at byte {self.offset}: {first_line(error)}") from None


class GlobalTensor(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    chunks: list[Chunk]


class StoredTensors:
    """Any block of a checkpoint's tensors, however the layout that saved them has cut them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.tensors = folder, _read_index(folder)
        self._by_index: dict[str, dict[Index, list[Chunk]]] = {}

    def holds(self, piece: Slice) -> bool:
        overlaps = self._overlaps(piece.key, piece.index, piece.region)
        return sum(math.prod(map(len, common)) for _, common in overlaps) == piece.numel

    def reader(self) -> "Reader":
        load = functools.lru_cache(maxsize=1)(Chunk.load)  # neighbours often share a chunk

        def read(key: str, index: Index, region: Region, into: Tensor) -> Tensor:
            for chunk, common in self._overlaps(key, index, region):
                stored = load(chunk)[(0,) * len(index)]
                into[_within(common, region)] = stored[_within(common, chunk.region[len(index) :])]
            return into

        return read

    def _overlaps(self, key: str, index: Index, region: Region) -> Iterator[tuple[Chunk, Region]]:
        if key not in self._by_index:
            self._by_index[key] = defaultdict(list)
            for chunk in self.tensors[key].chunks:
                self._by_index[key][tuple(axis.start for axis in chunk.region[: len(index)])].append(chunk)
        for chunk in self._by_index[key][index]:
            axes = zip(region, chunk.region[len(index) :], strict=True)
            common = tuple(range(max(ours.start, its.start), min(ours.stop, its.stop)) for ours, its in axes)
            if all(common):
                yield chunk, common


Reader = Callable[[str, Index, Region, Tensor], Tensor]


def _within(part: Region, whole: Region) -> tuple[slice, ...]:
    return tuple(slice(own.start - base.start, own.stop - base.start) for own, base in zip(part, whole, strict=True))


class _Record:
    """Stands in for every class of the metadata, and only keeps what it is given."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        # A tensor's properties come as a tuple that begins with the dtype.
        vars(self).update(state if isinstance(state, dict) else {"dtype": state[0]})


class _DataOnly(pickle.Unpickler):
    """PyTorch's own reader would run any code that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) == ("torch", "Size"):
            return tuple
        if module.startswith(_RECORDS) or f"{module}.{name}" in _HARMLESS:
            return _Record
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is code and not a checkpoint's data")


def _read_index(folder: Path) -> dict[str, GlobalTensor]:
    """Where each tensor's chunks lie. Their files are all there, and long enough."""
    try:
        with (folder / METADATA_FILE).open("rb") as stream:
            tensors = _tensors(_DataOnly(stream).load(), folder)
    except Exception as error:
        raise UserError(f"cannot read {folder / METADATA_FILE}: {first_line(error)}") from None
    ends: dict[Path, int] = {}
    for chunk in (chunk for tensor in tensors.values() for chunk in tensor.chunks):
        ends[chunk.file] = max(ends.get(chunk.file, 0), chunk.offset + chunk.length)
    for file, end in ends.items():
        if not file.is_file():
            raise UserError(f"{file} is missing")
        if file.stat().st_size < end:
            raise UserError(f"{file} is truncated: it has {file.stat().st_size} bytes, and needs at least {end}")
    return tensors


def _tensors(metadata: Any, folder: Path) -> dict[str, GlobalTensor]:
    places = {(index.fqn, getattr(index, "offset", None)): place for index, place in metadata.storage_data.items()}

    def chunk(key: str, stored: Any) -> Chunk:
        place = places[key, stored.offsets]
        region = tuple(range(start, start + size) for start, size in zip(stored.offsets, stored.sizes, strict=True))
        return Chunk(region, folder / Path(place.relative_path).name, place.offset, place.length)

    return {
        key: GlobalTensor(entry.size, entry.properties.dtype, [chunk(key, each) for each in entry.chunks])
        for key, entry in metadata.state_dict_metadata.items()
        if hasattr(entry, "chunks")  # the others are pickled objects
    }
