"""Writing the weights of a Megatron-Core distributed checkpoint in one process, a slice at a time.

Megatron's own `save` wants the whole model in memory. This drives the PyTorch writer that it builds on.
"""

import functools
import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Size, Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlan, WriteItem
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from rlcore.families.slice_map import Slice, SliceMap
from rlcore.formats.hf_folder import write_json
from rlcore.formats.megatron_weights import BACKEND_FILE, FORMAT_VERSION, ORIGIN_FILE, UNUSED_FILE, hidden_sizes
from rlcore.formats.pretrained import Pretrained
from rlcore.formats.stored_weights import FLOAT_TYPES
from rlcore.weights.saver import unused_tensors, write_safetensors
from rlcore.weights.streams import WeightStream


class _FromStream(DefaultSavePlanner):
    """The writer asks for a file's tensors in an order of its own, so they are read before it begins."""

    def __init__(self) -> None:
        super().__init__()
        self.ready: dict[MetadataIndex, Tensor] = {}

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        if write_item.tensor_data:
            return self.ready.pop(write_item.index).to(write_item.tensor_data.properties.dtype)
        nothing = io.BytesIO()
        torch.save([None], nothing)
        return nothing


def write_megatron_weights(
    pieces: list[Slice],
    stream: WeightStream,
    source: Pretrained,
    dtype: torch.dtype | None,
    folder: Path,
    shard_bytes: int,
) -> None:
    """`stream` brings `pieces` in their order, and its tensors stay valid."""
    slice_map = SliceMap.of(source.architecture)
    dtypes = {name: dtype or stored.dtype for name, stored in source.weights.tensors.items()}
    files = [SavePlan(items) for items in _files(_tensor_items(pieces, slice_map, dtypes), shard_bytes)]
    plans, metadata = create_default_global_save_plan([*files, SavePlan(list(_extra_states(slice_map)))])
    writer, planner, results = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0), _FromStream(), []
    writer.set_up_storage_writer(is_coordinator=True)
    for plan in writer.prepare_global_plan(plans):
        for item in plan.items:
            if item.tensor_data:
                planner.ready[item.index] = next(stream)[1].reshape(item.tensor_data.chunk.sizes).contiguous()
        results.append(writer.write_data(plan, planner).wait())
    writer.storage_meta = lambda: None  # type: ignore[method-assign]  # it would record the temporary path
    writer.finish(metadata, results)
    torch.save({}, folder / "common.pt")
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    write_json(backends | {f"{name}_version": 1 for name in backends}, folder / BACKEND_FILE)
    _write_origin(source, dtypes, dict(unused_tensors(source, dtype)), folder)


def _tensor_items(pieces: list[Slice], slice_map: SliceMap, dtypes: dict[str, torch.dtype]) -> Iterator[WriteItem]:
    shapes, by_key = slice_map.stored_shapes(), defaultdict(set)
    for piece in pieces:
        by_key[piece.key].add(dtypes[piece.hf_name])
    for piece in pieces:
        offsets = Size([*piece.index, *(axis.start for axis in piece.region)])
        chunk = ChunkStorageMetadata(offsets, Size([1] * len(piece.index) + list(piece.shape)))
        # One tensor has one dtype, which must hold each of its sources exactly.
        properties = TensorProperties(functools.reduce(torch.promote_types, by_key[piece.key]))
        data = TensorWriteData(chunk, properties, Size(shapes[piece.key]))
        yield WriteItem(MetadataIndex(piece.key, offsets), WriteItemType.SHARD, tensor_data=data)


def _files(items: Iterator[WriteItem], shard_bytes: int) -> list[list[WriteItem]]:
    files: list[list[WriteItem]] = []
    room = 0
    for item in items:
        assert item.tensor_data
        size = item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        if size > room:
            files.append([])
            room = shard_bytes
        files[-1].append(item)
        room -= size
    return files


def _extra_states(slice_map: SliceMap) -> Iterator[WriteItem]:
    """Megatron looks for an object beside each linear layer, where Transformer Engine keeps its FP8 state."""
    shapes = slice_map.stored_shapes()
    for rule in (rule for rule in slice_map.rules if rule.is_linear):
        for key, index in (slice_map.stored_as(rule, index) for index in rule.indices()):
            place, counts = (".".join(map(str, each)) for each in (index or [0], shapes[key][: len(index)] or [1]))
            name = f"{key.removesuffix('.weight')}._extra_state/shard_{place}_{counts}"
            yield WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)


def _write_origin(source: Pretrained, dtypes: dict[str, torch.dtype], unused: dict[str, Tensor], folder: Path) -> None:
    if unused:
        write_safetensors(unused, folder / UNUSED_FILE)
    codes = {dtype: code for code, dtype in FLOAT_TYPES.items()}
    origin: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "sizes": hidden_sizes(source.architecture),
        "tied_copy": source.weights.tied_copy,
        "has_unused": bool(unused),
        "tensors": {own: [stored.name, codes[dtypes[own]]] for own, stored in source.weights.tensors.items()},
    }
    write_json(origin, folder / ORIGIN_FILE)
