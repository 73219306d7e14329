"""The bytes of a model's weights, gradients and optimizer state on the ranks of one pipeline stage."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rlcore.core.layout import Layout
from rlcore.families.architecture import Architecture
from rlcore.families.lora import Lora
from rlcore.families.tensors import EMBEDDING, TensorRule, tensor_rules


class State(NamedTuple):
    """Without the padding that aligns each tensor in Megatron's buffers, which is under 64 elements."""

    weights: int
    gradients: int
    optimizer: float  # the mean over the DP ranks, which share it


def state_bytes(model: Architecture, lora: Lora | None, layout: Layout, itemsize: int) -> list[State]:
    """For each pipeline rank. Gradients are fp32."""
    own = tensor_rules(model) + [TensorRule("head", {"score": (1, model.hidden)})] * (model.head == "new score")
    adapter = list(lora.slice_map.rules) if lora else []
    trained, per_element = adapter or own, optimizer_bytes(itemsize)
    expert_replicas = layout.tp * layout.dp // (layout.ep * layout.expert_tp)
    states = []
    for stage in range(layout.pp):
        counts = list(_held(trained, model, layout, stage))
        shares = (
            count / (expert_replicas if rule.experts else layout.dp)
            for rule, count in zip(trained, counts, strict=True)
        )
        frozen = sum(_held(own, model, layout, stage)) if adapter else 0
        states.append(State((frozen + sum(counts)) * itemsize, 4 * sum(counts), per_element * sum(shares)))
    return states


def optimizer_bytes(itemsize: int) -> int:
    """For each trained element: Adam's two moments in fp32, and for bf16 an fp32 master weight."""
    return 8 if itemsize == 4 else 12


def model_bytes(model: Architecture, itemsize: int) -> int:
    """Of one whole copy."""
    return state_bytes(model, None, Layout(1, 1, (model.layers,)), itemsize)[0].weights


def _held(rules: list[TensorRule], model: Architecture, layout: Layout, stage: int) -> Iterator[int]:
    """The elements of each rule. Unlike the slice map, it counts padded vocabulary rows, and lists no expert."""
    layers, first, last = layout.layers_by_rank[stage], stage == 0, stage == layout.pp - 1
    for rule in rules:
        if rule.layers:
            copies = len(layers.intersection(rule.layers)) * (rule.experts // layout.ep or 1)
        elif rule.key == EMBEDDING:
            copies = first + (last and model.tied and layout.pp > 1)
        else:
            copies = last
        shape = (model.padded_vocab(layout.tp), model.hidden) if rule.split == "vocabulary" else rule.shape
        parts = 1 if rule.split == "replicated" else layout.expert_tp if rule.experts else layout.tp
        yield copies * math.prod(shape) // parts
