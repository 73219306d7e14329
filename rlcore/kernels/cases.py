"""The sizes at which a model runs each pass on one rank. They are plain data, which any process may import."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Activation = Literal["silu", "gelu_tanh"]


class Norming(NamedTuple):
    """The settings of an RMSNorm."""

    eps: float
    offset: float = 0.0  # is added to the weight; Gemma stores its weights minus 1


class Scoring(NamedTuple):
    """The settings of softmax attention."""

    scale: float
    window: int | None = None
    cap: float | None = None  # a score s becomes cap * tanh(s / cap); only the plain forms can do that

    def context(self, keys: int) -> int:
        """How many of the keys before it a query can see."""
        return min(keys, self.window or keys)


@dataclass(frozen=True)
class Norm:
    width: int


@dataclass(frozen=True)
class Gate:
    ffn: int
    activation: Activation


@dataclass(frozen=True)
class Rotation:
    heads: int
    kv_heads: int
    head_dim: int
    has_norms: bool
    unturned: int = 0  # a head's last channels, which RoPE leaves alone


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    has_window: bool


@dataclass(frozen=True)
class DeltaRule:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class Logits:
    """Its kernels are the same at every size."""

    columns: int = 9216


@dataclass(frozen=True)
class Product:
    """So are these."""

    rows: int = 96


@dataclass(frozen=True)
class CachedAttention:
    """The same attention in a decode step."""

    attention: Attention


@dataclass(frozen=True)
class Linear:
    """A linear layer's forward pass. Its kernel is the same at every size."""

    inputs: int = 203
    outputs: int = 101


Case = Norm | Gate | Rotation | Attention | DeltaRule | Logits | Product | CachedAttention | Linear
