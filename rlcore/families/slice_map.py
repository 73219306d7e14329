"""The slice map: which region of which Hugging Face tensor is which region of which Megatron tensor.

It is plain data, derived from the tensor rules of the model's layers. Megatron's side is given by the keys and
global offsets of its sharded state dict, so it does not depend on how a layer names its modules.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import torch

from rlcore.core.layout import Coordinates, Layout
from rlcore.families.architecture import Architecture
from rlcore.layers.tensors import EMBEDDING, LAYERS, Index, Shape, TensorRule

Region = tuple[range, ...]  # one range per axis


@dataclass(frozen=True)
class Slice:
    hf_name: str
    hf_region: Region
    key: str
    index: Index  # on the first axes of the global Megatron tensor, which count the layers and the experts
    region: Region  # on its remaining axes
    is_fixed: bool = False  # see `TensorRule.fixed`

    @property
    def shape(self) -> Shape:
        return tuple(len(axis) for axis in self.region)

    @property
    def numel(self) -> int:
        return numel_of(self.region)

    def dtype_in(self, model_dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.is_fixed else model_dtype

    def narrowed(self, hf_region: Region) -> "Slice":
        """The part of it that is this region of the Hugging Face tensor."""
        index = index_within(self.hf_region, hf_region)
        region = tuple(axis[part] for axis, part in zip(self.region, index, strict=True))
        return Slice(self.hf_name, hf_region, self.key, self.index, region, self.is_fixed)

    def split(self, max_numel: int) -> Iterator["Slice"]:
        """Cut into runs of whole rows with at most `max_numel` elements, or one row where that is more."""
        step = max(1, max_numel // math.prod(self.shape[1:]))
        return (self.rows(slice(start, start + step)) for start in range(0, self.shape[0], step))

    def rows(self, rows: slice) -> "Slice":
        hf_region, region = (self.hf_region[0][rows], *self.hf_region[1:]), (self.region[0][rows], *self.region[1:])
        return replace(self, hf_region=hf_region, region=region)


def as_index(region: Region) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in region)


def index_within(outer: Region, inner: Region) -> tuple[slice, ...]:
    """Picks `inner` from a tensor that holds `outer`."""
    return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in zip(outer, inner, strict=True))


def overlap(first: Region, second: Region) -> Region:
    """If they have nothing in common, one of its axes is empty."""
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def numel_of(region: Region) -> int:
    return math.prod(map(len, region))


@dataclass(frozen=True)
class SliceMap:
    """The slice map of a model's own tensors, or of its LoRA adapter's."""

    model: Architecture
    rules: Sequence[TensorRule]

    @classmethod
    def of(cls, model: Architecture) -> "SliceMap":
        return cls(model, model.tensor_rules())

    @cached_property
    def hf_shapes(self) -> dict[str, Shape]:
        return {name: shape for rule in self.rules for name, shape in rule.hf_shapes().items()}

    @cached_property
    def fixed_names(self) -> frozenset[str]:
        """The Hugging Face tensors that are never trained, and always in fp32."""
        return frozenset(name for rule in self.rules if rule.fixed for name in rule.hf_shapes())

    def held_at(self, layout: Layout, at: Coordinates) -> list[Slice]:
        """The slices that one rank holds. Padded vocabulary rows are in none."""
        slices = []
        for rule in self.rules:
            tp = (layout.expert_coordinates(at).tp, layout.expert_tp) if rule.experts else (at.tp, layout.tp)
            regions = list(_regions(rule, *tp))
            for index in self._held_indices(rule, layout, at):
                key, stored_index = self.stored_as(rule, index)
                slices += [
                    Slice(rule.hf_name(name, index), hf, key, stored_index, own, rule.fixed)
                    for name, hf, own in regions
                ]
        return slices

    def whole(self) -> list[Slice]:
        """The slices of the unsplit model, one Hugging Face tensor after the other."""
        slices = self.held_at(Layout(1, 1, (self.model.layers,)), Coordinates(0, 0, 0))
        return self.in_order(slices)

    def in_order(self, slices: list[Slice]) -> list[Slice]:
        order = {name: place for place, name in enumerate(self.hf_shapes)}
        return sorted(slices, key=lambda piece: order[piece.hf_name])

    def stored_shapes(self) -> dict[str, Shape]:
        """The global shape of each Megatron tensor, without padded vocabulary rows."""
        shapes = {}
        for rule in self.rules:
            layer_axis = [self.model.layers] if rule.layers and not self._layers_differ else []
            expert_axis = [rule.experts] if rule.experts else []
            for index in rule.indices():
                shapes[self.stored_as(rule, index)[0]] = (*layer_axis, *expert_axis, *rule.shape)
        return shapes

    def stored_as(self, rule: TensorRule, index: Index) -> tuple[str, Index]:
        """Megatron stacks the layers on an axis only if they are all alike. Otherwise the key names the layer."""
        if rule.layers and self._layers_differ:
            return rule.key.replace(LAYERS, f"{LAYERS}{index[0]}."), index[1:]
        return rule.key, index

    @cached_property
    def _layers_differ(self) -> bool:
        return layers_differ(self.model)

    def _held_indices(self, rule: TensorRule, layout: Layout, at: Coordinates) -> list[Index]:
        first, last = at.pp == 0, at.pp == layout.pp - 1
        if not rule.layers:
            is_held = first or (last and self.model.tied) if rule.key == EMBEDDING else last
            return list(rule.indices()) if is_held else []
        layers = [layer for chunk in layout.chunks(at.pp) for layer in chunk if layer in rule.layers]
        experts = [_share(range(rule.experts), layout.expert_coordinates(at).ep, layout.ep)] if rule.experts else []
        return list(product(layers, *experts))


def layers_differ(model: Architecture) -> bool:
    """Whether some layers have tensors that others lack. A window or another RoPE makes no difference."""
    return any(0 < len(rule.layers) < model.layers for rule in model.tensor_rules())


def _regions(rule: TensorRule, tp_rank: int, tp: int) -> Iterator[tuple[str, Region, Region]]:
    """(source, its region, the Megatron region) for each contiguous part of one TP rank's share."""
    # A rank has whole turns of the interleaved sources. With more ranks than turns, several split each run of one.
    sharing = max(1, tp // rule.interleave)
    turns = _share(range(rule.interleave), tp_rank // sharing, tp // sharing)
    for turn, name, rows, target in rule.runs():
        columns = tuple(range(size) for size in rule.sources[name][1:])
        if rule.split == "columns":
            columns = (_share(columns[0], tp_rank, tp),)
        elif rule.split != "replicated":
            if turn not in turns:
                continue
            rows, target = (_share(run, tp_rank % sharing, sharing) for run in (rows, target))
        if rows:
            yield name, (rows, *columns), (target, *columns)


def _share(whole: range, rank: int, ranks: int) -> range:
    """Rounding up leaves the last shares of a vocabulary short, where Megatron pads them."""
    size = -(-len(whole) // ranks)
    return whole[rank * size : (rank + 1) * size]
