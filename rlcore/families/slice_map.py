"""The slice map: which region of which Hugging Face tensor is which region of which Megatron tensor.

It is plain data, derived from the tensor rules of the model's layers. Megatron's side is given by the keys and
global offsets of its sharded state dict, so it does not depend on how a layer names its modules.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from rlcore.core.layout import Coordinates, Layout
from rlcore.families.architecture import Architecture
from rlcore.layers.kind import Mixer
from rlcore.layers.tensors import LAYERS, Index, Shape, TensorRule, hf_name, norm_rule

# Megatron's keys for the tensors outside the layers.
EMBEDDING = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
OUTPUT = "output_layer.weight"
VALUE_HEAD = "value_head.weight"

Region = tuple[range, ...]  # one range per axis


@dataclass(frozen=True)
class Slice:
    hf_name: str
    hf_region: Region
    key: str
    index: Index  # on the first axes of the global Megatron tensor, which count the layers and the experts
    region: Region  # on its remaining axes

    @property
    def shape(self) -> Shape:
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


@dataclass(frozen=True)
class SliceMap:
    """The slice map of a model's own tensors, or of its LoRA adapter's."""

    model: Architecture
    rules: Sequence[TensorRule]

    @classmethod
    def of(cls, model: Architecture) -> "SliceMap":
        return cls(model, tensor_rules(model))

    @cached_property
    def hf_shapes(self) -> dict[str, Shape]:
        return {
            hf_name(name, index): shape
            for rule in self.rules
            for index in rule.indices()
            for name, shape in rule.sources.items()
        }

    def held_at(self, layout: Layout, at: Coordinates) -> list[Slice]:
        """The slices that one rank holds. Padded vocabulary rows are in none."""
        slices = []
        for rule in self.rules:
            tp = (layout.expert_coordinates(at).tp, layout.expert_tp) if rule.experts else (at.tp, layout.tp)
            regions = list(_regions(rule, *tp))
            for index in self._held_indices(rule, layout, at):
                key, stored_index = self.stored_as(rule, index)
                slices += [Slice(hf_name(name, index), hf, key, stored_index, own) for name, hf, own in regions]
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
            return [()] if is_held else []
        layers = [layer for chunk in layout.chunks(at.pp) for layer in chunk if layer in rule.layers]
        experts = [_share(range(rule.experts), layout.expert_coordinates(at).ep, layout.ep)] if rule.experts else []
        return list(product(layers, *experts))


def tensor_rules(model: Architecture) -> list[TensorRule]:
    names, table = model.names, (model.vocab, model.hidden)
    rules = [
        TensorRule(EMBEDDING, {f"{names.embedding}.weight": table}, "vocabulary"),
        *_layer_rules(model),
        norm_rule(FINAL_NORM, names.final_norm, model.hidden),
    ]
    if model.head == "score":
        rules.append(TensorRule(VALUE_HEAD, {"score.weight": (1, model.hidden)}))
    elif model.head == "logits" and not model.tied:
        rules.append(TensorRule(OUTPUT, {f"{names.head}.weight": table}, "vocabulary"))
    return rules


def layers_differ(model: Architecture) -> bool:
    """Whether some layers have tensors that others lack. A window or another RoPE makes no difference."""
    return any(len(rule.layers) < model.layers for rule in _layer_rules(model))


def _layer_rules(model: Architecture) -> list[TensorRule]:
    """One rule for each distinct tensor, with all the layers that have it."""
    names = model.names
    rules: list[TensorRule] = []
    layers: dict[int, list[int]] = defaultdict(list)  # by the rule's place in `rules`
    for sublayer, numbers in model.sublayers.items():
        norm = names.attention_norm if isinstance(sublayer, Mixer) else names.mlp_norm
        for rule in [norm_rule(sublayer.norm_key, norm, model.hidden), *sublayer.tensors()]:
            rule = replace(rule, sources={f"{names.layer}.{name}": shape for name, shape in rule.sources.items()})
            if rule not in rules:
                rules.append(rule)
            layers[rules.index(rule)] += numbers
    return [replace(rule, layers=tuple(sorted(layers[place]))) for place, rule in enumerate(rules)]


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


def text_model_name(stored: str) -> str:
    """A multimodal checkpoint's tensor by the name that it has in the text model alone, which the slice map uses.

    transformers has nested the text model in several ways.
    """
    return re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", stored).replace("model.lm_head.", "lm_head.")


def multimodal_name(name: str) -> str:
    """The opposite: its path once transformers has loaded the whole multimodal model."""
    return name.replace("model.", "model.language_model.", 1)
