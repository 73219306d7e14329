"""From a stored model into a rank's parameters."""

import zlib

import torch

from rlcore.core.layout import Coordinates, Layout
from rlcore.families.lora import Lora
from rlcore.families.slice_map import SliceMap, as_index
from rlcore.formats.pretrained import Pretrained
from rlcore.weights.local_shards import LocalShards


@torch.no_grad()
def load_pretrained(
    chunks: torch.nn.ModuleList, source: Pretrained, layout: Layout, at: Coordinates, seed: int
) -> None:
    """Read this rank's share, and nothing else."""
    for parameter in chunks.parameters():
        parameter.zero_()  # padded vocabulary rows, a new value head and an adapter's B have no source
    shards = LocalShards(chunks)
    for piece, values in source.weights.read(SliceMap.of(source.architecture).held_at(layout, at)):
        shards.view(piece).copy_(values)
    if source.lora:
        _initialize_adapter(shards, source.lora, layout, at, seed)


def _initialize_adapter(shards: LocalShards, lora: Lora, layout: Layout, at: Coordinates, seed: int) -> None:
    """A has PEFT's distribution. It is drawn whole, from its name and the seed, so no layout changes it."""
    slice_map = lora.slice_map
    for piece in slice_map.held_at(layout, at):
        if ".lora_A." in piece.hf_name:
            shape = slice_map.hf_shapes[piece.hf_name]
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {piece.hf_name}".encode()))
            whole = torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
            shards.view(piece).copy_(whole[as_index(piece.hf_region)])
