"""From a stored model into a rank's parameters."""

import zlib
from collections import defaultdict
from collections.abc import Iterable

import torch

from rlcore.core.layout import Coordinates, Layout
from rlcore.families.lora import Lora
from rlcore.families.slice_map import SliceMap, as_index
from rlcore.formats.pretrained import Pretrained
from rlcore.weights.shards import LocalShards

# (parameter, where the master weights begin in the flattened parameter, the master weights)
Masters = Iterable[tuple[torch.Tensor, int, torch.Tensor]]


@torch.no_grad()
def load_pretrained(
    chunks: torch.nn.ModuleList, source: Pretrained, layout: Layout, at: Coordinates, seed: int
) -> None:
    """Read this rank's share, and nothing else."""
    for parameter in chunks.parameters():
        parameter.zero_()  # padded vocabulary rows, a new value head and an adapter's B have no source
    shards = LocalShards(chunks)
    dtype = vars(chunks[0])["config"].params_dtype
    for piece, values in source.weights.read_for(dtype, SliceMap.of(source.architecture).held_at(layout, at)):
        shards.view(piece).copy_(values)
    if source.lora:
        _initialize_adapter(shards, source.lora, layout, at, seed)


@torch.no_grad()
def load_masters(
    chunks: torch.nn.ModuleList, masters: Masters, source: Pretrained, layout: Layout, at: Coordinates
) -> None:
    """Give a bf16 model's master weights the digits that rounding has dropped. Small updates live only in those."""
    shards, pieces = LocalShards(chunks), defaultdict(list)
    for piece in SliceMap.of(source.architecture).held_at(layout, at):
        pieces[shards.find(piece)[0]].append(piece)
    for parameter, start, master in masters:
        exact = parameter.float()
        for piece, values in source.weights.read_exact(pieces[parameter]):
            view = shards.view(piece)
            offset = view.storage_offset() - parameter.storage_offset()
            exact.as_strided(view.shape, view.stride(), offset).copy_(values)
        master.copy_(exact.view(-1)[start : start + len(master)])


def _initialize_adapter(shards: LocalShards, lora: Lora, layout: Layout, at: Coordinates, seed: int) -> None:
    """A has PEFT's distribution. It is drawn whole, from its name and the seed, so no layout changes it."""
    slice_map = lora.slice_map
    for piece in slice_map.held_at(layout, at):
        if ".lora_A." in piece.hf_name:
            shape = slice_map.hf_shapes[piece.hf_name]
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {piece.hf_name}".encode()))
            whole = torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
            shards.view(piece).copy_(whole[as_index(piece.hf_region)])
