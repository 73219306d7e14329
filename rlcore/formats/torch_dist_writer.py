"""Writing Megatron-Core's `torch_dist` format: any process writes data files, and one then writes their index.

Megatron's own `save` wants whole models in memory, starts processes, and gathers the optimizer on one rank.
"""

import hashlib
import io
import math
import os
import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Size, Tensor

from rlcore.core.errors import RunError
from rlcore.core.files import write_json
from rlcore.families.slice_map import SliceMap
from rlcore.formats.torch_dist import METADATA_FILE, Place

CHUNK_NUMEL = 2**24  # a rank that wants a part of a chunk reads all of it
_BACKEND_FILE = "metadata.json"  # Megatron's own
_OBJECTS_FILE = "__objects.distcp"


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
    for rule in (rule for rule in slice_map.rules if rule.is_linear):
        for key, index in (slice_map.stored_as(rule, index) for index in rule.indices()):
            place, counts = (".".join(map(str, each)) for each in (index or [0], shapes[key][: len(index)] or [1]))
            yield f"{key.removesuffix('.weight')}._extra_state/shard_{place}_{counts}"
