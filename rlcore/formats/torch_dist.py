"""Reading and writing `torch_dist`, PyTorch's distributed checkpoint files, in which Megatron-Core stores tensors.

Any process writes data files, and one then writes their index. This is written by hand because Megatron's `save` wants
whole models in memory, starts processes and gathers the optimizer on one rank, and PyTorch's reader would run any code
that the index names.
"""

import functools
import hashlib
import io
import math
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import torch
from torch import Size, Tensor

from rlcore.core.errors import RunError, UserError, first_line
from rlcore.core.files import write_json
from rlcore.families.slice_map import Region, Slice, SliceMap
from rlcore.layers.tensors import Index, Shape

METADATA_FILE = ".metadata"
_RECORDS = ("torch.distributed.checkpoint.", "megatron.core.dist_checkpointing.")
_HARMLESS = {"torch.serialization._get_layout", "pathlib.PosixPath", "collections.OrderedDict", "torch.Size"}
CHUNK_NUMEL = 2**24  # a rank that wants a part of a chunk reads all of it
_BACKEND_FILE = "metadata.json"  # Megatron's own
_OBJECTS_FILE = "__objects.distcp"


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
    """Unpickles the index without running any code."""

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


class Entry(NamedTuple):
    place: Place
    dtype: torch.dtype
    offset: int
    length: int


class DataFile(NamedTuple):
    name: str
    entries: list[Entry]
    sha256: str


def write_data_file(folder: Path, number: int, chunks: Iterable[tuple[Place, Tensor]]) -> DataFile:
    """Each tensor must have a storage of its own, in the CPU's memory: a view would bring all that is behind it."""
    file, entries, checksum = folder / f"__{number}_0.distcp", [], hashlib.sha256()
    with file.open("xb") as stream:
        for place, values in chunks:
            stored = io.BytesIO()  # on a full disk, torch.save would hide the cause
            torch.save(values.view([len(axis) for axis in place.global_region]), stored)
            entries.append(Entry(place, values.dtype, stream.tell(), stored.tell()))
            stream.write(stored.getbuffer())
            checksum.update(stored.getbuffer())
        stream.flush()
        os.fsync(stream.fileno())
    return DataFile(file.name, entries, checksum.hexdigest())


def write_index(folder: Path, files: Sequence[DataFile], slice_map: SliceMap) -> None:
    """Makes a checkpoint of `files`, if they hold each of their tensors once."""
    # Slow to import, and most commands never need it.
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    tensors: dict[str, dcp.TensorStorageMetadata] = {}
    storage = {}
    for file in files:
        for place, dtype, offset, length in file.entries:
            new = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), Size(place.whole), [])
            chunks, starts = tensors.setdefault(place.key, new).chunks, [axis.start for axis in place.global_region]
            storage[dcp.MetadataIndex(place.key, starts, len(chunks))] = _StorageInfo(file.name, offset, length)
            chunks.append(dcp.ChunkStorageMetadata(Size(starts), Size(map(len, place.global_region))))
    for key, tensor in tensors.items():
        distinct = len({chunk.offsets for chunk in tensor.chunks}) == len(tensor.chunks)
        if not distinct or sum(math.prod(chunk.sizes) for chunk in tensor.chunks) != math.prod(tensor.size):
            raise RunError(f"the ranks did not write exactly one copy of {key}")
    objects = {name: dcp.BytesStorageMetadata() for name in _extra_states(slice_map)}
    nothing = io.BytesIO()
    torch.save([None], nothing)
    (folder / _OBJECTS_FILE).write_bytes(nothing.getvalue())
    storage |= {dcp.MetadataIndex(name): _StorageInfo(_OBJECTS_FILE, 0, nothing.tell()) for name in objects}
    index = dcp.Metadata({**tensors, **objects}, storage_data=storage, version="1.0.0")
    (folder / METADATA_FILE).write_bytes(pickle.dumps(index))
    common = io.BytesIO()
    torch.save({}, common)
    (folder / "common.pt").write_bytes(common.getvalue())
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    write_json(backends | {f"{name}_version": 1 for name in backends}, folder / _BACKEND_FILE)


def _extra_states(slice_map: SliceMap) -> Iterable[str]:
    """Megatron looks for an object beside each linear layer, where Transformer Engine keeps its FP8 state."""
    shapes = slice_map.stored_shapes()
    for rule in (rule for rule in slice_map.rules if rule.linear and rule.split != "replicated"):
        for key, index in (slice_map.stored_as(rule, index) for index in rule.indices()):
            place, counts = (".".join(map(str, each)) for each in (index or [0], shapes[key][: len(index)] or [1]))
            yield f"{key.removesuffix('.weight')}._extra_state/shard_{place}_{counts}"
