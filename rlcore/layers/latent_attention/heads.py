"""How latent attention puts its heads together. The trainer and the built-in engine share it."""

import torch
from torch import Tensor
from torch.nn import functional

from rlcore.layers.kind import SharedByLayers
from rlcore.layers.latent_attention.kind import LatentAttention


def turned(kind: LatentAttention, heads: Tensor, positions: Tensor, shared: SharedByLayers) -> Tensor:
    """RoPE on [tokens, heads, rope_dim]. It may reorder the channels, but does so for queries and keys alike."""
    turns = shared.cached((kind.rope, kind.rope_dim), lambda: kind.rope.turns(positions, kind.rope_dim))
    cos, sin = turns.unsqueeze(1).unbind(-2)
    first, second = heads.unflatten(-1, (-1, 2)).unbind(-1) if kind.pairs_neighbours else heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


def query_parts(kind: LatentAttention, projection: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, heads, channels] twice: the content, and the part that RoPE turns."""
    content, rest = projection.view(len(projection), -1, kind.key_dim).split([kind.content_dim, kind.rope_dim], -1)
    return content, rest


def keys_and_values(kind: LatentAttention, expanded: Tensor, shared_key: Tensor) -> tuple[Tensor, Tensor]:
    """From the latents' projection and the turned [tokens, 1, rope_dim].

    The attention's kernels take one width, so the values are padded with zeros to that of the keys.
    """
    widths = [kind.content_dim, kind.value_dim]
    content, value = expanded.view(len(expanded), -1, sum(widths)).split(widths, -1)
    key = torch.cat([content, shared_key.expand(-1, content.shape[1], -1)], -1)
    return key, functional.pad(value, (0, kind.key_dim - kind.value_dim))
