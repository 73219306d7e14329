"""The slice map: which region of which Hugging Face tensor is which region of which Megatron tensor.

It is plain data, and the only place that knows how weights are fused and split. Megatron's side is given by
the keys and global offsets of its sharded state dict, so it does not depend on how a layer names its modules.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rlcore.core.layout import Layout
from rlcore.families.architecture import EMBEDDING, LAYERS, Architecture, TensorRule

Region = tuple[range, ...]  # one range per axis


@dataclass(frozen=True)
class Slice:
    hf_name: str
    hf_region: Region
    key: str
    layer: int | None  # the global number: the index on the first axis of a tensor of the layers
    region: Region  # on the remaining axes of the global Megatron tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.region)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def split(self, max_numel: int) -> Iterator["Slice"]:
        """Cut into runs of whole rows with at most `max_numel` elements, or one row where that is more."""
        step = max(1, max_numel // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            rows = slice(start, start + step)
            hf_region, region = (self.hf_region[0][rows], *self.hf_region[1:]), (self.region[0][rows], *self.region[1:])
            yield replace(self, hf_region=hf_region, region=region)


def as_index(region: Region) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in region)


def slices_of(architecture: Architecture, layout: Layout, tp_rank: int, stage: int) -> list[Slice]:
    """All that one rank holds, padded vocabulary rows aside. DP replicas hold the same."""
    first, last = stage == 0, stage == layout.pp - 1
    slices = []
    for rule in architecture.tensors:
        layers: list[int | None]
        if rule.key.startswith(LAYERS):
            layers = list(layout.layers(stage))
        elif rule.key == EMBEDDING:
            layers = [None] if first or (last and architecture.tied) else []
        else:
            layers = [None] if last else []
        regions = list(_regions(rule, tp_rank, layout.tp))
        for layer in layers:
            slices += [Slice(name.format(layer=layer), hf, rule.key, layer, own) for name, hf, own in regions]
    return slices


def _regions(rule: TensorRule, tp_rank: int, tp: int) -> Iterator[tuple[str, Region, Region]]:
    """(source, its region, the Megatron region) for each contiguous part of one TP rank's share."""
    offset = 0
    for turn in range(rule.interleave):
        for name, shape in rule.sources.items():
            run = shape[0] // rule.interleave
            rows, columns = range(turn * run, (turn + 1) * run), tuple(range(size) for size in shape[1:])
            target = range(offset, offset + run)
            offset += run
            if rule.split == "columns":
                columns = (_share(columns[0], tp_rank, tp),)
            elif rule.split != "replicated" and rule.interleave == 1:
                rows, target = _share(rows, tp_rank, tp), _share(target, tp_rank, tp)
            elif rule.split != "replicated" and turn not in _share(range(rule.interleave), tp_rank, tp):
                continue
            if rows:
                yield name, (rows, *columns), (target, *columns)


def _share(whole: range, rank: int, ranks: int) -> range:
    """Rounding up leaves the last shares of a vocabulary short, where Megatron pads them."""
    size = -(-len(whole) // ranks)
    return whole[rank * size : (rank + 1) * size]
