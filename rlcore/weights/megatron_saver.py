"""Writing a model's weights as a Megatron-Core distributed checkpoint in one process, a slice at a time."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlcore.core.bins import runs_within
from rlcore.core.files import write_json
from rlcore.families.slice_map import Slice, SliceMap
from rlcore.formats.megatron_weights import FORMAT_VERSION, ORIGIN_FILE, UNUSED_FILE, hidden_sizes
from rlcore.formats.pretrained import Pretrained
from rlcore.formats.stored_weights import FLOAT_TYPES
from rlcore.formats.torch_dist import Place
from rlcore.formats.torch_dist_writer import write_data_file, write_index
from rlcore.weights.saver import unused_tensors, write_safetensors
from rlcore.weights.streams import WeightStream


def write_megatron_weights(
    pieces: list[Slice],
    stream: WeightStream,
    source: Pretrained,
    dtype: torch.dtype | None,
    folder: Path,
    shard_bytes: int,
) -> None:
    """`stream` brings `pieces` in their order, each in a tensor of its own."""
    slice_map, by_key = SliceMap.of(source.architecture), defaultdict(set)
    for piece in pieces:
        by_key[piece.key].add(dtype or source.weights.tensors[piece.hf_name].dtype)
    # One tensor has one dtype, which must hold each of its sources exactly.
    dtypes = {key: functools.reduce(torch.promote_types, own) for key, own in by_key.items()}
    shapes = slice_map.stored_shapes()

    def chunks(count: int) -> Iterator[tuple[Place, Tensor]]:
        for _, (piece, values) in zip(range(count), stream, strict=False):
            yield Place(piece.key, piece.index, piece.region, shapes[piece.key]), values.to(dtypes[piece.key])

    counts = _counts_per_file([piece.numel * dtypes[piece.key].itemsize for piece in pieces], shard_bytes)
    files = [write_data_file(folder, number, chunks(count)) for number, count in enumerate(counts)]
    write_index(folder, files, slice_map)
    write_origin(source, dtype, folder)


def write_origin(source: Pretrained, dtype: torch.dtype | None, folder: Path, **further: Any) -> None:
    """What it takes to give the Hugging Face folder back."""
    if unused := dict(unused_tensors(source, dtype)):
        write_safetensors(unused, folder / UNUSED_FILE)
    codes = {dtype: code for code, dtype in FLOAT_TYPES.items()}
    origin = {
        "format": FORMAT_VERSION,
        "sizes": hidden_sizes(source.architecture),
        "tied_copy": source.weights.tied_copy,
        "has_unused": bool(unused),
        "tensors": {own: [each.name, codes[dtype or each.dtype]] for own, each in source.weights.tensors.items()},
    }
    write_json(origin | further, folder / ORIGIN_FILE)


def _counts_per_file(sizes: list[int], shard_bytes: int) -> list[int]:
    return list(map(len, runs_within(shard_bytes, sizes, int)))
