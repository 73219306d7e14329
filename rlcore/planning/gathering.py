"""What a pass holds of sharded parameters beside the rank's own parts. See `trainer/sharded_parameters.py`."""

import math
import re
from typing import NamedTuple

from rlcore.core.layout import Layout
from rlcore.families.architecture import Architecture


class Gathered(NamedTuple):
    """Bytes, at the moments at which a pass may peak."""

    in_a_layer: float = 0
    in_the_head: float = 0
    in_the_embedding: float = 0  # while its gradient is made
    in_a_collective: float = 0  # of the head or a layer, before it has activations or after they have gone
    embedding: float = 0  # its weights and gradient, which transformers' module keeps for the whole pass


def gathered(model: Architecture, layout: Layout, itemsize: int, *, has_gradients: bool) -> Gathered:
    """Weights arrive in one buffer and are copied into another. Gradients are fp32, and are copied to be reduced.

    While a layer runs, the next one's weights arrive, and the gradient of the one before is being reduced.
    """
    if not layout.shard_parameters:
        return Gathered()
    layer = _elements_of_a_layer(model, layout)
    table = model.padded_vocab(layout.tp) * model.hidden // layout.tp if layout.copies > 1 else 0
    head, gradient = 0 if model.scalar else table, 4 * has_gradients
    at_work = itemsize + gradient
    return Gathered(
        in_a_layer=2 * layer * at_work,
        in_the_head=head * at_work,
        in_the_embedding=table * at_work + layer * gradient,
        in_a_collective=2 * max(head, layer) * max(gradient, itemsize),
        embedding=table * at_work,
    )


def _elements_of_a_layer(model: Architecture, layout: Layout) -> float:
    """The mean. What no other rank has a copy of is never gathered."""
    total = 0.0
    for rule in (rule for rule in model.tensor_rules() if not rule.fixed):
        layers = len(rule.layers) or bool(re.search(r"\.\d+\.", rule.key))  # transformers' names have the number
        parts, copies = (
            (layout.ep * layout.expert_tp, layout.expert_copies) if rule.experts else (layout.tp, layout.copies)
        )
        if copies > 1:
            total += layers * (rule.experts or 1) * math.prod(rule.shape) / (1 if rule.split == "replicated" else parts)
    return total / model.layers
