"""The output gates of softmax attention. The trainer and the built-in engine share this."""

import torch
from torch import Tensor

from rlcore.layers.softmax_attention.kind import SoftmaxAttention


def split_gates(kind: SoftmaxAttention, projection: Tensor) -> tuple[Tensor, Tensor | None]:
    """The projection as `rotate` takes it, and the gates' sigmoids [tokens, heads * head_dim] if it has gates."""
    queries = kind.heads // kind.kv_heads * (1 + kind.gated)
    slots = projection.view(len(projection), -1, queries + 2, kind.head_dim)
    if not kind.gated:
        return slots, None
    pairs, key_and_value = slots.split([queries, 2], 2)
    query, gates = pairs.unflatten(2, (-1, 2)).unbind(3)
    return torch.cat([query, key_and_value], 2), gates.sigmoid().flatten(1)


def gated(context: Tensor, gates: Tensor | None) -> Tensor:
    """From [tokens, heads, head_dim] to [tokens, heads * head_dim]."""
    return context.flatten(1) if gates is None else context.flatten(1) * gates
