"""From a Hugging Face folder into a rank's parameters."""

from collections import defaultdict
from pathlib import Path

import torch
from safetensors import safe_open

from rlcore.core.layout import Coordinates, Layout
from rlcore.families.pretrained import Pretrained
from rlcore.families.slice_map import Slice, as_index, slices_of
from rlcore.models.gpt import PackedGPT
from rlcore.weights.local_shards import LocalShards


@torch.no_grad()
def load_pretrained(model: PackedGPT, source: Pretrained, layout: Layout, at: Coordinates) -> None:
    """Read this rank's share, and nothing else, from the memory-mapped files."""
    for parameter in model.parameters():
        parameter.zero_()  # padded vocabulary rows, and a new value head, have no source
    by_file: dict[Path, list[Slice]] = defaultdict(list)
    for piece in slices_of(source.architecture, layout, at.tp, at.pp):
        by_file[source.tensor_files[piece.hf_name]].append(piece)
    shards = LocalShards(model)
    for file, pieces in by_file.items():
        with safe_open(file, framework="pt") as stored:
            for piece in pieces:
                shards.view(piece).copy_(stored.get_slice(piece.hf_name)[as_index(piece.hf_region)])
