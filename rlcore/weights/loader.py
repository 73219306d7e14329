"""From a stored model into a rank's parameters."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch

from rlcore.core.layout import Coordinates, Layout
from rlcore.families.lora import Lora
from rlcore.families.slice_map import Slice, SliceMap, as_index
from rlcore.formats.pretrained import Pretrained
from rlcore.weights.shards import FlatRange, LocalShards
from rlcore.weights.streams import WeightStream


@torch.no_grad()
def load_pretrained(
    chunks: torch.nn.ModuleList,
    held: Sequence[FlatRange],
    source: Pretrained,
    layout: Layout,
    at: Coordinates,
    seed: int,
) -> None:
    """Read what this rank holds of its parameters, and nothing else."""
    for each in held:
        each.values.zero_()  # padded vocabulary rows, a new value head and an adapter's B have no source
    shards, pieces = LocalShards(chunks), SliceMap.of(source.architecture).held_at(layout, at)
    _fill(held, shards, pieces, partial(source.weights.read_for, vars(chunks[0])["config"].params_dtype))
    if source.lora:
        _initialize_adapter(shards, source.lora, layout, at, seed)


@torch.no_grad()
def load_masters(
    chunks: torch.nn.ModuleList, masters: Sequence[FlatRange], source: Pretrained, layout: Layout, at: Coordinates
) -> None:
    """Give a bf16 model's master weights the digits that rounding has dropped. Small updates live only in those."""
    _fill(masters, LocalShards(chunks), SliceMap.of(source.architecture).held_at(layout, at), source.weights.read_exact)


def _fill(
    ranges: Sequence[FlatRange], shards: LocalShards, pieces: list[Slice], read: Callable[[list[Slice]], WeightStream]
) -> None:
    """Only the rows that reach into a range are read."""
    by_parameter, wanted, targets = defaultdict(list), [], []
    for each in ranges:
        by_parameter[each.parameter].append(each)
    for piece in pieces:
        (parameter, offset), width = shards.locate(piece), piece.numel // piece.shape[0]
        for _, place, values in by_parameter[parameter]:
            first = place - offset  # where the range begins, counted from the piece's first element
            start, stop = max(0, first), min(piece.numel, first + len(values))
            if start < stop:
                wanted.append(piece.rows(slice(start // width, -(-stop // width))))
                targets.append((values[start - first : stop - first], start % width))
    for (_, rows), (target, skipped) in zip(read(wanted), targets, strict=True):
        if rows.numel() == len(target):
            target.view(rows.shape).copy_(rows)
        else:
            target.copy_(rows.flatten()[skipped : skipped + len(target)])


def _initialize_adapter(shards: LocalShards, lora: Lora, layout: Layout, at: Coordinates, seed: int) -> None:
    """A has PEFT's distribution. It is drawn whole, from its name and the seed, so no layout changes it."""
    slice_map = lora.slice_map
    for piece in slice_map.held_at(layout, at):
        if ".lora_A." in piece.hf_name:
            shape = slice_map.hf_shapes[piece.hf_name]
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {piece.hf_name}".encode()))
            whole = torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
            shards.view(piece).copy_(whole[as_index(piece.hf_region)])
